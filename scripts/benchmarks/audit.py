"""`audit` on one row, and on a dataset and another of ten times its rows, as JSON Lines and as Parquet."""

import argparse
import io
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from common import show, verdict

FILES = 20_000  # named in turn, so that the audit's cache of 4,096 headers never hits
SIZES = [(480, 640), (768, 1024), (720, 1280), (1080, 1920), (1536, 2048), (2200, 1700), (3024, 4032)]


class Cost(NamedTuple):
    wall: float
    cpu: float  # of all its processes
    megabytes: float  # the peak resident memory of the largest

    def __str__(self) -> str:
        return f"{self.wall:6.1f} s, {self.cpu:6.1f} s of CPU, {self.megabytes:4.0f} MB"


def write_images(folder: Path) -> list[bytes]:
    """Files of real sizes, half JPEG and half PNG. Returns small JPEGs, for the table to hold."""
    from PIL import Image

    originals = []
    for height, width in SIZES:
        for suffix in ("jpg", "png"):
            originals.append(folder / f"{height}.{suffix}")
            Image.effect_mandelbrot((width, height), (-2, -1, 1, 1), 50).convert("RGB").save(originals[-1])
    for index in range(FILES):
        os.link(originals[index % len(originals)], folder / str(index))
    small = [io.BytesIO() for _ in SIZES]
    for file, (height, width) in zip(small, SIZES, strict=True):
        Image.new("RGB", (width // 16, height // 16)).save(file, "JPEG")
    return [file.getvalue() for file in small]


def rows(number: int) -> Iterator[dict[str, Any]]:
    """Seven rows in ten have one image, two have two, and one has four."""
    chance, named = random.Random(0), 0
    for index in range(number):
        images = chance.choice([1] * 7 + [2, 2, 4])
        names = [str((named + each) % FILES) for each in range(images)]
        named += images
        yield {"id": index, "problem": "<image>" * images + " How many red cubes are there?" * 6, "images": names}


def write(folder: Path, numbers: list[int]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    (folder / "config.json").write_text('{"vision_config": {"min_num_patches": 1024, "max_num_patches": 13312}}')
    small = write_images(folder)
    for number in numbers:
        with (folder / f"{number}.jsonl").open("w") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows(number))
        embedded = (row | {"images": [small[int(name) % len(small)] for name in row["images"]]} for row in rows(number))
        first = pa.Table.from_pylist(list(islice(embedded, 10_000)))
        with pq.ParquetWriter(folder / f"{number}.parquet", first.schema, use_dictionary=False) as writer:
            writer.write(first)
            while group := list(islice(embedded, 10_000)):
                writer.write(pa.Table.from_pylist(group))


def audit(data: Path, *options: str) -> Cost:
    command = [sys.executable, "-m", "nemo_automodel_patch", "audit", data, "--model", data.parent, *options]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--max-model-len", "8192", "--json"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"the audit of {data.name} ended with status {process.returncode}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def measure(folder: Path, few: int) -> None:
    writer = multiprocessing.Process(target=write, args=(folder, [1, few, 10 * few]))  # a child's peak starts from ours
    writer.start()
    writer.join()
    cores = len(os.sched_getaffinity(0))
    start = sorted(audit(folder / "1.jsonl") for _ in range(5))[2]
    show("Start-up: one row, the median of five runs", {"JSON Lines": start})
    for suffix, title in (("jsonl", "JSON Lines with paths"), ("parquet", "Parquet with embedded images")):
        alone = audit(folder / f"{few}.{suffix}", "--workers", "1")
        small, large = (audit(folder / f"{number}.{suffix}") for number in (few, 10 * few))
        names = (f"{few:,} rows, 1 process", f"{few:,} rows, {cores} cores", f"{10 * few:,} rows, {cores} cores")
        show(title, dict(zip(names, (alone, small, large), strict=True)))
        verdict(f"{large.cpu / small.cpu:.1f} times the CPU time", "at most 11", large.cpu <= 11 * small.cpu)
        growth = large.megabytes / small.megabytes
        verdict(f"{growth:.2f} times the memory", "at most 1.1", growth <= 1.1)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rows", type=int, default=100_000, help="of the smaller dataset")
    few = options.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), few)
