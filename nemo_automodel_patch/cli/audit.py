"""`audit`: which rows of a dataset the generator and the learner will see differently, and why."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ..audit import dataset, page
from ..audit.findings import Auditor, Finding, Summary, Verdict
from ..errors import count, printable

JSON_VERSION = 1
_PIN = "this package repairs it in NeMo-RL and Prime-RL; elsewhere, use `nemo_automodel_patch.rollout.pin`"
REMEDIES = {
    **dict.fromkeys(("resized", "rotated", "transparent"), _PIN),
    "normalisation": "give config.json and the processor's file the same mean and deviation",
    "placeholders": "look for truncation, or for ids that were expanded twice",
    "refused": "raise the context, or drop the row",
    "oversized": "shrink the file",
    "unreadable": "mend the path or the file",
    "remote": "download it, and use its path",
    "bad-row": "mend the line",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if nothing was found, 1 on findings, and 2 if it could not run."
    parser.add_argument("data", metavar="DATA", type=Path, help="a dataset or rollout dump in JSON Lines")
    parser.add_argument("--model", metavar="DIR", type=Path, required=True, help="a checkpoint; no weights are read")
    parser.add_argument("--max-model-len", metavar="N", type=_positive, required=True, help="the generator's context")
    parser.add_argument("--json", action="store_true", help="print the findings and the summary as one JSON object")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a page with both views of the worst rows")


def run(arguments: argparse.Namespace) -> int:
    auditor = Auditor.for_checkpoint(arguments.model, arguments.max_model_len, arguments.data.absolute().parent)
    if arguments.html:
        _check_destination(arguments.html, arguments.data)

    summary, worst, listed = Summary(), page.Worst(), False
    opening = f'{{"version": {JSON_VERSION}, "findings": ['  # written by hand, so that findings need not be kept
    write = tqdm.write if sys.stdout.isatty() else print  # on a terminal, the bar must make way
    encoding = sys.stdout.encoding or "utf-8"
    for verdict in _verdicts(arguments.data, auditor):
        summary.add(verdict)
        if arguments.html:
            worst.add(verdict)
        for finding in verdict.findings:
            if arguments.json:
                write(f"{',' if listed else opening} {json.dumps(dataclasses.asdict(finding))}")
            else:
                write(printable(_describe(finding)).encode(encoding, "backslashreplace").decode(encoding))
            listed = True
    if not summary.rows:
        raise ValueError(f"{arguments.data} has no rows")

    if arguments.json:
        print(f'{"" if listed else opening}], "summary": {json.dumps(vars(summary))}}}')
    else:
        print("\n" * listed + "\n".join(_conclusion(summary, arguments.max_model_len)))
    if arguments.html:
        text = page.render(arguments.data.name, auditor, summary, worst)
        arguments.html.write_text(text, encoding="utf-8", errors="backslashreplace")
        print(f"Wrote {arguments.html}", file=sys.stderr)
    return 1 if summary.rows_with_findings else 0


def _verdicts(path: Path, auditor: Auditor) -> Iterator[Verdict]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size if file.seekable() else None
        pace = 0 if sys.stderr.isatty() else 30  # seconds: a log gets the bar seldom
        unit = "B" if size else " rows"
        with tqdm(
            total=size, unit=unit, unit_scale=True, leave=False, mininterval=max(pace, 0.1), maxinterval=60, delay=pace
        ) as bar:
            try:
                for row in dataset.rows(file):
                    yield auditor.judge(row)
                    bar.update(file.tell() - bar.n if size else 1)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None


def _describe(finding: Finding) -> str:
    image = "" if finding.image is None else f", image {finding.image} ({finding.source})"
    remedy = f"; a context of {finding.context} avoids it" if finding.context else ""
    return f"line {finding.line}{image}: {finding.code}: {finding.detail}{remedy}"


def _conclusion(summary: Summary, context: int) -> Iterator[str]:
    audited = f"{count(summary.rows, 'row')} with {count(summary.images, 'image')}, at a context of {context}"
    if not summary.rows_with_findings:
        yield f"No findings in {audited}."
        return
    yield f"Findings in {summary.rows_with_findings} of {audited}:"
    for code, rows in summary.rows_by_code.most_common():
        yield f"  {code}: {count(rows, 'row')}; {REMEDIES[code]}"
    if summary.context:
        yield f"--max-model-len {summary.context} holds these images at full size; add room for the text."


def _check_destination(html: Path, data: Path) -> None:
    """Before the audit, which may take long."""
    if html.exists() and data.exists() and html.samefile(data):
        raise ValueError(f"--html {html} would overwrite the dataset")
    if html.is_dir() or not os.access(html if html.exists() else html.absolute().parent, os.W_OK):
        raise ValueError(f"--html {html} must be a file in a folder that exists and can be written")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, such as 8192, not {text!r}")
    return int(text)
