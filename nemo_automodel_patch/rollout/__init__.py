"""The generator's real images on the learner: plan, reproduce, record, verify. Knows no trainer."""

from .batch import ImageBatch
from .geometry import Grid, plan
from .pinning import pin
from .record import ImageRecord, Level, Record
from .reproduction import reproduce
from .settings import ImageSettings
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
