"""The least of NeMo-RL that our hooks touch, with its names and its faults. The same tests pass on the real one."""
