"""Compares a generator with a learner, stage by stage: the rows, the trace, the gaps and the verdict."""
