"""Five small models for `modelstress demo`, and the script that makes them."""

from pathlib import Path

FOLDER = Path(__file__).parent
