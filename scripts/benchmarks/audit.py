"""`audit`'s CPU time through the command, beside Pillow's for decoding the same files; and its memory."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import show, verdict

ORIGINALS = 8  # of each kind; hard links give them many names
# The suffix, the height and width, and how many files. Each kind takes Pillow a few seconds.
KINDS = {
    "photos, 64 x 64": ("jpg", (64, 64), 20_000),
    "photos, 224 x 224": ("jpg", (224, 224), 10_000),
    "photos, 480 x 640": ("jpg", (480, 640), 2000),
    "photos, 3024 x 4032": ("jpg", (3024, 4032), 64),
    "renders, 320 x 480": ("png", (320, 480), 1000),
    "pages, 2200 x 1700": ("png", (2200, 1700), 200),
    "cut-outs, 768 x 1024": ("png", (768, 1024), 200),
}


class Cost(NamedTuple):
    cpu: float  # of all its processes
    wall: float
    megabytes: float  # the peak resident memory of the largest


def write_originals(folder: Path, kind: str, seed: int) -> None:
    from PIL import Image

    from tests.support.vllm_images import page, photo

    suffix, size, _ = KINDS[kind]
    for index in range(ORIGINALS):
        image = page(*size, f"Page {seed + index}") if kind.startswith("pages") else photo(*size, seed + index)
        if kind.startswith("renders"):
            image.putalpha(255)
        elif kind.startswith("cut-outs"):
            image.putalpha(Image.radial_gradient("L").resize(image.size).point(lambda level: 255 * (level < 160)))
        image.save(folder / f"{index}.{suffix}")


def audit(folder: Path, files: list[Path]) -> Cost:
    (folder / "config.json").write_text('{"vision_config": {"min_num_patches": 1024, "max_num_patches": 13312}}')
    question = "<image>" + " How many red cubes are there?" * 6
    with (folder / "rows.jsonl").open("w") as rows:
        rows.writelines(f"{json.dumps({'problem': question, 'images': [str(file)]})}\n" for file in files)
    command = [sys.executable, "-m", "nemo_automodel_patch", "audit", rows.name, "--model", folder]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--max-model-len", "8192", "--json"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"the audit ended with status {process.returncode}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024)


def pillow(files: list[Path]) -> float:
    """The CPU time to open and decode the files, without any start-up or conversion."""
    from PIL import Image

    Image.preinit()
    start = time.process_time()
    for file in files:
        with Image.open(file) as image:
            image.load()
    return time.process_time() - start


def compare(title: str, folder: Path, files: list[Path], repeats: int) -> None:
    with multiprocessing.Pool(1) as apart:  # a child's peak memory starts from ours
        rounds = [(apart.apply(pillow, [files]), audit(folder, files)) for _ in range(repeats)]
    theirs = statistics.median(seconds for seconds, _ in rounds)
    ours = sorted(cost for _, cost in rounds)[repeats // 2]
    figures = f"{ours.cpu:.2f} s of CPU with start-up, {ours.wall:.2f} s in all, {ours.megabytes:.0f} MB"
    show(f"{len(files):,} {title}", {"Pillow": f"{theirs:.2f} s of CPU", "audit": figures})
    verdict(f"{ours.cpu / theirs:.2f} times Pillow's CPU time", "at most 1.3", ours.cpu <= 1.3 * theirs)


def measure(folder: Path, kind: str, seed: int, repeats: int) -> None:
    with multiprocessing.Pool(1) as apart:
        apart.apply(write_originals, (folder, kind, seed))
    originals = sorted(folder.iterdir())
    files = [folder / f"copy-{index}{originals[0].suffix}" for index in range(KINDS[kind][2])]
    for index, file in enumerate(files):
        os.link(originals[index % ORIGINALS], file)
    if kind == next(iter(KINDS)):
        show("Start-up", {"one row": f"{sorted(audit(folder, files[:1]) for _ in range(5))[2].cpu:.2f} s of CPU"})
    compare(kind, folder, files, repeats)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--images", type=Path, metavar="DIR", help="measure the JPEGs and PNGs below it instead")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--repeats", type=int, default=3)
    given = options.parse_args()
    for name in ["images"] if given.images else KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            if given.images:
                own = [file for file in given.images.absolute().rglob("*") if file.suffix in (".jpg", ".jpeg", ".png")]
                compare(name, Path(scratch), own, given.repeats)
            else:
                measure(Path(scratch), name, given.seed, given.repeats)
