"""Rebuilds the generator's pixels from the source images and the rollout's token counts."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import AlignmentError, Misfit, count
from ..insertion.record import IMAGE_COUNT, SUBSTITUTED, SWAPPED, cause, compare, unlike
from . import sources
from .batch import ImageBatch, entry_sizes, views
from .geometry import Grid, candidates, reachable
from .pixels import canvas, normalise, resized
from .record import ImageRecord, Record, fingerprint, pictures
from .settings import ImageSettings
from .sources import Source

AMBIGUOUS_GRID = cause(
    "ambiguous-grid",
    "the generator shrank the image, and several of its possible grids have this many tokens.",
    "pass the generator's captured record, or `rollout.pin` the images before generation",
)
IMPOSSIBLE_COUNT = cause(
    "impossible-count",
    "these tokens were made for another image, with other settings, or were cut or expanded twice.",
    "check the order of the images, and that the settings are the generator's",
)


def reproduce(
    images: Iterable[Source], token_counts: Iterable[int], settings: ImageSettings, record: Record | None = None
) -> ImageBatch:
    """The pixels that the generator made of `images`, given how many placeholders each got in the rollout.

    A `record` supplies the grids and the settings, and the result is checked against it. Without one, each count
    must fit exactly one grid that the generator could have chosen. Raises `AlignmentError` rather than guess.
    """
    counts = whole_numbers("token_counts", token_counts)
    loaded = load_all(images, counts, settings, record)
    digests = list(map(sources.digest, loaded))
    if record is None:
        options = possible_grids(loaded, counts, settings)
        refuse_ambiguity(loaded, options)
        blank = [ImageRecord(index, None, grids[0], settings, None, False) for index, grids in enumerate(options)]
        return render(loaded, digests, Record(blank))
    check_sources(digests, record)
    check_counts(counts, record)
    batch = render(loaded, digests, record)
    compare(pictures(record), pictures(batch.record))
    # The generator's own entries stay, unless they have no fingerprint for `forward` to check.
    entries = (given if given.fingerprint else made for given, made in zip(record, batch.record, strict=True))
    return ImageBatch(batch.pixel_values, Record(entries))


def render(loaded: Sequence[np.ndarray], digests: Sequence[str | None], planned: Record) -> ImageBatch:
    """Processes each picture to its planned grid, and records the result."""
    pixel_values = canvas(entry_sizes(planned))
    made = []
    for picture, digest, image, view in zip(loaded, digests, planned, views(pixel_values, planned), strict=True):
        normalise(resized(picture, image.grid, image.settings), image.settings, out=view)
        made.append(dataclasses.replace(image, source=digest, fingerprint=fingerprint(view), captured=False))
    return ImageBatch(pixel_values, Record(made))


def load_all(
    images: Iterable[Source], counts: Sequence[int], settings: ImageSettings, record: Record | None
) -> list[np.ndarray]:
    given = sources.listed(images)
    check_number(len(given), counts, record)
    each = [settings] * len(given) if record is None else [image.settings for image in record]
    return [sources.load(index, source, each[index].color_key) for index, source in enumerate(given)]


def possible_grids(loaded: Sequence[np.ndarray], counts: Sequence[int], settings: ImageSettings) -> list[list[Grid]]:
    """At least one grid for each picture."""
    sizes = [(picture.shape[0], picture.shape[1]) for picture in loaded]
    options = [candidates(size, tokens, settings) for size, tokens in zip(sizes, counts, strict=True)]
    misfits = []
    for index, (size, tokens, grids) in enumerate(zip(sizes, counts, options, strict=True)):
        if not grids:
            possible = {grid.tokens for grid in reachable(size, settings)}
            nearest = sorted(sorted(possible, key=lambda other: abs(other - tokens))[:2])
            gets = f"only counts such as {' or '.join(map(str, nearest))}" if nearest else "none"
            detail = f"{count(tokens, 'placeholder')}, but the generator gives {size[0]}x{size[1]} pixels {gets}"
            misfits.append(Misfit(item=index, placeholders=tokens, size=size, detail=detail))
    if misfits:
        summary = f"No grid fits the token count of {len(misfits)} of {count(len(loaded), 'image')}."
        raise AlignmentError(summary, misfits, IMPOSSIBLE_COUNT)
    return options


def refuse_ambiguity(loaded: Sequence[np.ndarray], options: Sequence[Sequence[Grid]]) -> None:
    misfits = []
    for index, (picture, grids) in enumerate(zip(loaded, options, strict=True)):
        if len(grids) > 1:
            size, tokens = picture.shape[:2], grids[0].tokens
            shapes = " or ".join(f"{grid.height}x{grid.width}" for grid in grids)
            detail = f"{size[0]}x{size[1]} pixels in {tokens} placeholders may have been {shapes} patches"
            misfits.append(Misfit(item=index, placeholders=tokens, size=size, detail=detail))
    if misfits:
        summary = f"Several grids fit the token count of {len(misfits)} of {count(len(loaded), 'image')}."
        raise AlignmentError(summary, misfits, AMBIGUOUS_GRID)


def check_number(images: int, counts: Sequence[int], record: Record | None) -> None:
    if images != len(counts):
        summary = f"{count(images, 'image')} for {count(len(counts), 'run')} of placeholders."
        raise AlignmentError(summary, cause=IMAGE_COUNT)
    if record is not None and len(record) != images:
        summary = f"The generator saw {count(len(record), 'image')}, but the learner has {images}."
        raise AlignmentError(summary, cause=IMAGE_COUNT)


def check_counts(counts: Sequence[int], record: Record) -> None:
    misfits = [
        Misfit(item=index, placeholders=given, features=seen, detail=f"{given} placeholders, but the record has {seen}")
        for index, (given, seen) in enumerate(zip(counts, record.token_counts, strict=True))
        if given != seen
    ]
    if misfits:
        raise unlike(misfits, len(counts), IMPOSSIBLE_COUNT)


def check_sources(digests: Sequence[str], record: Record) -> None:
    wrong = {index: image.source for index, image in enumerate(record) if image.source not in (None, digests[index])}
    places = {source: index for index, source in wrong.items()}
    misfits = [
        Misfit(item=index, detail=f"its source is the generator's image {places[digests[index]]}")
        if digests[index] in places
        else Misfit(item=index, detail=f"its source has the digest {digests[index]}, and the generator's had {source}")
        for index, source in wrong.items()
    ]
    if misfits:
        swapped = all(digests[index] in places for index in wrong)
        raise unlike(misfits, len(digests), SWAPPED if swapped else SUBSTITUTED)


def whole_numbers(name: str, values: Iterable[int]) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"{name} must hold one whole number for each image, not {values!r}") from None
