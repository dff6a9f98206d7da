"""Finds the rows of a dataset that the generator and the learner will see differently."""
