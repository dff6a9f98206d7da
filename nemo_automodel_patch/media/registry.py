"""The list of all modalities, and the way to find one in it."""

from typing import Any

from .image.modality import ImageModality
from .modality import Modality
from .sound.modality import SoundModality
from .video.modality import VideoModality

MODALITIES: list[Modality] = [ImageModality(), VideoModality(), SoundModality()]


def modality_of(key: Any) -> Modality:
    """The modality with this `kind` or `unit`, or whose settings these are. Raises `ValueError` if there is none."""
    for modality in MODALITIES:
        if isinstance(key, modality.settings_type) or key in (modality.kind, modality.unit):
            return modality
    raise ValueError(f"{key!r} is neither the name nor the settings of {', '.join(each.kind for each in MODALITIES)}")
