"""The commands that examine a dataset, a run, a stack or an installation. No training job imports them."""
