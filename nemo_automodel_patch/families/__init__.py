"""One file for each model family. `family.py` says what a family provides, and `registry.py` lists them all."""
