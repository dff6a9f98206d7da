"""Writes a stream of tensors as sharded safetensors, with one shard in memory at a time."""

from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from .write import SHARD_BYTES, shard_name, write_index


def save_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, *, shard_bytes: int = SHARD_BYTES) -> None:
    """`folder` exists and holds no weights, as one from `staging.staged` does."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def write_shard() -> None:
        save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > shard_bytes:
            write_shard()
            size = 0
        # A slice would keep its whole stack of experts alive, and safetensors refuses tensors that share memory.
        held[name] = tensor.to("cpu", copy=tensor.untyped_storage().nbytes() > tensor.nbytes).contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    write_shard()

    files = [shard_name(number, len(shards)) for number in range(len(shards))]  # the count is known only now
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    write_index(folder, {name: file for file, names in zip(files, shards, strict=True) for name in names}, total)
