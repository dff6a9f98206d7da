"""Rebuilds the generator's pixels from the source images and the rollout's runs of placeholders."""

import operator
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from ..core import causes
from ..core.fit import Item, fit, fit_number
from ..core.runs import Run, runs_of
from ..errors import AlignmentError, Cause, Misfit, count
from ..record.batch import ImageBatch, canvas, entry_sizes, views
from ..record.compare import check_number, compare, wrong_media
from ..record.image_settings import ImageSettings
from ..record.measure import Measurement
from ..record.record import ImageRecord, Record
from . import sources
from .geometry import candidates, reachable
from .pixels import normalise, resized
from .sources import Source


def reproduce(
    images: Iterable[Source], token_counts: Iterable[int], settings: ImageSettings, record: Record | None = None
) -> ImageBatch:
    """The public `reproduce`, for images."""
    request = Request(images, runs_of(whole_numbers("token_counts", token_counts)), settings, record)
    request.refuse_ambiguity()
    return request.render()


class Request:
    """A request's source images, opened, and known to fit their runs and their record."""

    def __init__(
        self, images: Iterable[Source], runs: Sequence[Run], settings: ImageSettings, record: Record | None
    ) -> None:
        given = sources.listed(images)
        fit_number(runs, len(given))
        if record is not None:
            check_number(record, len(given))
        self._record = record and Record(replace(image, sealed=False, repaired=False) for image in record)
        self._settings = [settings] * len(given) if record is None else [image.settings for image in record]
        self._pictures = [sources.load(n, source, self._settings[n]) for n, source in enumerate(given)]
        self._digests = list(map(sources.digest, self._pictures))
        self._sizes = [(picture.shape[0], picture.shape[1]) for picture in self._pictures]
        if record is None:  # every grid that the generator may have given each image
            self._options = [
                candidates(size, run.length, settings) for size, run in zip(self._sizes, runs, strict=True)
            ]
            # An image that no grid fits is reported at its largest.
            grids = [each or reachable(size, settings) for each, size in zip(self._options, self._sizes, strict=True)]
            counts = [max((grid.tokens for grid in each), default=None) for each in grids]
            fit(runs, list(map(Item, counts, self._sizes)), cause=causes.IMPOSSIBLE_COUNT)
        else:
            self._options = [[image.grid] for image in record]
            self._refuse_other_sources(record)
            fit_record(runs, record)

    @property
    def doubtful_sources(self) -> list[str]:
        """Every image's source digest, if several grids fit any of them. Otherwise none."""
        return self._digests if any(len(grids) > 1 for grids in self._options) else []

    def render(self, own: Sequence[Measurement] = ()) -> ImageBatch:
        """The pixels, sealed. Where several grids fit, that of the learner's `own` image is taken, at level COUNT."""
        made = []
        for index, (grids, settings) in enumerate(zip(self._options, self._settings, strict=True)):
            same = [grid for grid in grids if own and grid.entry_size(settings) == own[index].size]
            source = self._digests[index] if len(grids) == 1 else None
            made.append(ImageRecord(index, source, (same or grids)[0], settings, None, False))
        pixel_values, found = canvas(entry_sizes(Record(made))), []
        for picture, image, view in zip(self._pictures, made, views(pixel_values, Record(made)), strict=True):
            normalise(resized(picture, image.grid, image.settings), image.settings, out=view)
            found.append(Measurement.of(view))
        made = [replace(image, fingerprint=each.fingerprint) for image, each in zip(made, found, strict=True)]
        if self._record:
            for index, (given, exact) in enumerate(zip(self._record, compare(self._record, found), strict=True)):
                # The generator's own entry stays only on exact evidence: its source digest, or its checksum.
                proven = given.fingerprint is not None and (given.source is not None or exact)
                made[index] = given if proven else replace(made[index], index=given.index)
        sealed = (replace(image, checksum=each.checksum, sealed=True) for image, each in zip(made, found, strict=True))
        return ImageBatch(pixel_values, Record(sealed))

    def refuse_ambiguity(self, excused: Container[int] = ()) -> None:
        """Raises `AlignmentError` if several grids fit an image, other than those `excused`."""
        misfits = []
        for index, (size, grids) in enumerate(zip(self._sizes, self._options, strict=True)):
            if len(grids) > 1 and index not in excused:
                shapes = " or ".join(f"{grid.height}x{grid.width}" for grid in grids)
                detail = f"{size[0]}x{size[1]} pixels in {grids[0].tokens} placeholders may have been {shapes} patches"
                misfits.append(Misfit(item=index, placeholders=grids[0].tokens, size=size, detail=detail))
        if misfits:
            summary = f"Several grids fit the token count of {len(misfits)} of {count(len(self._sizes), 'image')}."
            raise AlignmentError(summary, misfits, causes.AMBIGUOUS_GRID)

    def _refuse_other_sources(self, record: Record) -> None:
        wrong = [index for index, image in enumerate(record) if image.source not in (None, self._digests[index])]
        places = {record[index].source: f"the generator's image {index}" for index in wrong}
        origins = {index: places.get(self._digests[index], "not the generator's") for index in wrong}
        if wrong:
            misfits = [Misfit(item=index, detail=f"its source is {origin}") for index, origin in origins.items()]
            swapped = all(self._digests[index] in places for index in wrong)
            raise wrong_media(misfits, len(record), causes.SWAPPED if swapped else causes.SUBSTITUTED)


def fit_record(runs: Sequence[Run], record: Record, cause: Cause = causes.IMPOSSIBLE_COUNT) -> None:
    """Raises `AlignmentError` unless each run has the length that the record gives its image."""
    fit(runs, [Item(image.grid.tokens, image.size, tuple(range(image.grid.tiles))) for image in record], cause=cause)


def whole_numbers(name: str, values: Iterable[int]) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"{name} must hold one whole number for each image, not {values!r}") from None
