"""Judges the values that a learner already has: `verify` says how far they are proven, and `reconcile` repairs them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core import causes
from ..core.fit import Item, fit, fit_number
from ..core.runs import Run, runs_of
from ..errors import AlignmentError
from ..media.entry import Entry, Level
from ..media.measure import Measurement, same_bits
from ..media.modality import Parts, Tensors
from ..media.registry import modality_of
from ..readback import integers
from ..record.compare import check_number, compare, fit_record, wrong_media
from ..record.record import Record, recorded
from .reproduction import Reproduction, whole_numbers

# How far a normalised value may lie from a reproduction's. One grey level is 0.014.
REPAIR_SLACK = 1e-4  # covers the order of float32 operations. Beyond it the item is replaced, which does no harm.
VERIFY_SLACK = 1e-3  # covers another resize kernel. Beyond it is an error.
_ROWS = 32  # compared at a time, which stays in a CPU's cache and ends at the first difference


def verify(
    pixel_values: Any,
    imgs_sizes: Tensor | Sequence[Sequence[int]] | None,
    token_counts: Iterable[int],
    settings: Any,
    *,
    images: Iterable[Any] | None = None,
    record: Record | None = None,
    num_patches: Iterable[int] | None = None,
    num_frames: Tensor | Sequence[int] | None = None,
) -> list[Level]:
    """Returns how surely each of the learner's images, videos or sounds is the generator's.

    Args:
        pixel_values: [parts, 3, height, width], or a list of such. For sound, `sound_features`.
        imgs_sizes: [parts, 2], where the parts are padded. For sound, `sound_attention_mask`.
        token_counts: the length of each run of placeholders. These alone earn `Level.COUNT`.
        settings: as for `plan`. A record's own settings win over them.
        images: the sources, as for `reproduce`. Every value must then equal a reproduction's, which earns
            `Level.GEOMETRY`.
        record: one that was captured in the generator earns `Level.PIXELS`, if its source digest or checksum matches.
        num_patches: how many tiles each image has, where the settings have tiles.
        num_frames: how many frames each video has. By default each tensor is one video.

    Raises:
        AlignmentError: it names each item that differs, and how.
    """
    modality, runs = modality_of(settings), runs_of(whole_numbers("token_counts", token_counts))
    entries = recorded(record, modality)
    settings = entries[0].settings if entries else settings
    layout = None if imgs_sizes is None else integers("imgs_sizes", imgs_sizes).long().cpu().numpy()
    tiles = None if num_patches is None else whole_numbers("num_patches", num_patches)
    frames = None if num_frames is None else integers("num_frames", num_frames).cpu().numpy()
    items, own = modality.split(Tensors(pixel_values, layout, tiles, frames), runs, settings, entries or ())
    if modality.resizable:  # a record or a source can tell more than the counts do about an item of the wrong size
        fit_number(runs, len(items))
    else:
        fit(runs, items, modality.unit)
    if images is None and entries is None:
        fit(runs, items, modality.unit, causes.RESIZED)
        return [Level.COUNT] * len(own)

    found = list(map(modality.measure, own))
    if images is None:
        exact = compare(modality, entries or (), found)
        if modality.resizable:
            fit_record(modality, entries or (), runs, causes.IMPOSSIBLE_COUNT)
        return [e.level if exact[n] else min(e.level, Level.GEOMETRY) for n, e in enumerate(entries or ())]

    tensor, made = Reproduction(images, runs, settings, record).render(found)
    check_number(modality, len(made), len(found), modality.miscounted)
    judged = []
    for index, (entry, wanted) in enumerate(zip(made, modality.views(tensor, made), strict=True)):
        given = entries[index] if entries else None
        if given and given.captured and given.fingerprint is None:  # made on the generator's GPU, beyond reproduction
            judged.append(given)
            continue
        # Compare in bfloat16, because transport may have cast the values.
        rounded = [part if part.dtype == torch.float16 else part.bfloat16() for part in own[index]]
        certain = (given and given.is_exactly(found[index])) or entry.level is Level.COUNT
        # An entry that keeps its seal fails the comparison below, which then names the cause.
        judged.append(replace(entry, sealed=not (certain or same_values(rounded, wanted, VERIFY_SLACK))))
    try:
        compare(modality, judged, [each._replace(checksum=each.checksum or "") for each in found])
    except AlignmentError as error:
        if error.code == causes.SUBSTITUTED.code and entries and all(entry.source for entry in entries):
            raise wrong_media(error.misfits, len(found), causes.PROCESSED_DIFFERENTLY) from None
        raise
    return [entry.level for entry in made]


def reconcile(
    runs: Sequence[Run] | None,
    sources: Sequence[Any],
    own: Tensors | None,
    settings: Any,
    record: Record | None = None,
    ask: Callable[[list[str], list[int]], Record | None] | None = None,
    *,
    keep: bool = True,
) -> tuple[list[Parts], Record]:
    """Returns the values that the learner must train on, item by item, and the record that seals them.

    Args:
        runs, sources, settings, record: as for `Reproduction`.
        own: what the learner's processor made of the sources. An item that is wrong there is marked `repaired`.
        ask: finds a record from the source digests and the runs' lengths. It is called if several geometries fit.
        keep: whether an item of `own` that is right stays, bit for bit. Otherwise every item is the reproduction.

    Raises:
        AlignmentError: the generator's values cannot be rebuilt exactly.
        ValueError: a source cannot be read.
    """
    modality = modality_of(settings)
    entries, items, values = recorded(record, modality), [Item(None)] * len(sources), list[Parts]()
    settings = entries[0].settings if entries else settings
    with contextlib.suppress(AlignmentError):  # values that cannot be told apart by item are all made anew
        split = modality.split(own, runs or (), settings, entries or ()) if own else ([], [])
        if len(split[1]) == len(sources):
            items, values = split
    if modality.resizable:
        fit(runs or (), [item._replace(resizable=True) for item in items], modality.unit, causes.IMAGE_COUNT)

    found = list(map(modality.measure, values))
    if keep and entries and len(entries) == len(found) and all(map(_is_the_generators, entries, found)):
        if runs is not None:
            fit_record(modality, entries, runs, causes.IMPOSSIBLE_COUNT if modality.resizable else None)
        return list(values), Record.of(replace(entry, sealed=True, repaired=False) for entry in entries)

    reproduction = Reproduction(sources, runs, settings, record)
    if ask is not None and reproduction.doubtful_sources:
        record = ask(reproduction.doubtful_sources, [run.length for run in runs or ()])
        reproduction = Reproduction(sources, runs, settings, record) if record else reproduction
    tensor, made = reproduction.render(found, values)
    # Among several geometries, the learner's own is accepted if its values are those of that geometry.
    reproduction.refuse_ambiguity([n for n, each in enumerate(found) if replace(made[n], sealed=False).agrees(each)])
    result = modality.views(tensor, made)
    for index, entry in enumerate(made):
        if not (found and found[index].checksum and same_values(values[index], result[index], REPAIR_SLACK)):
            made[index] = replace(entry, repaired=True)
        elif keep:
            result[index], made[index] = values[index], replace(entry, checksum=found[index].checksum)
    return result, Record.of(made)


def _is_the_generators(entry: Entry, found: Measurement) -> bool:
    """Whether the values have the checksum that was taken in the generator, so that nothing needs to be reproduced."""
    return entry.level is Level.PIXELS and entry.is_exactly(found) and entry.shape[0] == found.parts


def same_values(found: Parts, wanted: Parts, slack: float) -> bool:
    """Whether each value lies within `slack` of float32 `wanted`, once those bounds are rounded to `found`'s dtype."""

    def within(part: Tensor, reference: Tensor) -> bool:
        if part.shape != reference.shape or not part.is_floating_point():
            return False
        blocks = zip(part.split(_ROWS, dim=-2), reference.split(_ROWS, dim=-2), strict=True)
        return all(
            same_bits(own, other) or bool((((other - slack).to(own) <= own) & (own <= (other + slack).to(own))).all())
            for own, other in blocks
        )

    return len(found) == len(wanted) and all(map(within, found, wanted))
