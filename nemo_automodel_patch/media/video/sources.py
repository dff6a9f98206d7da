"""Decodes the frames that the generator takes from a video, with its library: OpenCV. Nothing is ever downloaded."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .. import files
from ..image import sources as images
from .geometry import VideoHeader, VideoPlan, VideoSettings, plan_video

# A file, or what vLLM takes in its place: uint8 [frames, height, width, 3], with `fps` and `frames_indices`.
VideoSource = bytes | str | os.PathLike[str] | tuple[Any, Mapping[str, Any]]
_DECODED = "(frames, metadata)"


class Video(NamedTuple):
    frames: Sequence[np.ndarray]  # each uint8 [height, width, 3]
    plan: VideoPlan


def header(source: VideoSource, settings: VideoSettings, folder: Path = Path()) -> VideoHeader:
    """Reads a file's header without decoding it. Raises `OSError` or `ValueError` if it cannot be read."""
    with files.binary(source, folder, _DECODED) as file, _opened(file, settings) as (stated, _):
        return stated


def load(index: int, source: VideoSource, settings: VideoSettings, wanted: tuple[int, ...] | None = None) -> Video:
    """Decodes the `wanted` frames of video `index`, by default those that vLLM samples. May raise `ValueError`."""
    try:
        if isinstance(source, tuple):
            return _decoded(*source, settings)
        with files.binary(source, Path(), _DECODED) as file, _opened(file, settings) as (stated, capture):
            frames = _decode(capture, plan_video(stated, settings, wanted).frames)
        # A header may count frames that are not there. The generator goes on without them.
        numbers = tuple(number for number in wanted or frames if number in frames)
        if not numbers:
            raise ValueError("none of its frames can be decoded")
        return Video([frames[number] for number in numbers], plan_video(stated, settings, numbers))
    except (OSError, ValueError) as error:
        raise ValueError(f"video {index} cannot be read: {error}") from error


def decode_all(source: VideoSource) -> None:
    """Decodes every frame of a file, and keeps none. Raises `ValueError` if it has fewer than it seems to have."""
    with files.binary(source, Path(), _DECODED) as file, _capture(file) as capture:
        stated, found = int(capture.get(_opencv().CAP_PROP_FRAME_COUNT)), sum(iter(capture.grab, False))
    if not found or found < 0.9 * stated - 1:  # a count is often estimated from the length and the rate
        raise ValueError(f"only {found} of its {max(stated, 0)} frames can be decoded")


def digest(frames: Sequence[np.ndarray]) -> str:
    """16 hexadecimal digits of a hash of the decoded frames, in order."""
    return hashlib.sha256("".join(map(images.digest, frames)).encode()).hexdigest()[:16]


def _decoded(given: Any, metadata: Mapping[str, Any], settings: VideoSettings) -> Video:
    frames = [np.asarray(frame) for frame in given]
    forms = {(frame.shape, frame.dtype.name) for frame in frames}
    if len(forms) != 1 or frames[0].shape[2:] != (3,) or frames[0].dtype != np.uint8:
        raise ValueError(f"its frames must all be uint8 [height, width, 3] of one size, not {sorted(forms)}")
    if not isinstance(metadata, Mapping) or len(metadata.get("frames_indices", ())) != len(frames):
        raise ValueError("its metadata must have `fps`, and a number for each frame in `frames_indices`")
    stated = VideoHeader(len(frames), frames[0].shape[0], frames[0].shape[1], metadata.get("fps") or 0)
    return Video(frames, plan_video(stated, settings, tuple(map(int, metadata["frames_indices"]))))


def _opencv() -> Any:
    return files.require_extra("cv2", "nemo-automodel-patch[video]")


@contextlib.contextmanager
def _capture(file: BinaryIO, *options: int) -> Iterator[Any]:
    """Opens the file with OpenCV, which turns the frames by the file's rotation flag."""
    file.seek(0)
    capture = _opencv().VideoCapture(file, _opencv().CAP_FFMPEG, list(options))
    try:
        if not capture.isOpened():
            raise ValueError("it is not in a video format that OpenCV reads")
        yield capture
    finally:
        capture.release()


@contextlib.contextmanager
def _opened(file: BinaryIO, settings: VideoSettings) -> Iterator[tuple[VideoHeader, Any]]:
    """Yields the header as the generator reads it, and a capture at the position where the generator starts."""
    cv2 = _opencv()
    with _capture(file) as capture:
        sizes = (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH)
        frames, height, width = (int(capture.get(name)) for name in sizes)
        fps = capture.get(cv2.CAP_PROP_FPS)
        if settings.recounts and frames > 1 and capture.set(cv2.CAP_PROP_POS_AVI_RATIO, 1.0):
            reached, at_end = int(capture.get(cv2.CAP_PROP_POS_FRAMES)), not capture.grab()
            # In an MPEG stream this lands on a later key frame, which the generator then counts as frame 0.
            capture.set(cv2.CAP_PROP_POS_FRAMES, 0)
            frames = reached if at_end and 0 < reached < frames - 1 else frames
        if frames < 1 and settings.counts_packets:  # a live recording states no length
            frames = _count_packets(file)
        yield VideoHeader(max(frames, 1), height, width, fps), capture  # without a count, it takes the first frame


def _count_packets(file: BinaryIO) -> int:
    position = file.tell()  # another capture is reading this file
    with _capture(file, _opencv().CAP_PROP_FORMAT, -1) as capture:
        packets = sum(iter(capture.grab, False))
    file.seek(position)
    return packets


def _decode(capture: Any, wanted: Sequence[int]) -> dict[int, np.ndarray]:
    """The wanted frames by number. It steps through every frame, because seeking is not exact."""
    cv2, frames, numbers = _opencv(), {}, set(wanted)
    for number in range(max(numbers) + 1):
        if capture.grab() and number in numbers:
            found, frame = capture.retrieve()
            if found:
                frames[number] = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    return frames
