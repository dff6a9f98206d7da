"""Shows the patches at work in this environment, on toy models: the commands `doctor` and `demo`."""
