"""Video in vLLM: reads a processed one from the fields that go to the engine, and finds the settings with probes."""

import base64
import io
import struct
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...errors import UnsupportedUpstreamError
from ...media.files import require_extra
from ...media.measure import Measurement
from ...media.pixels import normalise
from ...media.settings import RESIZES
from ...media.video import sources
from ...media.video.geometry import VideoHeader, VideoSettings, held_frames, plan_video, sampling
from ...media.video.modality import VideoRecord
from ...rollout.probe import pattern
from ...rollout.reproduction import Reproduction
from ...rollout.verification import VERIFY_SLACK, same_values
from .engine import FRAMES
from .front_ends import FrontEnd, Reader, as_rounded, cannot_reproduce, data_url, first_match

_SIZE = 48, 80  # of a probe's frames: not square, and no whole number of tokens
_FPS = 4
_TIMESTAMP_TOKENS, _TEXT_TOKENS = 64, 256  # at most: before each tubelet, and in a server's chat template


def refuse_pruning(rate: float | None, setting: str = "video_pruning_rate") -> None:
    """Raises `UnsupportedUpstreamError` if vLLM prunes video at this rate."""
    if rate:
        raise UnsupportedUpstreamError(
            f"vLLM prunes video (EVS): `{setting}` is {rate}. Which tokens it keeps depends on the encoder's output, "
            f"and the ids do not show it, so no learner can train on what it saw.\nFix: set `{setting}` to 0."
        )


def video_settings(model_config: Any) -> VideoSettings:
    """The video settings in an engine's config. It does not state `resize`, nor how frames are counted."""
    options = model_config.get_multimodal_config().media_io_kwargs.get("video", {})
    return VideoSettings.from_config(model_config.hf_config.to_dict(), **sampling(options))


def read_frames(fields: Mapping[str, Any], settings: VideoSettings) -> Tensor:
    """A video's normalised [frames, 3, height, width] from vLLM's fields, as the learner must hold them."""
    frames = fields[FRAMES]
    frames = frames.expand(held_frames(len(frames), settings.tubelet), -1, -1, -1)
    return normalise(frames, settings) if frames.dtype == torch.uint8 else frames


def _capture(index: int, fields: Mapping[str, Any], inputs: Any, info: Any) -> VideoRecord:
    decoded = inputs.mm_data_items["video"][index][0]  # uint8 [frames, height, width, 3]
    settings = video_settings(info.ctx.model_config)
    settings = replace(settings, resize="uint8" if fields[FRAMES].dtype == torch.uint8 else "float32")
    found = Measurement.of(read_frames(fields, settings))
    return VideoRecord(
        frames=tuple(map(int, fields["frames_indices"])),
        frame_ms=int(fields["frame_duration_ms"]),
        size=found.size,
        settings=settings,
        source=sources.digest(list(map(np.asarray, decoded))),
        fingerprint=found.fingerprint,
        checksum=found.checksum,
        captured=True,
    )


def observe_frames(front: FrontEnd, stated: VideoSettings) -> VideoSettings:
    """Confirms the stated frame size and finds `resize`. Its probe is JPEGs, which pass no video decoder."""
    refuse_pruning(front.pruning_rate)
    files = _jpegs(2 * stated.tubelet)
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    fields, ids, _ = front.render("video", url)
    if FRAMES not in fields:
        cannot_reproduce("video", f"its front end makes no pixels, only {', '.join(fields)}; turn `device_resize` off")
    numbers = list(map(int, fields["frames_indices"]))
    source = (
        [np.asarray(Image.open(io.BytesIO(files[number]))) for number in numbers],
        {"fps": 1, "frames_indices": numbers},
    )

    why = "it made frames of {}x{} pixels, which `reproduce` does not".format(*fields[FRAMES].shape[-2:])
    settings = _matching(fields, source, why, [replace(stated, resize=each) for each in RESIZES])
    # A server does not say that it prunes. Its ids then frame some tubelets with nothing inside.
    lengths = np.diff(np.flatnonzero(np.diff(ids)))
    tokens = fields[FRAMES][0, 0].numel() // (2 * settings.patch_size) ** 2
    if tokens > 1 and np.count_nonzero(lengths == tokens) != -(-len(numbers) // settings.tubelet):
        cannot_reproduce(
            "video", f"it does not give {settings.tubelet} frames {tokens} tokens; is `video_pruning_rate` 0?"
        )
    return settings


def _observe(front: FrontEnd, stated: VideoSettings) -> VideoSettings:
    """`observe_frames`, and then probes for how a file's frames are counted, picked and decoded."""
    settings = observe_frames(front, stated)
    settings = _by_file(front, settings, "recounts", _overstated_file(settings, front.max_model_len))
    return _by_file(front, settings, "counts_packets", b"".join(_jpegs(3)))  # a stream of JPEGs states no length


def _by_file(front: FrontEnd, stated: VideoSettings, flag: str, file: bytes) -> VideoSettings:
    """Returns `stated` with the value of `flag` under which `reproduce` makes what vLLM makes of this file."""
    fields = front.render("video", data_url("video/mp4", file)).fields
    numbers = fields["frames_indices"]
    why = (
        f"it took {len(numbers)} frames from a file, and not those that num_frames={stated.num_frames} and "
        f"fps={stated.fps:g} give with OpenCV. Pass its `media_io_kwargs` in `expected`, or send it decoded frames"
    )
    options: list[dict[str, Any]] = [{flag: False}, {flag: True}]
    return _matching(fields, file, why, [replace(stated, **each) for each in options])


def _matching(fields: Mapping[str, Any], source: Any, why: str, options: list[VideoSettings]) -> VideoSettings:
    """The first of `options` with which `reproduce` takes the frames from `source` that vLLM has in `fields`."""

    def matches(settings: VideoSettings) -> bool:
        made = Reproduction([source], None, settings).batch()
        same = same_values(as_rounded(read_frames(fields, settings)), made.pixel_values, VERIFY_SLACK)
        return same and made.record.videos[0].frames == tuple(map(int, fields["frames_indices"]))

    return first_match("video", why, matches, options)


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


READER = Reader("video", (FRAMES,), video_settings, _observe, _capture)
