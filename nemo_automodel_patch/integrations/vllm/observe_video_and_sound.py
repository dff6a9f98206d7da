"""Finds out how a vLLM processes video and sound, by showing it a little of each."""

import base64
import io
import struct
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from PIL import Image

from ...core.runs import runs_of
from ...errors import UnsupportedUpstreamError
from ...record.image_settings import RESIZES
from ...record.sound_settings import DECODERS, RESAMPLERS, SoundSettings
from ...record.video_settings import VideoSettings
from ...rollout.pixels import same_pixels
from ...rollout.probe import pattern
from ...rollout.sounds import reproduce_sounds
from ...rollout.sources import require_extra
from ...rollout.verification import VERIFY_SLACK
from ...rollout.video_geometry import VideoHeader, plan_video
from ...rollout.videos import reproduce_videos
from .front_ends import FrontEnd, as_rounded, data_url
from .video_and_sound import FRAMES, MEL, read_frames, refuse_pruning

T = TypeVar("T")

_SIZE = 48, 80  # of a probe's frames: not square, and no whole number of tokens
_FPS = 4
_TIMESTAMP_TOKENS, _TEXT_TOKENS = 64, 256  # at most: before each tubelet, and in a server's chat template
_PROBE_RATE = 22050  # not the model's, so that the sound is resampled


def observe_frames(front: FrontEnd, stated: VideoSettings) -> VideoSettings:
    """`stated`, with its frames' size and arithmetic confirmed. Frames sent as JPEGs pass no video decoder."""
    refuse_pruning(front.pruning_rate)
    files = _jpegs(2 * stated.tubelet)
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    fields, ids, _ = front.render("video", url)
    if FRAMES not in fields:
        _refuse("video", f"its front end makes no pixels, only {', '.join(fields)}; turn `device_resize` off")
    numbers = list(map(int, fields["frames_indices"]))
    source = (
        [np.asarray(Image.open(io.BytesIO(files[number]))) for number in numbers],
        {"fps": 1, "frames_indices": numbers},
    )

    def gives_them(settings: VideoSettings) -> bool:
        ours = reproduce_videos([source], None, settings).pixel_values
        return same_pixels(as_rounded(read_frames(fields, settings)), ours, VERIFY_SLACK)

    why = "it made frames of {}x{} pixels, which `reproduce` does not".format(*fields[FRAMES].shape[-2:])
    settings = _first("video", why, gives_them, (replace(stated, resize=each) for each in RESIZES))
    # A server does not say that it prunes. Its ids then frame some tubelets with nothing inside.
    lengths = np.diff(np.flatnonzero(np.diff(ids)))
    tokens = fields[FRAMES][0, 0].numel() // (2 * settings.patch_size) ** 2
    if tokens > 1 and np.count_nonzero(lengths == tokens) != -(-len(numbers) // settings.tubelet):
        _refuse("video", f"it does not give {settings.tubelet} frames {tokens} tokens; is `video_pruning_rate` 0?")
    return settings


def observe_video(front: FrontEnd, stated: VideoSettings) -> VideoSettings:
    """The same, and that a file's frames are picked and decoded as `reproduce` does it."""
    settings = observe_frames(front, stated)
    settings = _by_file(front, settings, "recounts", _overstated_file(settings, front.max_model_len))
    return _by_file(front, settings, "counts_packets", b"".join(_jpegs(3)))  # a stream of JPEGs states no length


def _by_file(front: FrontEnd, stated: VideoSettings, flag: str, file: bytes) -> VideoSettings:
    """`stated`, with the value of `flag` that gives what vLLM makes of this file."""
    fields = front.render("video", data_url("video/mp4", file)).fields
    numbers = tuple(map(int, fields["frames_indices"]))

    def gives_them(settings: VideoSettings) -> bool:
        made = reproduce_videos([file], None, settings)
        same = same_pixels(as_rounded(read_frames(fields, settings)), made.pixel_values, VERIFY_SLACK)
        return same and made.record.videos[0].frames == numbers

    why = (
        f"it took {len(numbers)} frames from a file, and not those that num_frames={stated.num_frames} and "
        f"fps={stated.fps:g} give with OpenCV. Pass its `media_io_kwargs` in `expected`, or send it decoded frames"
    )
    options: list[dict[str, Any]] = [{flag: False}, {flag: True}]
    return _first("video", why, gives_them, (replace(stated, **each) for each in options))


def observe_sound(front: FrontEnd, stated: SoundSettings) -> SoundSettings:
    """`stated`, with its features confirmed, and with the decoder and the resampler that give them."""
    noise = np.random.RandomState(0).uniform(-0.5, 0.5, (_PROBE_RATE // 2, 2))
    require_extra("soundfile", "nemo-automodel-patch[sound]").write(
        file := io.BytesIO(), noise, _PROBE_RATE, format="MP3"
    )
    fields, _, tokens = front.render("audio", data_url("audio/mpeg", file.getvalue()))

    def gives_them(settings: SoundSettings) -> bool:
        try:
            ours = reproduce_sounds([file.getvalue()], runs_of([tokens]), settings).sound_features
        except ValueError:  # another count, or a decoder that cannot load here
            return False
        return same_pixels(fields[MEL], ours, VERIFY_SLACK)

    others = (replace(stated, decoder=decoder, resampler=each) for decoder in DECODERS for each in RESAMPLERS)
    why = f"it made mel features of {list(fields[MEL].shape)} in {tokens} tokens, which `reproduce` does not"
    return _first("sound", why, gives_them, dict.fromkeys([stated, *others]))


def _frames(number: int) -> list[np.ndarray]:
    return [np.roll(pattern(*_SIZE), index, axis=1) for index in range(number)]


def _jpegs(number: int) -> list[bytes]:
    files = [io.BytesIO() for _ in range(number)]
    for file, frame in zip(files, _frames(number), strict=True):
        Image.fromarray(frame).save(file, "JPEG")
    return [file.getvalue() for file in files]


def _overstated_file(settings: VideoSettings, context: int) -> bytes:
    """An AVI whose header counts more frames than it has, which shows whether vLLM recounts them.

    It has more frames than vLLM takes, to confirm that limit too, unless a server would refuse them as too long.
    """
    beyond_limit = min(settings.num_frames, 64) + 5
    tokens = plan_video(VideoHeader(1, *_SIZE, _FPS), settings).token_counts[0] + _TIMESTAMP_TOKENS
    frames = min(beyond_limit, max((context - _TEXT_TOKENS) // tokens, 2) * settings.tubelet)
    cv2 = require_extra("cv2", "nemo-automodel-patch[video]")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.avi")
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), _FPS, _SIZE[::-1])
        for frame in _frames(frames):
            writer.write(frame)
        writer.release()
        file = bytearray(path.read_bytes())
    struct.pack_into("<I", file, file.index(b"strh") + 40, beyond_limit * 3 // 2)  # the stream's length
    return bytes(file)


def _first(modality: str, why: str, holds: Callable[[T], bool], options: Iterable[T]) -> T:
    for settings in options:
        try:
            if holds(settings):
                return settings
        except ImportError as error:  # it may be the very library that this vLLM uses
            why += f" ({error})" * (str(error) not in why)
    _refuse(modality, why)


def _refuse(modality: str, why: str) -> NoReturn:
    raise UnsupportedUpstreamError(f"nemo-automodel-patch cannot reproduce this vLLM's {modality}: {why}.")
