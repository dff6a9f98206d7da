"""Makes up for what vLLM's environment lacks in NVIDIA's container, with the NeMo-RL that is installed there."""

import dataclasses
import importlib
import importlib.util
import io
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from ...errors import log, printable
from ...media.video.geometry import VideoSettings, sampling
from .trace import Row

_GENERATION = "nemo_rl.models.generation.vllm"


def prepare_vllm() -> None:
    """Lets NeMo-RL edit vLLM's files, as its workers do. Otherwise vLLM does not import with an old openai."""
    if importlib.util.find_spec("nemo_rl") is None:
        return
    try:
        importlib.import_module(f"{_GENERATION}.patches").ensure_vllm_source_compat()
    except (AttributeError, ImportError, OSError) as error:  # another NeMo-RL, or files that cannot be written
        log("NeMo-RL could not prepare vLLM, which now starts as it is installed.", error=error)


def without_video_files(rows: Sequence[Row], engine_args: Mapping[str, Any]) -> tuple[list[Row], list[str]]:
    """Without OpenCV, replaces each row's video by its frames. Returns the rows that remain, and why others do not."""
    if importlib.util.find_spec("cv2") is not None:
        return list(rows), []
    settings = VideoSettings(**sampling((engine_args.get("media_io_kwargs") or {}).get("video") or {}))
    kept, left_out = [], []
    for row in rows:
        if not row.of_kind("video"):
            kept.append(row)
            continue
        try:
            kept.append(_with_frames(row, settings))
        except (ImportError, OSError, RuntimeError, ValueError) as error:  # torchcodec raises each of these
            why = printable(str(error).strip().partition("\n")[0])[:200]
            left_out.append(f"{row.name} was left out: there is no OpenCV, and NeMo-RL cannot decode it ({why}).")
    return kept, left_out


def _with_frames(row: Row, settings: VideoSettings) -> Row:
    video, *others = row.of_kind("video")
    if others or row.of_kind("frame"):
        raise ValueError("it takes one video a row")
    with tempfile.NamedTemporaryFile() as file:
        file.write(video)
        file.flush()
        frames, _ = importlib.import_module(f"{_GENERATION}.video_utils").load_video_frames_with_metadata(
            file.name,
            num_frames=settings.num_frames or VideoSettings.num_frames,
            temporal_patch_size=settings.tubelet,
            sampling_style="nemotron_vl",
        )
    files = [(kind, content) for kind, content in row.files if kind != "video"]
    for frame in frames:
        Image.fromarray(frame).save(picture := io.BytesIO(), "PNG", compress_level=1)
        files.append(("frame", picture.getvalue()))
    return dataclasses.replace(row, files=files)
