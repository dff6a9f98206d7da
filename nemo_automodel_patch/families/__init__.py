"""One file for each model family. `family.py` says what a family provides."""
