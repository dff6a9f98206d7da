"""Images. Every module here but `modality` works without torch."""
