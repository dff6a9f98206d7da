"""The two halves of `parity`: `engine` writes a trace with vLLM, and `learner` scores it."""
