"""The command line: one file for each command. Printing lives here only."""
