"""Five small models for `modelstress demo`, and the script that makes them."""
