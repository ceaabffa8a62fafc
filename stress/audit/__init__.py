"""Second opinions on a model's answers, the nodes at fault, and a minimal model that shows it."""
