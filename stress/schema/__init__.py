"""Plain data that every other package shares, and the units that it is given in."""
