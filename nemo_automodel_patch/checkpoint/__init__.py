"""Lossless conversion between the HF, AutoModel and Prime-RL layouts, for folders, state dicts and refits."""

from ..errors import CheckpointError
from .convert import Conversion, convert_checkpoint
from .state import convert_state_dict, refit_stream

__all__ = ["CheckpointError", "Conversion", "convert_checkpoint", "convert_state_dict", "refit_stream"]
