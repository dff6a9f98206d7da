"""Gives a learner the generator's real media: `plan`, `reproduce`, `verify` and `pin`. It knows no trainer."""

from ..media.entry import Level
from ..media.image.modality import ImageRecord
from ..media.image.settings import Grid, ImageSettings
from ..media.sound.geometry import SoundSettings
from ..media.video.geometry import VideoSettings
from ..record.record import Record
from .batches import ImageBatch
from .pinning import pin
from .reproduction import plan, reproduce
from .verification import verify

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
