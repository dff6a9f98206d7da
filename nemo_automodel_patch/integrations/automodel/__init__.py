"""Patches for NeMo AutoModel."""
