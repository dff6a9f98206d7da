"""The `convert` command: rewrites a checkpoint in another layout."""

import argparse
import re
from collections.abc import Iterable

from tqdm import tqdm

from ..checkpoint import Conversion, convert_checkpoint
from ..checkpoint.folder import SIDE_FILE
from ..checkpoint.layouts import TOWERS
from ..checkpoint.rounding import ROUNDINGS
from ..errors import MAX_LISTED, count, printable
from ..tools.common import progress_bar

_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_KINDS = {
    ".mtp.": "MTP",
    "video_embedder": "video embedder",
    "sound_": "sound",
    "input_conditioner": "input conditioner",
    "layer_scale": "layer scales",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="a checkpoint folder, or a training step's; its layout is detected"
    )
    parser.add_argument("destination", metavar="DST", help="the folder to create")
    parser.add_argument(
        "--to",
        required=True,
        choices=("hf", "automodel", "prime", "transformers"),
        help="the layout to write; the last is for a LoRA that PEFT is to load over transformers' built-in class",
    )
    parser.add_argument(
        "--base", metavar="FOLDER", help="the checkpoint that a run started from (default: the one that it names)"
    )
    parser.add_argument("--merge", action="store_true", help="for a LoRA: write its base with the LoRA in the weights")
    parser.add_argument(
        "--rounding",
        choices=ROUNDINGS,
        help="with --merge: how to round, whatever that loses (default: nearest, unless it loses much of the update)",
    )
    parser.add_argument("--dry-run", action="store_true", help="make every check and write nothing")
    parser.add_argument("--verify", action="store_true", help="read the output back from the disk and compare it")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint at DST")
    parser.add_argument("--shard-size", type=_size, default="5GB", metavar="SIZE", help="default: %(default)s")
    parser.add_argument(
        "--tower",
        choices=TOWERS,
        help="with --to automodel: the vision tower's names (default: the tower that the installed release builds)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.tower and arguments.to != "automodel":
        raise ValueError("--tower goes with --to automodel")
    bar = None

    def show(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:  # not before the checks have passed, so that an error stands alone
            bar = progress_bar(total, "B")
        bar.update(done - bar.n)

    try:
        report = convert_checkpoint(
            arguments.source,
            arguments.destination,
            f"automodel:{arguments.tower}" if arguments.tower else arguments.to,
            base=arguments.base,
            merge=arguments.merge,
            rounding=arguments.rounding,
            overwrite=arguments.overwrite,
            verify=arguments.verify,
            dry_run=arguments.dry_run,
            shard_bytes=arguments.shard_size,
            progress=show,
        )
    except OSError as error:
        raise OSError(f"{error}. {printable(arguments.destination)} was not written.") from error
    finally:
        if bar is not None:
            bar.close()
    print(*map(printable, _summary(report, arguments)), sep="\n")
    return 0


def _summary(report: Conversion, arguments: argparse.Namespace) -> list[str]:
    size = tqdm.format_sizeof(report.nbytes, "B")
    lines = [
        f"{'Would convert' if arguments.dry_run else 'Converted'} {arguments.source} "
        f"({'merged into its base' if arguments.merge else report.source_layout}) "
        f"to {arguments.destination} ({report.target_layout})",
        f"  weights: {count(report.tensors, 'tensor')}, {size}, in {count(len(report.shards), 'shard')}",
    ]
    if report.base:
        lines.append(f"  base: {report.base}")
    if report.filled:
        lines.append(f"  filled in from the base: {_kinds(report.filled)}")
    if arguments.merge:
        lines.append(f"  lost to rounding: {report.lost:.1%} of the update, in the kind of weight that lost most")
    if report.set_aside:
        lines.append(
            f"  set aside in {SIDE_FILE}: {count(len(report.set_aside), 'tensor')} ({_kinds(report.set_aside)})"
        )
    if report.copied:
        lines.append(f"  copied: {_listed(*report.copied)}")
    if report.left_behind:
        lines.append(f"  left behind: {_listed(*report.left_behind)}")
    if report.lacking:
        lines.append(f"  not whole: the source lacks {_listed(*report.lacking)}, which its config declares")
    if arguments.verify and not arguments.dry_run:
        lines.append(f"  {'read back' if report.lacking else 'verified'}: every byte matches the source")
    return lines + [f"  to do: {step}" for step in report.to_do]


def _kinds(names: Iterable[str]) -> str:
    return _listed(*dict.fromkeys(map(_kind, names)))


def _kind(name: str) -> str:
    known = (kind for mark, kind in _KINDS.items() if mark in name)
    return next(known, name.rpartition(".")[2])


def _listed(*names: str) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]B)?", text.upper())
    if not found or not (size := int(float(found[1]) * _UNITS[found[2] or ""])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 5GB")
    return size
