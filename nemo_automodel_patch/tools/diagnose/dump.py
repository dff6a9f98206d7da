"""Reads dumps, which hold one rollout a line, and finds the media in a rollout.

A dump is one step: a `train_data_step*.jsonl` of NeMo-RL's, or a folder of Prime-RL's token exports.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ...core.runs import NOWHERE, Tokens, find_runs
from ...errors import redacted
from ...families.family import Placeholder
from ...families.registry import FAMILIES
from ...logprobs.rollouts import CEILING as CEILING
from ...logprobs.rollouts import Rollout
from . import exports

PATTERN = "train_data_step*.jsonl"
_PARQUET = "train_data_parquet"
_LONGEST_LINE = 2**29  # bytes. A rollout of a million tokens has a fifth of that.
_MOST_IDS = 2**22  # sixteen times the largest vocabulary
_EXCERPT = 100
_GIVEN = "as given"
_LONGER_THAN_PROSE = 16  # a run this long is media even without start and end tokens


@dataclass(frozen=True)
class DumpRow(Rollout):
    file: Path
    index: int  # NeMo-RL's `idx`
    line: int
    agent: str | None
    content: Any

    def files(self) -> list[str]:
        """The paths and URLs of the media that the conversation names."""
        return list(_files(self.content))

    def excerpt(self) -> str:
        """Returns the start of the conversation's text. NeMo Gym's rows have none."""
        text = " ".join(_texts(self.content))
        text = re.sub(r"(<[^<>]{1,30}>)\1+", r"\1", text)  # an expanded placeholder would fill the excerpt
        return redacted(" ".join(text.split()))[:_EXCERPT]


class CutOff(Exception):
    """A dump's last line is incomplete, as when the job was killed. All earlier rows have been yielded."""


def find(paths: Iterable[Path]) -> list[Path]:
    """Returns the files among `paths` and the dumps below its folders, each once, in the order of their steps."""
    files = []
    for path in paths:
        found = [*path.rglob(PATTERN), *path.rglob(f"{PATTERN}.gz")] if path.is_dir() else [path]
        found += exports.steps_in(path) if path.is_dir() else []
        found = [each for each in found if not (each.suffix == ".gz" and each.with_suffix("") in found)]
        if not found and in_parquet([path]):
            raise ValueError(f"{path} has its dumps as {_PARQUET}, which is not read. Have NeMo-RL write JSON.")
        if not found:
            raise ValueError(
                f"{path} holds no {PATTERN}. NeMo-RL writes them below `logger.log_dir`, "
                "unless `env.should_log_nemo_gym_responses` is true. Nor does it hold Prime-RL's token_exports/, "
                "which need `trainer.enable_token_export`."
            )
        files += found
    distinct = {file.resolve(): file for file in files}
    return sorted(distinct.values(), key=lambda file: (file.parent, step_of(file) or 0, file.name))


def in_parquet(paths: Iterable[Path]) -> list[Path]:
    """The folders at or below `paths` in which a later NeMo-RL has written its dumps as Parquet."""
    return [each for path in paths for each in [path, *path.rglob(_PARQUET)] if _PARQUET in each.absolute().parts]


def step_of(path: Path) -> int | None:
    found = re.search(r"step_?(\d+)", path.parent.name if path.match(exports.FILES) else path.name)
    return int(found[1]) if found else None


def files_of(path: Path) -> list[Path]:
    return sorted(path.glob(exports.FILES)) if path.is_dir() else [path]


def rows(path: Path) -> Iterator[DumpRow]:
    """Yields a dump's rows. Raises `CutOff` at the end of a truncated file, and `ValueError` for other damage."""
    if not path.is_dir():
        yield from _rows_of_file(path)
        return
    found, is_cut = list[DumpRow](), False
    for file in files_of(path):
        try:
            for row in _rows_of_file(file):
                found.append(row)
        except CutOff:
            is_cut = True
    # Prime-RL spreads a prompt's rollouts over its ranks. They share their noise, so they must be judged together.
    yield from sorted(found, key=lambda row: row.ids.tobytes())
    if is_cut:
        raise CutOff


def _rows_of_file(path: Path) -> Iterator[DumpRow]:
    broken, index = None, 0
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        for number, line in enumerate(_whole(file, path), 1):
            if line.isspace():
                continue
            if broken:
                raise broken
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                broken = ValueError(f"{path}, line {number}: not a row of JSON Lines in UTF-8 ({error})")
                if not _may_be_cut(line):
                    raise broken from None
                continue
            try:
                yield _row(fields, path, index, number)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            index += 1
    if broken:
        raise CutOff


def _whole(file: IO[bytes] | gzip.GzipFile, path: Path) -> Iterator[bytes]:
    try:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise ValueError(f"{path} has a line of over {_LONGEST_LINE >> 20} MiB, which cannot be one rollout")
            yield line
    except EOFError:
        raise CutOff from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _may_be_cut(line: bytes) -> bool:
    """True if `line` starts as a row does, or with a crashed file system's zeros, but does not end as one."""
    return line.startswith((b"{", b"\0")) and not re.search(rb"},?[\r\n]", line[-4:])


def _row(fields: Any, file: Path, index: int, line: int) -> DumpRow:
    if not isinstance(fields, dict):
        raise ValueError("a row must be a JSON object")
    if exports.LEARNER in fields:
        fields = exports.as_dump(fields)
    mask = _numbers(fields, "token_loss_mask")
    generator = _numbers(fields, "generation_logprobs", len(mask))
    learner = _numbers(fields, "prev_logprobs", len(mask))
    ids = _numbers(fields, "token_ids", len(mask)) if "token_ids" in fields else np.empty(0)
    if not ((ids >= 0) & (ids < _MOST_IDS)).all():
        raise ValueError(f"`token_ids` must be from 0 to {_MOST_IDS - 1}")
    masked = "sample_loss_mask" in fields and not _numbers(fields, "sample_loss_mask", 1)[0]
    positions = np.flatnonzero(mask[1:]) + 1  # as in NeMo-RL's loss: nothing predicts the first token
    if isinstance(fields.get("idx"), int):
        index = fields["idx"]
    rollout = masked, ids.astype(int), positions, generator[positions], learner[positions]
    return DumpRow(*rollout, file, index, line, _agent(fields.get("agent_ref")), fields.get("content"))


def _numbers(fields: dict[str, Any], name: str, length: int | None = None) -> np.ndarray:
    """Returns a field's numbers. NeMo-RL pads them to the batch, and wraps them in a list of one."""
    if name not in fields:
        raise ValueError(
            f"the row has no `{name}`. The {PATTERN} of GRPO and PPO have; those of validation and distillation do not."
        )
    try:
        values = np.array(fields[name], dtype=np.float64, ndmin=2)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"`{name}` must hold numbers only") from None
    if values.ndim > 2 or len(values) > 1 or fields[name] is None:
        raise ValueError(f"`{name}` must hold the numbers of one rollout")
    if length is not None and values.size != length:
        raise ValueError(f"`{name}` has {values.size} values, where the row needs {length}")
    return values[0]


def _agent(reference: Any) -> str | None:
    if isinstance(reference, list) and reference:
        reference = reference[0]
    return str(reference["name"]) if isinstance(reference, dict) and "name" in reference else None


def _texts(content: Any) -> Iterator[str]:
    """Yields the text in a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict):
        yield from _texts(content.get("text") or content.get("content"))
    elif isinstance(content, list):
        for part in content:
            yield from _texts(part)


def _files(content: Any) -> Iterator[str]:
    if isinstance(content, list):
        for part in content:
            yield from _files(part)
    elif isinstance(content, dict):
        for name in ("image", "video", "audio", "image_url", "url", "content"):
            value = content.get(name)
            # NeMo-RL writes an opened image as its description, and a sound as its samples.
            if name != "content" and isinstance(value, str) and not value.startswith(("<", "[", "data:")):
                yield value
            else:
                yield from _files(value)


class MediaRun(NamedTuple):
    """The consecutive placeholder tokens of one image, video or sound in a rollout."""

    start: int
    tokens: int
    kind: str
    family: str


def placeholders(ids: Iterable[int]) -> Sequence[Placeholder]:
    """Returns `ids` as image placeholders, or if there are none, the placeholders of all released models."""
    given = [Placeholder(_GIVEN, "image", Tokens(each, NOWHERE, NOWHERE)) for each in set(ids)]
    return given or [each for family in FAMILIES for each in family.released]


def media_runs(row: DumpRow, known: Sequence[Placeholder]) -> list[MediaRun]:
    """Returns a row's runs of placeholders in order. A placeholder that the policy sampled counts as text."""
    if not row.ids.size:
        return []
    given = np.ones(len(row.ids), dtype=bool)
    given[row.positions] = False
    largest = row.ids.max()
    found = []
    for family, kind, tokens, vocabulary in known:
        if vocabulary and largest >= vocabulary:
            continue
        for run in find_runs(row.ids, tokens, has_media=True, valid=given):
            if family == _GIVEN or (run.opened and run.closed) or run.length >= _LONGER_THAN_PROSE:
                found.append(MediaRun(run.start, run.length, kind, family))
    return sorted(found)
