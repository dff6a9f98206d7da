"""Its presence makes `_v2` an opt-in."""
