"""Writes a folder atomically: it appears whole or not at all, and a checkpoint that it replaces is never lost."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ..errors import CheckpointError, printable, raise_faults
from .folder import INDEX, MANIFEST, SIDE_FILE, StrPath

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's
# The names of a checkpoint's own files. Replacing a checkpoint deletes nothing else.
_OWN = (
    *("model*.safetensors", "adapter_model.safetensors", INDEX, MANIFEST, SIDE_FILE, ".gitattributes"),
    *("config.json", "generation_config.json", "adapter_config.json", "*processor_config.json", "chat_template.*"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "configuration*.py", "modeling*.py", "*processing*.py"),
)


def resolved(path: StrPath) -> Path:
    """The path without links. Raises `CheckpointError` if they lead in a circle."""
    found = Path(os.path.realpath(path))
    if any(each.is_symlink() for each in (found, *found.parents)):
        raise CheckpointError(f"{printable(path)} leads through links that point to each other")
    return found


def check_destination(destination: Path, overwrite: bool, incoming: Collection[Path] = ()) -> None:
    """Raises `CheckpointError` unless `destination` can be written. `incoming` files may replace their namesakes."""
    shown = printable(destination)
    above = next(path for path in destination.parents if path.exists())
    if not above.is_dir() or not os.access(above, os.W_OK | os.X_OK):
        state = "read-only" if above.is_dir() else "not a folder"
        raise CheckpointError(f"{shown} cannot be written, because {printable(above)} is {state}")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise CheckpointError(f"{shown} exists and is not a folder")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise CheckpointError(f"{shown} is a mount point or the working folder; name a new folder inside it")
    if not any(destination.iterdir()):
        return
    if not overwrite:
        raise CheckpointError(f"{shown} already exists.\nFix: choose another folder, or ask for --overwrite.")
    if not any(destination.glob("*.safetensors")):
        raise CheckpointError(f"{shown} holds files but no checkpoint, so it is not replaced")
    strangers = sorted(_strangers(destination, Path(), incoming))
    verdict = f"in {shown} that may be no part of its checkpoint, and that replacing it would delete"
    raise_faults(strangers, "item", verdict, "choose a new folder, or move these away.")


def _strangers(root: Path, inner: Path, incoming: Collection[Path]) -> Iterator[str]:
    """Yields what is under `root / inner` but is neither a checkpoint's own file nor in `incoming`."""
    for path in (root / inner).iterdir():
        name = inner / path.name
        if not path.is_dir():
            if name not in incoming and (inner.parts or not any(map(name.match, _OWN))):
                yield str(name)
        elif any(name in each.parents for each in incoming):
            yield from _strangers(root, name, incoming)
        else:
            yield f"{name}/"


@contextlib.contextmanager
def staged(path: StrPath, *, overwrite: bool = False, incoming: Collection[Path] = ()) -> Iterator[Path]:
    """Yields an empty folder, and renames it to `path` if the block ends without an error.

    It is inside a hidden folder beside `path`. A killed process leaves that behind, and the next one clears it.
    """
    destination = resolved(path)
    check_destination(destination, overwrite, incoming)
    workshop = destination.with_name(f".{destination.name}.partial")
    new, old = workshop / "new", workshop / "old"
    with _locked(workshop, destination):
        _restore(old, destination)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            check_destination(destination, overwrite, incoming)  # `_restore` may have put a checkpoint back
            new.mkdir()
            yield new
            check_destination(destination, overwrite, incoming)
            if destination.exists() and any(destination.iterdir()):
                flush(new)  # a power cut must not take both copies
                if _exchanged(new, destination):
                    return
                destination.rename(old)
            new.rename(destination)
        finally:
            _restore(old, destination)
            shutil.rmtree(workshop, ignore_errors=True)


def flush(folder: Path) -> None:
    """Waits until the files are on the disk, and drops them from the cache so that the next read comes from there."""
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def _exchanged(one: Path, other: Path) -> bool:
    """Swaps two folders in one step. False where the system cannot, such as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def _restore(old: Path, destination: Path) -> None:
    """Puts a checkpoint back if its replacement stopped between the two renames."""
    if old.exists() and not destination.exists():
        old.rename(destination)


@contextlib.contextmanager
def _locked(workshop: Path, destination: Path) -> Iterator[None]:
    if workshop.is_symlink():
        raise CheckpointError(f"{printable(workshop)} is a link, and its name is needed for a temporary folder")
    workshop.mkdir(parents=True, exist_ok=True)
    with open(workshop / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another process is writing {printable(destination)}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # Lustre without `flock`
                raise
        yield
    with contextlib.suppress(OSError):
        workshop.rmdir()  # NFS keeps the folder until the lock file is closed
