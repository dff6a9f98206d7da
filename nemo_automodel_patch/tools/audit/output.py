"""Prints the audit's findings as they come, as text or as JSON, so that none need be kept."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from ...errors import count, printable
from ..common import as_json, note
from .auditor import AuditedJob
from .findings import Finding, RowFindings, Summary
from .rows import PROMPT_START, DatasetRow

JSON_VERSION = 1
_COUNTS = ("rows", "images", "rows_with_findings", "without_media")
_SUMMARY_FIELDS = (*_COUNTS, "rows_by_code", "context", "prompt_tokens")
_DATASET_FIELDS = (*_COUNTS, "videos", "sounds", "skipped", "columns", "passed_over", "quirks")
_PIN = "this package repairs it in NeMo-RL, Prime-RL and fine-tuning; elsewhere, use `nemo_automodel_patch.rollout.pin`"
_PLAIN_PATH = "; `doctor --config` says whether this package repairs it in your recipe"
_REPAIRED = ("resized", "rotated", "transparent")
REMEDIES = {
    "resized": "give vLLM and the processor the same limits; see `mm_processor_kwargs`",
    "rotated": f"save the file upright{_PLAIN_PATH}",
    "transparent": f"save the file without transparency{_PLAIN_PATH}",
    "video-resized": f"give both sides the same `video_` settings{_PLAIN_PATH}",
    "cut": "this package cuts it in fine-tuning and on NeMo-RL's plain path; elsewhere, use its `rollout.reproduce`",
    "damaged-exif": "save the file again without its EXIF block",
    "normalisation": "give config.json and the processor's file the same mean and deviation",
    "placeholders": "give each tag one file; in a dump, look for truncation, or for ids that were expanded twice",
    **dict.fromkeys(("refused", "too-long"), "raise the limit, or drop the row"),
    "no-room": "raise the context, or drop the row: its answers will be cut off",
    **dict.fromkeys(("erased", "partly-erased"), "save the file with 8 bits, over a background that shows it"),
    "unread": "if the trainer reads it, name its column with --image-column or its like; if not, name the others",
    "oversized": "shrink the file",
    "unreadable": "mend the path or the file; --image-root says where relative paths start",
    "remote": "mend the URL, or download the file and use its path",
    "bad-row": "mend the row",
}


class Text:
    def __init__(self) -> None:
        self._listed = False

    def row(self, dataset: str, place: str, found: RowFindings) -> None:
        named = "" if found.row.id is None else f"id {found.row.id}: "
        more = "..." if len(found.row.prompt) == PROMPT_START else ""
        row = f' [{named}"{found.row.prompt}{more}"]' if named or found.row.prompt else ""
        lines = [place + _describe(finding) + row for finding in found.findings]
        _write("\n".join(map(printable, lines)))
        self._listed = True

    def finish(
        self, summary: Summary, datasets: Sequence[tuple[str, Summary]], job: AuditedJob, failures: Sequence[str]
    ) -> None:
        quirks = [
            f"{name}: a trainer's own loader may reject it: {'; '.join(each.quirks)}."
            for name, each in datasets
            if each.quirks
        ]
        lost = [f"{count(len(failures), 'dataset')} could not be audited."] * bool(failures)
        lines = [*conclusion(summary, job), *quirks, *lost]
        _write("\n" * self._listed + "\n".join(map(printable, lines)))


class Json:
    _OPENING = f'{{"version": {JSON_VERSION}, "findings": ['

    def __init__(self) -> None:
        self._listed = False

    def row(self, dataset: str, place: str, found: RowFindings) -> None:
        row = identity(dataset, found.row) | {"prompt": found.row.prompt}
        for finding in found.findings:
            _write(f"{',' if self._listed else self._OPENING} {as_json(row | vars(finding))}")
            self._listed = True

    def finish(
        self, summary: Summary, datasets: Sequence[tuple[str, Summary]], job: AuditedJob, failures: Sequence[str]
    ) -> None:
        each = [{"name": name} | {field: getattr(own, field) for field in _DATASET_FIELDS} for name, own in datasets]
        totals = as_json({field: getattr(summary, field) for field in _SUMMARY_FIELDS})
        error = f', "error": {as_json("; ".join(failures))}' * bool(failures)
        opening = "" if self._listed else self._OPENING
        _write(f'{opening}], "datasets": {as_json(each)}, "summary": {totals}{error}}}')

    def fail(self, message: str) -> None:
        """Closes the JSON if it was begun. Otherwise it has no `findings`, as an empty list would read as a pass."""
        opening = "]" if self._listed else f'{{"version": {JSON_VERSION}'
        _write(f'{opening}, "error": {as_json(message)}}}')


def identity(dataset: str, row: DatasetRow) -> dict[str, Any]:
    return {"dataset": dataset, "row": row.row, "line": row.line, "id": row.id}


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def note_columns(name: str, summary: Summary) -> None:
    if summary.columns:
        note(f"{name}: media were read from {quoted(summary.columns)}")
    passed_over = [column for column in summary.passed_over if column not in summary.columns]
    if passed_over:
        note(f"{name}: not read, as copies or a grader's: {quoted(passed_over)}; --image-column and its like read them")
    if summary.skipped:
        note(f"{name}: the recipe's loader leaves out {count(summary.skipped, 'row')} with several images")


def _write(text: str) -> None:
    (tqdm.write if sys.stdout.isatty() else print)(text)  # on a terminal, the bar must make way


def _describe(finding: Finding) -> str:
    item = f", {finding.item} ({finding.source})" if finding.item else ""
    remedy = f"; a context of {finding.context} avoids it" if finding.context else ""
    return f"{item}: {finding.code}: {finding.detail}{remedy}"


def conclusion(summary: Summary, job: AuditedJob) -> Iterator[str]:
    numbers = {"image": summary.images, "video": summary.videos, "sound": summary.sounds}
    media = ", ".join(count(number, kind) for kind, number in numbers.items() if number)
    audited = f"{count(summary.rows, 'row')} with {media}, at a context of {job.max_model_len}"
    if not summary.rows_with_findings:
        yield f"No findings in {audited}."
    else:
        yield f"Findings in {summary.rows_with_findings} of {audited}:"
    for code, rows in summary.rows_by_code.most_common():
        yield f"  {code}: {count(rows, 'row')}; {_PIN if code in _REPAIRED and job.model.repaired else REMEDIES[code]}"
    if summary.context:
        yield f"--max-model-len {summary.context} holds these media at full size; add room for the text."
    yield f"{count(summary.without_media, 'row')} had no media."
    if spread := summary.prompt_tokens:
        shares = "half up to {median}, 90% up to {p90}, 99% up to {p99}".format(**spread)
        yield f"Prompts have about {spread['least']} to {spread['most']} tokens: {shares}."
