"""Keeps a written checkpoint from being open to anyone to whom what it was made from is closed."""

import stat
from collections.abc import Iterable
from pathlib import Path

_OTHERS = stat.S_IRWXO


def narrow(folder: Path, models: Iterable[Path]) -> None:
    """Takes from `folder`, and all in it, each right of the group or of others that one of `models` withholds."""
    group, withheld = folder.stat().st_gid, 0
    for model in filter(Path.exists, models):
        withheld |= _withheld(model, group)
        if model.is_file():  # its folder may be all that closes it
            withheld |= _withheld(model.parent, group)
    for path in (*folder.rglob("*"), folder):
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & withheld:
            path.chmod(mode & ~withheld)


def _withheld(path: Path, group: int) -> int:
    status = path.stat()
    of_others = status.st_mode & _OTHERS
    of_group = status.st_mode >> 3 & _OTHERS if status.st_gid == group else of_others  # another group is others to it
    needed = stat.S_IXOTH if path.is_dir() else stat.S_IROTH
    withheld = 0
    for rights, shift in ((of_group, 3), (of_others, 0)):
        if not rights & needed:
            withheld |= _OTHERS << shift
        elif not rights & stat.S_IWOTH:
            withheld |= stat.S_IWOTH << shift
    return withheld
