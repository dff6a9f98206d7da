"""Copies planned tensors from file to file, a few megabytes at a time, on a few threads."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CheckpointError
from .folder import INDEX
from .plan import Output
from .shard import Stored, common_dtype, lay_out

SHARD_BYTES = 5 * 10**9
_CHUNK_BYTES = 4 * 2**20
_THREADS = 4  # reading, transposing and writing all release the GIL

Advance = Callable[[int], object]


class _Move(NamedTuple):
    """One copy of `size` bytes, from `start` in `source` to `at` in `target`. A transposed piece is one move."""

    source: Stored
    flip: bool
    start: int
    size: int
    target: Stored
    at: int


def shard_name(number: int, total: int) -> str:
    return f"model-{number + 1:05d}-of-{total:05d}.safetensors"


def write_index(folder: Path, weight_map: Mapping[str, str], total_size: int) -> None:
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(weight_map.items()))})


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def sources(output: Output, tensors: Mapping[str, Stored]) -> list[Stored]:
    """Returns where an output's pieces are stored. If their dtypes differ, the narrow ones are widened."""
    pieces = [tensors[piece.source].select(piece) for piece in output.pieces]
    dtype = common_dtype([piece.dtype for piece in pieces])
    return [piece.widened(dtype) for piece in pieces]


def write_shard(path: Path, outputs: Sequence[Output], tensors: Mapping[str, Stored], advance: Advance) -> None:
    header, places = lay_out(path, {o.name: (sources(o, tensors)[0].dtype, o.shape) for o in outputs})
    turn = threading.Lock()  # the kernel takes one writer of a file at a time, and lets the others spin
    with open(path, "xb", buffering=0) as file:

        def write(data: memoryview, offset: int) -> None:
            while data:
                with turn:
                    done = os.pwrite(file.fileno(), data, offset)
                data, offset = data[done:], offset + done

        write(memoryview(header), 0)
        _each(_moves(outputs, tensors, places), lambda m, data: write(data.data, m.target.offset + m.at), advance)


def check_written(
    outputs: Sequence[Output], tensors: Mapping[str, Stored], written: Mapping[str, Stored], advance: Advance
) -> None:
    """Reads the source and the written files again, and compares every name, dtype, shape and byte."""
    planned = {output.name: (sources(output, tensors)[0].dtype, output.shape) for output in outputs}
    if planned != {name: (tensor.dtype, tensor.shape) for name, tensor in written.items()}:
        raise CheckpointError("verification failed: the written headers are not the planned ones")

    def compare(move: _Move, data: np.ndarray) -> None:
        if not np.array_equal(data, move.target.read_into(np.empty_like(data), move.at)):
            name = next(name for name, tensor in written.items() if tensor is move.target)
            raise CheckpointError(f"verification failed: {name} differs from its source")

    _each(_moves(outputs, tensors, written), compare, advance)


def _moves(outputs: Sequence[Output], tensors: Mapping[str, Stored], places: Mapping[str, Stored]) -> Iterator[_Move]:
    for output in sorted(outputs, key=lambda output: (places[output.name].path, places[output.name].offset)):
        at = 0
        for piece, source in zip(output.pieces, sources(output, tensors), strict=True):
            step = source.nbytes if piece.flip else _CHUNK_BYTES
            for start in range(0, source.nbytes, step):
                yield _Move(
                    source, piece.flip, start, min(step, source.nbytes - start), places[output.name], at + start
                )
            at += source.nbytes


def _each(moves: Iterator[_Move], use: Callable[[_Move, np.ndarray], None], advance: Advance) -> None:
    """Reads each move's bytes and hands them to `use`. The first failure, or Ctrl-C, stops all threads."""
    lock, stop = threading.Lock(), threading.Event()

    def work() -> None:
        buffer, done = np.empty(0, np.uint8), 0
        while not stop.is_set():
            with lock:
                advance(done)
                move = next(moves, None)
            if move is None:
                return
            if len(buffer) < move.size:
                buffer = np.empty(move.size, np.uint8)
            data, done = buffer[: move.size], move.size
            use(move, move.source.read_transposed(data) if move.flip else move.source.read_into(data, move.start))

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for worker in as_completed([pool.submit(work) for _ in range(_THREADS)]):
                worker.result()
        finally:
            stop.set()
