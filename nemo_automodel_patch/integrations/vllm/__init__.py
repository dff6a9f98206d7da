"""Learns how vLLM processes media, and what it did with each request's. Importing this does not import vLLM."""

from .capture import captured_record
from .observation import observe
from .render import read_render_reply

__all__ = ["captured_record", "observe", "read_render_reply"]
