"""Sound. Every module here but `modality` and `mel` works without torch."""
