"""Mistral 3 and 4. An image is written line by line: a break ends each line of cells, and an end token the last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core import causes
from ..core.fit import Item, Media, fit
from ..core.runs import Run, Tokens, find_runs
from ..errors import AlignmentError, Misfit, count
from .family import Family, hold_whole_items, number, shaped, whole_images


class _Lines(Run):
    """An image's lines as one run, whose length leaves out the breaks."""

    lines: list[Run]

    @property
    def place(self) -> tuple[int, tuple[int, int]]:
        return self.row, (self.start, self.lines[-1].start + self.lines[-1].length - 1)


@dataclass(frozen=True)
class Mistral(Family):
    name = "mistral"
    pattern = r"mistral3"
    media_arguments = ("pixel_values", "image_sizes")
    small_arguments = ("image_sizes",)
    example = {}, {"image_sizes": [[56, 56]]}

    tokens: Mapping[str, Tokens]  # the break stands for the start token, since it opens every line but the first
    cell: int  # pixels along one side of a feature

    @classmethod
    def of_config(cls, config: Any) -> Self:
        placeholder = number(config, "image_token_index", "image_token_id")
        tokens = Tokens(placeholder, placeholder + 2, placeholder + 3)  # configs name only the first of 10, 12 and 13
        return cls({"image": tokens}, number(config, "vision_config.patch_size") * number(config, "spatial_merge_size"))

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        sizes = shaped(host, "image_sizes", None, 2).tolist()
        counts = [(height // self.cell) * (width // self.cell) for height, width in sizes]
        return whole_images(counts, sizes, given["pixel_values"])

    def runs(self, ids: np.ndarray, slots: np.ndarray | None = None) -> list[Run]:
        images: list[list[Run]] = []
        every = ids == self.tokens["image"].placeholder
        for line in find_runs(ids, self.tokens["image"], has_media=True, valid=every if slots is None else slots):
            last = images[-1][-1] if images else None
            if last and line.opened and (line.row, line.start) == (last.row, last.start + last.length + 1):
                images[-1].append(line)
            else:
                images.append([line])
        runs = [_joined(lines, ends_row=lines[-1].start + lines[-1].length >= ids.shape[1] - 1) for lines in images]
        framed = [run for run in runs if run.opened]
        return framed if slots is None and any(run.closed for run in runs) else runs

    def fit(self, runs: Sequence[Any], items: Sequence[Item]) -> None:
        grids = [[side // self.cell for side in item.size or ()] for item in items]
        lines = [line for run in runs for line in run.lines]
        widths = [width for height, width in grids for _ in range(height)]
        if not any(run.closed for run in runs) and hold_whole_items(lines, widths):
            return  # another vocabulary, whose ends we do not know
        fit(runs, items)
        found = [[len(run.lines), run.lines[0].length] for run in runs]
        misfits = []
        for index, (run, item, (height, width)) in enumerate(zip(runs, items, grids, strict=True)):
            if found[index] != [height, width]:
                held = f"{count(len(run.lines), 'line')} of {count(run.lines[0].length, 'placeholder')}"
                detail = f"{held}, but its pixels give {height} of {width}"
                misfits.append(Misfit("image", index, run.row, run.place[1], size=item.size, detail=detail))
        if misfits:
            turned = causes.TRANSPOSED if list(map(sorted, found)) == list(map(sorted, grids)) else causes.RESIZED
            cause = causes.REORDERED if sorted(found) == sorted(grids) else turned
            raise AlignmentError("The images have other shapes than their placeholders.", misfits, cause)


def _joined(lines: list[Run], *, ends_row: bool) -> Run:
    """One run for an image's lines.

    Mistral has no image-start token, so a run counts as opened if it has an end or a second line, or ends its row.
    """
    closed = lines[-1].closed
    length = sum(line.length for line in lines)
    run = _Lines(lines[0].row, lines[0].start, length, closed or len(lines) > 1 or ends_row, closed)
    run.lines = lines
    return run
