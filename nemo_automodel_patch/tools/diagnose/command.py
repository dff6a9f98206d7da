"""The `diagnose` command: says whether a run's log-prob error is high, and whether the media are why."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ...errors import printable
from ...logprobs import verdict
from ..common import aligned, as_json, check_destinations, whole_number, wrapped, write_page
from . import dump, page, report, tables

_STATUS = {verdict.HEALTHY: 0, verdict.CANNOT_TELL: 3, verdict.UNEXPLAINED: 3}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if healthy, 1 on a fault, 2 if it could not run, and 3 if it cannot tell."
    parser.add_argument(
        "dumps",
        metavar="DUMP",
        type=Path,
        nargs="+",
        help=f"a {dump.PATTERN}, a folder of them, or Prime-RL's token exports",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a page with plots")
    parser.add_argument(
        "--worst", metavar="N", type=whole_number, default=10, help="how many rows to list (default: 10)"
    )
    parser.add_argument(
        "--placeholder",
        metavar="ID",
        type=whole_number,
        action="append",
        default=[],
        help="the token that stands for media, if the model is no Nemotron Omni, Qwen or Gemma; may be repeated",
    )
    parser.add_argument(
        "--healthy-error",
        metavar="X",
        type=_error,
        help=f"the highest token_mult_prob_error of this model's healthy runs (default: {verdict.HEALTHY_ERROR}, and "
        f"{verdict.QUIET_ERROR} to clear media without any text beside them)",
    )


def run(arguments: argparse.Namespace) -> int:
    files = dump.find(arguments.dumps)
    if arguments.html and arguments.html.match(f"{dump.PATTERN}*"):
        raise ValueError(f"--html {arguments.html} would overwrite a dump")
    check_destinations({"--html": arguments.html}, [file for each in files for file in dump.files_of(each)])

    judge = verdict.Judge(arguments.healthy_error)
    steps = report.read(files, dump.placeholders(arguments.placeholder), arguments.worst)
    with tqdm(steps, total=len(files), unit=" dumps", leave=False, delay=1, disable=None) as bar:
        found = report.build(bar, judge, arguments.worst)
    found["notes"] += [
        f"{each} holds dumps as Parquet, which are not read." for each in dump.in_parquet(arguments.dumps)
    ]

    if arguments.json:
        print(as_json(found, allow_nan=False))
    else:
        print(*map(printable, _lines(found)), sep="\n")
    if arguments.html:
        write_page(arguments.html, page.render(found))
    return _STATUS.get(found["verdict"]["code"], 1)


def _lines(found: tables.Report) -> Iterator[str]:
    yield from wrapped(tables.overview(found))
    yield from wrapped(tables.LEGEND)
    for table in tables.tables(found):
        yield from ("", table.title, *aligned(table))
    yield ""
    for remark in found["notes"]:
        yield from wrapped(f"Note: {remark}")
    yield f"Verdict: {found['verdict']['headline']}."
    yield from wrapped(found["verdict"]["reason"])
    yield from wrapped(f"Next: {found['verdict']['next']}")


def _error(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1 < value <= 2:
        raise argparse.ArgumentTypeError(f"must be a number above 1 and at most 2, such as 1.02, not {text!r}")
    return value
