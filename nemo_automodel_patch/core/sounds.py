"""How long a clip is after the sound encoder, and which clips form one sound."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import AlignmentError, Misfit, count
from . import causes
from .fit import Item
from .runs import Run

CLIP_SECONDS = 30  # the generator cuts a longer sound into clips, and normalises and encodes each alone


def subsampled(frames: int, factor: int, kernel: int, stride: int) -> int:
    """The length of `frames` mel frames after log2(factor) strided, padded convolutions."""
    for _ in range(factor.bit_length() - 1):
        frames = (frames + (kernel - 1) // 2 * 2 - kernel) // stride + 1
    return frames


def clip_items(features: Any, mask: np.ndarray | None, full: int, convolutions: tuple[int, int, int]) -> list[Item]:
    """An item for each clip of `sound_features`, of which a `full` one has that many frames.

    The mel extractor emits one frame more than its mask counts. vLLM leaves it out, and transformers counts it.
    """
    shape: tuple[int, ...] = features.shape if hasattr(features, "dim") else ()
    if len(shape) != 3 or (mask is not None and mask.shape != shape[:2]):
        causes.malformed("`sound_features` must be shaped [clips, frames, bins], and its mask [clips, frames].")
    items = []
    for index, real in enumerate([shape[1] - 1] * shape[0] if mask is None else (mask != 0).sum(axis=1).tolist()):
        least, most = (subsampled(min(frames, shape[1]), *convolutions) for frames in (real, real + 1))
        items.append(Item(least if real <= full else None, (real,), (index,), most - least, joinable=real == full))
    return items


def join_clips(runs: Sequence[Run], clips: Sequence[Item]) -> list[Item]:
    """An item for each sound. A run takes a further clip while it has room and its last clip is a full one.

    A full clip is `joinable`, and one that is longer has no `features`. Raises `AlignmentError` for the latter.
    """
    uncut = [
        Misfit("clip", index, size=clip.size, detail=f"it has {sum(clip.size or ())} mel frames")
        for index, clip in enumerate(clips)
        if clip.features is None
    ]
    if uncut:
        summary = f"{len(uncut)} of {count(len(clips), 'clip')} would last over {CLIP_SECONDS} seconds."
        raise AlignmentError(summary, uncut, causes.UNCUT_SOUND)
    sounds, left = [], list(reversed(clips))
    for run in runs:
        if not left:
            break
        sound = left.pop()
        while left and sound.joinable and run.length > (sound.features or 0) + sound.spare:
            clip = left.pop()
            features, frames = (
                (sound.features or 0) + (clip.features or 0),
                sum(sound.size or ()) + sum(clip.size or ()),
            )
            sound = clip._replace(features=features, size=(frames,), entries=sound.entries + clip.entries)
        sounds.append(sound)
    return [sound._replace(joinable=False) for sound in (*sounds, *reversed(left))]
