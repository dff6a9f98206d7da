"""The generator's real media on the learner: plan, reproduce, record, verify. Knows no trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..record.batch import ImageBatch
    from ..record.image_settings import Grid, ImageSettings
    from ..record.level import Level
    from ..record.record import ImageRecord, Record
    from ..record.sound_settings import SoundSettings
    from ..record.video_settings import VideoSettings
    from .modalities import plan, reproduce, verify
    from .pinning import pin

__all__ = [
    "Grid",
    "ImageBatch",
    "ImageRecord",
    "ImageSettings",
    "Level",
    "Record",
    "SoundSettings",
    "VideoSettings",
    "pin",
    "plan",
    "reproduce",
    "verify",
]

# Imported on first use, so that planning a dataset needs no torch.
_HOMES = {
    "..record.batch": ["ImageBatch"],
    "..record.image_settings": ["Grid", "ImageSettings"],
    "..record.level": ["Level"],
    "..record.record": ["ImageRecord", "Record"],
    "..record.sound_settings": ["SoundSettings"],
    "..record.video_settings": ["VideoSettings"],
    ".modalities": ["plan", "reproduce", "verify"],
    ".pinning": ["pin"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
