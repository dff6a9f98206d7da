"""Writes a folder atomically: it appears whole or not at all, and a checkpoint that it replaces is never lost."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import CheckpointError, printable, raise_faults
from . import access, companions
from .folder import INDEX, MANIFEST, SIDE_FILE, StrPath

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's
# Replacing a checkpoint deletes nothing but these.
_OWN = ("model*.safetensors", "adapter_model.safetensors", INDEX, MANIFEST, SIDE_FILE, *companions.OWN)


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
            if name not in incoming and not companions.is_named(name, _OWN) and str(name) != ".gitattributes":
                yield str(name)
        elif any(name in each.parents for each in incoming):
            yield from _strangers(root, name, incoming)
        else:
            yield f"{name}/"


@contextlib.contextmanager
def staged(
    path: StrPath, *, overwrite: bool = False, incoming: Mapping[Path, Path] | None = None, sources: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yields an empty folder, and renames it to `path` if the block ends without an error.

    It is inside a hidden folder beside `path`. A killed process leaves that behind, and the next one clears it.

    Args:
        incoming: the files that the block copies, by their new names.
        sources: all else that it reads. The result is no more open than these, or than what it replaces.
    """
    destination, incoming = resolved(path), incoming or {}
    check_destination(destination, overwrite, incoming)
    workshop = destination.with_name(f".{destination.name}.partial")
    # Its own name, so that two writers on a file system without locks cannot mix their files.
    new, old = workshop / f"new-{uuid.uuid4().hex}", workshop / "old"
    with _locked(workshop, destination):
        _restore(old, destination)
        for leftover in (old, *workshop.glob("new*")):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            check_destination(destination, overwrite, incoming)  # `_restore` may have put a checkpoint back
            new.mkdir()
            yield new
            check_destination(destination, overwrite, incoming)
            access.narrow(new, {*incoming.values(), *sources, destination, *destination.glob("*")})
            _put_in_place(new, old, destination)
        finally:
            _restore(old, destination)
            shutil.rmtree(workshop, ignore_errors=True)


def _put_in_place(new: Path, old: Path, destination: Path) -> None:
    """Renames `new` to `destination`. What was there ends up as `new`, and is `old` only while it is the sole copy."""
    if _is_vacant(destination):
        new.rename(destination)
        return
    flush(new)  # a power cut must not take both copies
    if not _exchanged(new, destination):
        destination.rename(old)
        new.rename(destination)
        old.rename(new)


def _is_vacant(folder: Path) -> bool:
    return not folder.exists() or not any(folder.iterdir())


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
    if not old.exists():
        return
    if _is_vacant(destination):  # a job's script may have made the folder again
        old.rename(destination)
    elif any(old.parent.glob("new*")):  # so what stands there is not the replacement
        raise CheckpointError(
            f"a run that was replacing {printable(destination)} was killed, and the checkpoint that stood there is "
            f"now {printable(old)}.\nFix: move it to a safe place, or delete it."
        )


@contextlib.contextmanager
def _locked(workshop: Path, destination: Path) -> Iterator[None]:
    if workshop.is_symlink():
        raise CheckpointError(f"{printable(workshop)} is a link, and its name is needed for a temporary folder")
    workshop.mkdir(0o700, parents=True, exist_ok=True)  # private, until the files in it have their modes
    with open(workshop / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another process is writing {printable(destination)}") from None
        except OSError:  # no locks here: Lustre, NFS and Cray's DVS each say so with another number
            pass
        yield
    with contextlib.suppress(OSError):
        workshop.rmdir()  # NFS keeps the folder until the lock file is closed
