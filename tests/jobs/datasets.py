"""The jobs' datasets. Every four rows, which make a step, have one row of each of a dataset's kinds.

A row's question names its kind, so that a dump of token ids tells which rows were which.
"""

import base64
import json

import numpy as np
from PIL import Image

from tests.support.media_files import video_file

ROWS = 32  # an asynchronous job reads ahead
KINDS = {
    "pictures": ["healthy", "turned", "transparent", "jpeg"],
    "uneven": ["healthy", "text", "mixed", "shrunk"],
    "fitting": ["healthy", "text", "mixed", "turned"],  # the plain path masks what would have to be shrunk
    "sounds": ["healthy", "sound", "text", "chirps"],
    "videos": ["healthy", "wide", "webm", "tall"],  # NeMo-RL wants a video in every row
}


def _picture(seed, width, height):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.BICUBIC)


def _image_file(stem, kind, seed, size=(150, 90)):
    image, exif = _picture(seed, *size), Image.Exif()
    if kind == "turned":
        exif[0x0112] = 6  # as a phone that is held upright writes it
    if kind == "transparent":
        image.putalpha(_picture(1000 + seed, *size).convert("L").point(lambda value: 255 * (value > 140)))
    path = stem.with_name(f"{stem.name}-{seed}.{'jpeg' if kind in ('turned', 'jpeg') else 'png'}")
    image.save(path, exif=exif)
    return path


def _sound_file(stem, seed, samples):
    seconds = np.arange(samples, dtype=np.float32) / 16000
    np.save(path := stem.with_name(f"{stem.name}-{seed}.npy"), np.sin((5000 + 900 * seed % 9000) * seconds**2) / 2)
    return path


def _frames(number, height, width, seed):
    return [np.array(_picture(100 * seed + index, width, height)) for index in range(number)]


def _video_file(stem, kind, seed):
    """recipes/video.yaml makes the learner's frames square. vLLM's wide and tall ones have as many tokens as those."""
    container = "webm" if kind == "webm" else "mp4"
    size = {"wide": (32, 128), "tall": (128, 32)}.get(kind, (80, 80))
    (path := stem.with_suffix(f".{container}")).write_bytes(video_file(12, container, size=size, seed=seed, of=_frames))
    return path


def _files(stem, kind, seed):
    match kind:
        case "text":
            return []
        case "mixed":
            return [_image_file(stem, "turned", seed), _image_file(stem, "transparent", 100 + seed, (96, 200))]
        case "shrunk":  # together too long for the context, and each then has two grids of one length
            return [_image_file(stem, "healthy", seed + offset, (512, 512)) for offset in (0, 100)]
        case "sound":  # the processor counts one token more than vLLM for this length
            return [_sound_file(stem, seed, 12800)]
        case "chirps":
            return [_sound_file(stem, seed, 8000), _sound_file(stem, 100 + seed, 15500)]
    return [_image_file(stem, kind, seed, (150 + 32 * (seed % 3), 90))]


def write(folder, name):
    """Writes a dataset three times: for `opened_media.Rows`, for Gym's `circle_count`, and as MMPR-Tiny's download."""
    (media := folder / "MMPR-Tiny/images").mkdir(parents=True)
    rows = []
    for number in range(ROWS):
        kind = KINDS[name][number % 4]
        stem = media / f"{number}-{kind}"
        files = [_video_file(stem, kind, number)] if name == "videos" else _files(stem, kind, number)
        rows.append({"files": files, "question": f"{number}({kind})?", "answer": str(number % 2)})
    (folder / "opened.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    (folder / "gym.jsonl").write_text("".join(json.dumps(_for_gym(row)) + "\n" for row in rows))
    _write_mmpr(folder, rows)


def _for_gym(row):
    parts = []
    for path in row["files"]:
        if path.suffix in (".mp4", ".webm"):
            parts.append({"type": "input_video", "video_url": {"url": str(path)}})
        else:
            url = f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
            parts.append({"type": "input_image", "image_url": url, "detail": "auto"})
    parts.append({"type": "input_text", "text": row["question"]})
    return {
        "responses_create_params": {"input": [{"role": "user", "content": parts}]},
        "agent_ref": {"type": "responses_api_agents", "name": "circle_count_simple_agent"},
        "circles": [{"color": "red"}] * int(row["answer"]),
        "target_color": "red",
    }


def _write_mmpr(folder, rows):
    import pandas

    table = []
    for row in rows:
        images = [{"path": str(path.relative_to(folder))} for path in row["files"]]
        question = {"question": "<image>" * len(images) + row["question"]}
        table.append({"images": images, "extra_info": question, "reward_model": {"ground_truth": row["answer"]}})
    pandas.DataFrame(table).to_parquet(folder / "mmpr_tiny.parquet")
