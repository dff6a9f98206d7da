"""The entry point of the command line, and `convert`. The other commands are in `tools`."""
