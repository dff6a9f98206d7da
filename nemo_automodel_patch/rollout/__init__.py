"""The generator's real media on the learner: plan, reproduce, record, verify. Knows no trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..record.batch import ImageBatch
    from ..record.image_settings import Grid, ImageSettings
    from ..record.record import ImageRecord, Level, Record
    from .geometry import plan
    from .pinning import pin
    from .reproduction import reproduce
    from .verification import verify

__all__ = [
    "Grid",
    "ImageBatch",
    "ImageRecord",
    "ImageSettings",
    "Level",
    "Record",
    "pin",
    "plan",
    "reproduce",
    "verify",
]

# Imported on first use, so that planning a dataset needs no torch.
_HOMES = {
    "..record.batch": ["ImageBatch"],
    "..record.image_settings": ["Grid", "ImageSettings"],
    "..record.record": ["ImageRecord", "Level", "Record"],
    ".geometry": ["plan"],
    ".pinning": ["pin"],
    ".reproduction": ["reproduce"],
    ".verification": ["verify"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
