"""What a model is called with, in which order, and how its outputs are checked."""
