"""Chooses the rows to compare: a dataset's most unlike ones, or a training dump's worst."""

import heapq
import io
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import count
from ...families.family import Placeholder
from ...media.files import binary
from ..audit import dataset, rows
from ..audit.columns import Columns, Source
from ..audit.files import Files, as_bad_file, label, opened_image, read_header
from ..audit.loaders import Loader
from ..audit.rows import DatasetRow, RawRow
from ..diagnose import dump
from . import turns
from .trace import Rollout, Row

LOOKED_AT = 512  # rows of each dataset
_SHORT = 1024  # characters; each doubling of a text beyond this is another trait
_SPARE = 2  # rows for each that is wanted, since the engine may refuse some


class Candidate(NamedTuple):
    """A dataset's row, with what it takes to read its files."""

    name: str
    row: DatasetRow
    files: Files
    loader: Loader
    content: object = None  # as the dataset stores it
    template: str = ""  # the recipe's `prompt_file`

    def loaded(self) -> Row:
        """The row with its files' content. Raises `ValueError` if one cannot be read."""
        media, files = self.row.media | {"frame": self.row.frames}, []
        for kind, source in [(name, each) for name in ("image", "video", "frame", "sound") for each in media[name]]:
            try:
                with as_bad_file():
                    files.append((kind, self._image(source) if kind == "image" else self._content(source)))
            except ValueError as error:
                raise ValueError(f"{label(source)}: {error}") from None
        return Row(self.name, turns.of(self.content, self.row.texts, self.template), files)

    def traits(self) -> frozenset[Hashable]:
        """What may make this row take another way than others. Raises `ValueError` if an image cannot be read."""
        found: set[Hashable] = {kind for kind, sources in self.row.media.items() if sources}
        found |= {"frames"} if self.row.frames else set()
        for header in (read_header(source, self.files) for source in self.row.images):
            found |= {("size", round(math.log(math.prod(header.size), 4))), ("images", min(len(self.row.images), 3))}
            found |= {("turned", header.orientation != 1), ("transparent", header.transparent)}
        roles = tuple(dict.fromkeys(role for role, _ in turns.of(self.content, self.row.texts, "")))
        return frozenset((found or {"text"}) | {roles, ("length", self.length)})

    @property
    def length(self) -> int:
        return (sum(map(len, self.row.texts)) // _SHORT).bit_length()

    def _content(self, source: Source) -> bytes:
        with binary(self.files.content(source), Path(), "a file") as file:
            return file.read()

    def _image(self, source: Source) -> bytes:
        """The image's file, as the recipe's loader hands it to both sides."""
        content, loader = self._content(source), self.loader.of(source)
        with opened_image(content, self.files) as image:
            if (handed := loader.hand_on(image)) is image:
                return content
            handed = handed.resize(loader.size[::-1]) if loader.size else handed
            handed.save(file := io.BytesIO(), "PNG", compress_level=1, exif=handed.info.get("exif", b""))
        return file.getvalue()


def candidates(source: dataset.Dataset, named: dict[str, list[str]], offline: bool) -> Iterator[Candidate]:
    """Yields the rows that the trainer would take from a dataset. `named` are the columns that the user named."""
    files = source.files(offline)
    try:
        with dataset.opened(source, offline) as opened:
            columns = Columns(named, opened.typed, dict(source.aliases), files.has)
            for raw in opened.raw_rows:
                if source.loader.adapt(row := rows.read(raw, columns)):
                    place = f"line {row.line}" if opened.has_lines else f"row {row.row}"
                    name = f"{Path(opened.name).name}, {place}"
                    yield Candidate(name, row, files, source.loader, raw.content, source.template)
    except ValueError as error:
        raise ValueError(f"{source.where}: {error}") from None


def unlike(datasets: Sequence[Iterator[Candidate]], wanted: int, only_images: bool) -> tuple[list[Row], list[str]]:
    """Returns rows in the order in which each adds the most that is new, and what was left out.

    One of the longest comes first, because a fault that starts at some position shows in no shorter row.
    """
    alike, problems = dict[frozenset[Hashable], list[Row]](), []
    longest, with_tools = 0, []
    for each in (each for rows_ in datasets for each in itertools.islice(rows_, LOOKED_AT)):
        try:
            if each.row.problem:
                raise ValueError(each.row.problem)
            if only_images and (each.row.frames or each.row.media["video"] or each.row.media["sound"]):
                raise ValueError("for this model, only images are compared")
            if len(alike.get(traits := each.traits(), ())) < _SPARE * wanted:
                row = each.loaded()
                alike.setdefault(traits, []).append(row)
                longest = max(longest, each.length)
            if turns.has_tools(each.content):
                with_tools.append(each.name)
        except ValueError as error:
            problems.append(f"{each.name}: {error}")
    picked, seen = list[Row](), set[Hashable]()
    while alike and len(picked) < _SPARE * wanted:
        seen = seen if any(traits - seen for traits in alike) else set()
        among = [traits for traits in alike if picked or ("length", longest) in traits]
        traits = max(among, key=lambda traits: len(traits - seen))
        seen |= traits
        picked.append(alike[traits].pop(0))
        alike[traits] = alike.pop(traits)  # now last among equals
        alike = {traits: left for traits, left in alike.items() if left}
    left_out = _left_out(picked, problems)
    if with_tools:
        left_out.append(f"The tool definitions and calls in {count(len(with_tools), 'row')}, such as {with_tools[0]}.")
    return picked, left_out


def worst(
    path: Path,
    known: Sequence[Placeholder],
    datasets: Sequence[Iterator[Candidate]],
    decode: Callable[[list[int]], str],
    wanted: int,
    offline: bool,
) -> tuple[list[Row], list[str]]:
    """Returns a dump's rows with the highest log-prob error, with their media, and what was left out.

    A row's files are those that its `content` names, or else those of the one row of `datasets` that has its text.
    """

    def error(row: dump.DumpRow) -> float:
        return float(np.exp(np.abs(row.differences())).mean())

    def whole_rows() -> Iterator[dump.DumpRow]:
        try:
            yield from (row for row in dump.rows(path) if row.positions.size)
        except dump.CutOff:
            cut_off.append(f"The end of {path.name}, which is cut off.")

    cut_off: list[str] = []
    found = heapq.nlargest(2 * _SPARE * wanted, whole_rows(), key=error)
    if found and not found[0].ids.size:
        raise ValueError(f"{path} has no `token_ids`, so its rows cannot be scored")
    kinds = [sorted(run.kind for run in dump.media_runs(row, known)) for row in found]
    matches = [_named_in_content(path, row, each, offline) for row, each in zip(found, kinds, strict=True)]
    if lacking := {
        n: "".join(decode(found[n].ids.astype(int).tolist()).split()) for n, m in enumerate(matches) if not m
    }:
        for each in itertools.chain(*datasets):
            pieces = ["".join(piece.split()) for text in each.row.texts for piece in turns.ANY_TAG.split(text)]
            for number, text in lacking.items():
                if len(matches[number]) < 2 and _kinds(each.row) == kinds[number] and all(p in text for p in pieces):
                    matches[number] += [each] * all(each.row.media != other.row.media for other in matches[number])

    picked, problems = [], []
    for row, options in zip(found, matches, strict=True):
        name = f"{path.name}, line {row.line}"
        try:
            if len(options) != 1:
                where = "several rows of the dataset have its text" if options else "no row of a DATASET has its text"
                raise ValueError(f"its media are not known: the dump names no files that exist, and {where}")
            logprobs = (
                np.nan_to_num(side, nan=-dump.CEILING).clip(-dump.CEILING) for side in (row.generator, row.learner)
            )
            rollout = Rollout(
                row.ids.astype(int).tolist(), row.positions.tolist(), *(each.tolist() for each in logprobs)
            )
            picked.append(replace(options[0].loaded(), name=name, turns=[("user", "")], rollout=rollout))
        except ValueError as problem:
            if len(picked) < wanted:  # a later row would not have been scored anyway
                problems.append(f"{name}: {problem}")
    return picked[: _SPARE * wanted], _left_out(picked, problems) + cut_off


def _named_in_content(path: Path, row: dump.DumpRow, kinds: list[str], offline: bool) -> list[Candidate]:
    """The row's media if the dump names a file that exists for each, and otherwise an empty list."""
    named = rows.read(RawRow(row.index, row.line, {"messages": row.content if kinds else []}), Columns())
    found = Candidate("", named, Files((Path.cwd(), path.absolute().parent), offline), Loader(opaque=True))
    try:
        return [found] if _kinds(named) == kinds and found.traits() else []
    except ValueError:  # such as the description of an image that was never a file
        return []


def _kinds(row: DatasetRow) -> list[str]:
    return sorted([kind for kind, sources in row.media.items() for _ in sources] + ["video"] * bool(row.frames))


def _left_out(picked: list[Row], problems: list[str]) -> list[str]:
    if not picked:
        raise ValueError(f"no row can be used. The first: {problems[0]}" if problems else "there are no rows")
    return [f"{count(len(problems), 'row')} could not be used. The first: {problems[0]}"] if problems else []
