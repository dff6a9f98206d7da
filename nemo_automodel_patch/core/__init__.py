"""Whether media fit their placeholders, in plain integers. Knows no model, no trainer and no torch."""
