"""The policy worker's part, one file for each training backend."""
