"""The check before a checked family's model inserts its own images. It raises only on a certain misfit.

Such a model fills every placeholder of the batch in order, whatever its frame or its row.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..core.causes import malformed
from ..core.fit import Item, fit
from ..core.runs import Run
from ..errors import AlignmentError, Cause
from ..families.family import Family, UnknownForm
from .check import MASK
from .text import IGNORE, without_text

TYPES = "mm_token_type_ids"  # from the processor: 1 for an image's slots, and 0 for text and whatever was sampled
EVIDENCE = ("attention_mask", "labels", MASK, TYPES)  # what may show that a placeholder is no slot, or trains nothing
_PROCESSORS = {
    "resized": "the ids and the pixels were made at different sizes.",
    "transposed": "an EXIF rotation was ignored, or height and width changed places.",
    "tiling": "the ids and the pixels were made with different tilings.",
}
_TEXT = -2  # neither a token nor a frame that is not known


def check(
    family: Family, given: Mapping[str, Any], host: Mapping[str, np.ndarray], other: str = "", typed: bool = False
) -> None:
    """Checks that a batch's images fit their placeholders in every row that trains.

    Args:
        given: the family's media arguments that are not empty.
        host: the "ids", as [rows, length], with any `EVIDENCE` of that shape, and the small arguments.
        other: the name of an argument that we do not know, and which may carry images.
        typed: whether the model will place the images' tokens by their types.

    Raises:
        AlignmentError: on a certain misfit.
        UnknownForm: if the batch does not show whether it fits.
    """
    items = family.images(given, host)
    ids = host["ids"]
    slots = ids == family.tokens["image"].placeholder
    if not items:
        if slots.any():
            _check_without_images(family, host, other)
        return
    if not slots.any():
        raise UnknownForm("its pixels came without any placeholder, and were taken for a dummy image")

    every, masked = family.runs(ids, slots), _masked_rows(host, slots)
    if _misfit(family, every, items) is None:
        return _check_types(family, host, slots, ~masked[:, None] & (host.get("attention_mask", 1) != 0), typed)
    # With placeholders left over, the model either knows the slots by other means or raises by itself.
    error = _misfit(family, family.runs(ids), items)
    if error is None or _misfit(family, family.runs(_without_text(family, host, has_media=True)), items) is None:
        return
    if not (masked.any() and _spares_the_rows_that_train(every, items, masked)):
        raise error


def _misfit(family: Family, runs: Sequence[Run], items: Sequence[Item]) -> AlignmentError | None:
    try:
        family.fit(runs, items)
    except AlignmentError as error:
        return with_processors_remedy(error)
    return None


def with_processors_remedy(error: AlignmentError) -> AlignmentError:
    """Returns the error with a fix that suits a checked family, for which `reproduce` cannot be used."""
    if error.code not in _PROCESSORS:
        return error
    remedy = "make the ids and the pixels in one processor call, with the same size limits on both sides."
    return AlignmentError(error.summary, error.misfits, Cause(error.code, _PROCESSORS[error.code], remedy))


def _check_types(
    family: Family, host: Mapping[str, np.ndarray], slots: np.ndarray, live: np.ndarray, typed: bool
) -> None:
    """Raises `AlignmentError` unless the types mark the slots among the `live` tokens, where the model goes by them."""
    if family.fills_by_type and TYPES in host and (host[TYPES] != 1)[slots & live].any():
        malformed(f"`{TYPES}` is not 1 on every slot, and this model puts its images only where it is.")
    if typed and ((slots != (host.get(TYPES, 0) == 1)) & live).any():
        fault = "is not 1 on the images' slots alone" if TYPES in host else "is missing"
        malformed(f"`{TYPES}` {fault}, and this model learns from it where its images lie.")


def _check_without_images(family: Family, host: Mapping[str, np.ndarray], other: str) -> None:
    """Raises `AlignmentError` for a complete, framed run of two or more placeholders in a batch without pixels.

    Any other run may be text. A run that truncation has cut does no harm, because nothing that trains follows it.
    """
    runs = family.runs(_without_text(family, host, has_media=False))
    untyped = TYPES in host and not host[TYPES].any()  # nothing was an image, or the types were lost with the pixels
    whole = [run for run in runs if run.opened and run.closed]
    if whole and other:
        raise UnknownForm(f"its images may have come in `{other}`")
    if any(run.length > 1 for run in whole) and not untyped:
        fit(whole, [])
    if whole or any(run.length > 1 and not (run.opened or run.closed) for run in runs):
        raise UnknownForm("its placeholders came without pixels, and were taken for text")


def _without_text(family: Family, host: Mapping[str, np.ndarray], *, has_media: bool) -> np.ndarray:
    """The ids with `_TEXT` in place of each placeholder that the batch's `EVIDENCE` shows to be no slot."""
    ids, tokens = host["ids"], family.tokens["image"]
    kept = without_text(ids, {tokens: has_media}, host.get("attention_mask"), host.get("labels")) == ids
    if MASK in host:
        kept &= (host[MASK] != 0) | (ids != tokens.placeholder)
    if TYPES in host and host[TYPES].any():
        kept &= (host[TYPES] != 0) | (ids != tokens.placeholder)
    return np.where(kept, ids, _TEXT)


def _masked_rows(host: Mapping[str, np.ndarray], slots: np.ndarray) -> np.ndarray:
    """True for each row without labels, without attention, or whose placeholders are all declared no slots."""
    masked = np.zeros(len(slots), dtype=bool)
    if "labels" in host:
        masked |= (host["labels"] == IGNORE).all(axis=1)
    if "attention_mask" in host:
        masked |= ~host["attention_mask"].any(axis=1)
    if MASK in host:
        masked |= slots.any(axis=1) & ~(slots & (host[MASK] != 0)).any(axis=1)
    return masked


def _spares_the_rows_that_train(runs: Sequence[Run], items: Sequence[Item], masked: np.ndarray) -> bool:
    """True if the mismatch affects only `masked` rows: each run of the other rows still gets exactly one image."""
    ends = list(accumulate((item.features or 0 for item in items), initial=0))
    spans = list(pairwise(accumulate((run.length for run in runs), initial=0)))
    live = [(run.row, span) for run, span in zip(runs, spans, strict=True) if not masked[run.row]]
    tiled = all(item.joinable for item in items)
    whole = all(set(span) <= set(ends) if tiled else span in pairwise(ends) for _, span in live)
    last_row = max((row for row, _ in live), default=-1)
    return whole and (spans[-1][1] == ends[-1] or bool(masked[last_row + 1 :].any()))
