"""What vLLM really did to each request's images. Importing this does not import vLLM."""

from .capture import captured_record
from .render import read_render_reply

__all__ = ["captured_record", "read_render_reply"]
