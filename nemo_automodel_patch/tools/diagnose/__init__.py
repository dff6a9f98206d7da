"""Explains a high log-prob error from NeMo-RL's training dumps, after the run. Nothing here needs torch."""
