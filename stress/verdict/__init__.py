"""Pure rules that turn measurements into findings and a verdict."""
