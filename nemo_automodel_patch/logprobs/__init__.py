"""Judges the difference between the two sides' log-probs. A running job and `diagnose` share these rules."""
