"""Locates the tensors in a PyTorch distributed checkpoint (DCP), without importing torch.

Its `.metadata` and each block's description are pickles. They are read with inert stand-ins for the few classes that
belong in them, so nothing is imported, and nothing that a file names is ever called.
"""

import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

from ..errors import CheckpointError, printable, raise_faults
from .blocks import Block, Shape, assemble
from .plan import UNQUANTISED
from .shard import TORCH_NAMES, Stored

METADATA = ".metadata"
_STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "nemo_automodel.components.checkpoint._backports.filesystem": "_StorageInfo",
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch._utils": "_rebuild_tensor_v2",
    "collections": "OrderedDict",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}
_DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, EOFError, OverflowError, MemoryError),
    *(AttributeError, LookupError, TypeError, ValueError),  # from fields that are not what the format has
)


class _Inert:
    """Stands in for any class or function in a pickle, and only records the arguments and state that it gets."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _CLASSES.get(module, "").split():
            return type(name, (_Inert,), {})  # a new class each time, since a pickle can set its attributes
        if module == "torch" and (name in TORCH_NAMES.values() or name.removesuffix("Storage") in _STORAGES):
            return name
        if module == "torch" and name.startswith("float8"):
            raise pickle.UnpicklingError(f"it holds quantised tensors ({name}); {UNQUANTISED}")
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of the format and could run code")

    def persistent_load(self, storage: Any) -> Any:
        return storage


class _Window(io.RawIOBase):
    """A read-only file over `size` bytes of `file`, beginning at `start`."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readinto(self, out: Any) -> int:
        self._file.seek(self._start + self._at)
        data = self._file.read(max(0, min(len(out), self._size - self._at)))
        out[: len(data)] = data
        self._at += len(data)
        return len(data)


def saved_names(folder: Path) -> list[str]:
    """Returns the name of every entry in the checkpoint, tensor or not."""
    return list(_read_metadata(folder)[0])


def read_tensors(folder: Path, prefix: str = "") -> dict[str, Stored]:
    """Returns where each tensor with this `prefix` is stored. Raises `CheckpointError` for a lost or damaged file."""
    shapes, places = _read_metadata(folder)
    tensors = {name: shape for name, shape in shapes.items() if shape is not None and not name.endswith("_extra_state")}
    tensors = {name: shape for name, shape in tensors.items() if name.startswith(prefix)}
    files = sorted({file for _, _, file, _, _ in places})
    raise_faults(
        [file for file in files if Path(file).name != file], "file", f"outside the folder, named by {METADATA}"
    )
    raise_faults(
        [file for file in files if not (folder / file).is_file()], "shard", f"missing from {printable(folder)}"
    )
    blocks: dict[str, list[Block]] = {}
    for name, corner, file, start, size in places:
        if name in tensors:
            blocks.setdefault(name, []).append(_read_block(folder / file, start, size, corner))
    raise_faults(
        [name for name in tensors if name not in blocks], "tensor", f"that {METADATA} lists, but places in no file"
    )
    return assemble(blocks, tensors)


def _read_metadata(folder: Path) -> tuple[dict[str, Shape | None], list[tuple[str, Shape, str, int, int]]]:
    """Returns each entry's shape (None unless a tensor), and each block's name, corner, file, start and size."""
    try:
        with open(folder / METADATA, "rb") as file:
            fields = _Unpickler(file).load().state
        entries = fields["state_dict_metadata"].items()
        shapes = {str(name): _shape(entry.state["size"]) if entry.state else None for name, entry in entries}
        places = []
        for index, place in fields["storage_data"].items():
            name, corner, where = str(index.state["fqn"]), index.state.get("offset"), place.state
            if where.get("transform_descriptors"):
                raise ValueError("its blocks are compressed or otherwise transformed")
            span = str(where["relative_path"]), int(where["offset"]), int(where["length"])
            places.append((name, _shape(corner) if corner else (), *span))
    except _DAMAGE as error:
        raise CheckpointError(f"{printable(folder / METADATA)} cannot be read: {printable(error)}") from None
    return shapes, places


def _shape(size: Any) -> Shape:
    return tuple(map(int, size.arguments[0]))


def _read_block(path: Path, start: int, size: int, corner: Shape) -> Block:
    """Locates a block's data. A block is `torch.save` output: an uncompressed zip of a pickle and a storage."""
    if path.stat().st_size < start + size:
        raise CheckpointError(f"{printable(path)} is truncated: {METADATA} places a block up to byte {start + size:,}")
    try:
        with open(path, "rb") as file, zipfile.ZipFile(_Window(file, start, size)) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                raise ValueError("it is compressed")
            description = _Unpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()
            (_, kind, key, *_), skipped, shape, strides, *_ = description.arguments
            data = members[f"data/{key}"]
            file.seek(start + data.header_offset + 26)  # a 30-byte zip header ends in two field lengths
            offset = start + data.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        order = _memory_order(shape, strides)
        stored = Stored(
            path, offset, _STORAGES[kind.removesuffix("Storage")], tuple(int(shape[axis]) for axis in order)
        )
        if stored.nbytes and (skipped or stored.nbytes != data.file_size):
            raise ValueError("its storage is not the size of its tensor")
    except _DAMAGE as error:
        raise CheckpointError(
            f"the block at byte {start:,} of {printable(path)} cannot be read: {printable(error)}"
        ) from None
    return Block(corner, stored, None if order == sorted(order) else tuple(map(order.index, range(len(order)))))


def _memory_order(shape: Shape, strides: Shape) -> list[int]:
    """Returns the axes from outermost to innermost in memory. `torch.save` keeps a transposed view transposed."""
    axes = list(range(len(shape)))
    for order in (axes, sorted(axes, key=lambda axis: -strides[axis])):
        dense = {axis: math.prod(shape[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
        if 0 in shape or all(shape[axis] == 1 or strides[axis] == dense[axis] for axis in axes):
            return order
    raise ValueError(f"its strides {strides} leave gaps")
