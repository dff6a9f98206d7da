"""After a run: what NeMo-RL's training dumps say about a high log-prob error. Nothing here needs torch."""
