"""Compares a generator with a learner, stage by stage. `engine` writes a trace with vLLM, and `learner` scores it."""
