"""Decides whether media fit their placeholders, from integers alone. It needs no model, trainer or torch."""
