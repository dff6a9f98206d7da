"""The record of what was done to a prompt's media: its entries, their comparison with tensors, and its stored forms."""
