"""The generator's real images on the learner: plan, reproduce, record, verify. Knows no trainer."""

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
