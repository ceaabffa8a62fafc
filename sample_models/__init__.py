"""Five small models for the demo, a tiny language model, and the script that makes them."""

from pathlib import Path

FOLDER = Path(__file__).parent
