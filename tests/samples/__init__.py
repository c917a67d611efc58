"""A sample of each stored and wire format, as the last release wrote it."""

from pathlib import Path

FOLDER = Path(__file__).parent / "0.1.0"
