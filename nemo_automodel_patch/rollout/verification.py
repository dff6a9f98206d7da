"""Judges the values that a learner already has: `verify` says how far they are proven to be the generator's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core import causes
from ..core.fit import fit, fit_number
from ..core.runs import runs_of
from ..errors import AlignmentError
from ..media.entry import Level
from ..media.measure import same_bits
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
