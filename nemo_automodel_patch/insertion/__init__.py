"""Strict insertion: `check` pairs each run of placeholders with its own item, and `insert` encodes and scatters."""
