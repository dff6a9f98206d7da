"""Video. Every module here but `modality` works without torch."""
