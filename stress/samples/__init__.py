"""Sets of inputs that are valid for a model."""
