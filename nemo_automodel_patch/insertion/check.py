"""The check at the top of `forward`: one read of the device, then integer work on the host."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.causes import MISCOUNTED, malformed
from ..core.fit import Item, Media, fit, group_tiles
from ..core.runs import Run, find_runs
from ..errors import AlignmentError, refusal, warn_once
from ..families.family import Family
from ..readback import Reading, integers, read
from ..record.compare import compare
from ..record.measure import Measurement, measure
from ..record.record import Record, from_rows
from . import packing
from .packing import Span
from .text import without_text

# The arguments that strict insertion adds to every family's `forward`.
RECORD, COUNTS, MASK = "image_record", "num_tokens", "media_token_validity_mask"
SKIPPED = "_skipped_media"
GLOBAL_IDS = "_global_input_ids"  # the whole batch's, where packed context parallelism shards `input_ids`


@dataclass(frozen=True)  # not a tuple, which trainers take apart to move it to the device
class Skipped:
    """The media of masked rows. They are encoded, so that ranks keep equal collectives, and placed nowhere."""

    entries: Mapping[str, Collection[int]]  # by kind
    masked_rows: int  # those that had labels


class Placement(NamedTuple):
    """One encoder call, and where its output goes."""

    media: Media
    spans: list[Span]


@torch.compiler.disable  # host work on values: nothing to compile, and tracing numpy fails
def check(
    family: Family,
    input_ids: Tensor | None,
    arguments: MutableMapping[str, Any],
    reading: Reading | None = None,
    *,
    embedded: bool = False,
) -> list[Placement]:
    """Takes the media out of `forward`'s `arguments`, and finds their slots in `input_ids`.

    Raises `AlignmentError` if they do not fit, or are not the recorded ones. `embedded` says that `inputs_embeds`
    were passed. Those hold the media already, so none is missing or placed, but any that are given must fit.
    Whatever others have asked of `reading` comes from the device together with what is needed here.
    """
    whole, skipped = _global_ids(family, arguments), arguments.pop(SKIPPED, None)
    taken = {name: arguments.pop(name, None) for name in (*family.media_arguments, RECORD, COUNTS, MASK)}
    small = (*family.small_arguments, RECORD, COUNTS, MASK)
    given = {name: value for name, value in taken.items() if value is not None and (name in small or len(value))}
    if input_ids is None or (embedded and not given.keys() - small):
        if given.keys() - small:
            warn_once("Media that come with `inputs_embeds` and no `input_ids` are ignored, and cannot be checked.")
        return []

    ids = input_ids if whole is None else whole
    wanted = {name: integers(name, given[name]) for name in small if name in given}
    # Packing flattens the ids and leaves the mask as it was.
    if MASK in wanted and wanted[MASK].shape != ids.shape and ids.shape != (wanted[MASK].numel(),):
        malformed(f"`{MASK}` is shaped {list(wanted[MASK].shape)}, but `input_ids` {list(ids.shape)}.")
    if RECORD in given and "pixel_values" in given:
        wanted["measured"] = measure(given["pixel_values"], wanted.get("imgs_sizes"))
    if whole is not None:
        wanted["local_ids"] = input_ids
    host = (reading or Reading()).ask({"ids": ids, **wanted, **packing.describe_documents(arguments, ids.numel())})()
    starts = packing.document_starts(host, ids.shape)

    found = [_without(media, skipped) for media in family.items(given, host)]
    for kind, tokens in () if embedded else family.tokens.items():
        if all(family.tokens[media.kind] != tokens for media in found):
            found.append(Media(kind, [], []))  # its placeholders must then be absent too
    try:
        placements = _place(family, found, host, starts)
    except AlignmentError as error:
        # Only now: a dummy image's slots lie in the padding, and some collators label every slot.
        fewer = None if MASK in host else _without_text(family, found, host["ids"], arguments)
        if fewer is None:
            raise
        try:
            placements = _place(family, found, {**host, "ids": fewer}, starts)
        except AlignmentError:
            raise error from None
    if embedded:
        return []
    return placements if whole is None else _on_shard(family, placements, host, starts, arguments)


def _place(family: Family, found: list[Media], host: Mapping[str, np.ndarray], starts: np.ndarray) -> list[Placement]:
    record, placements = from_rows(host[RECORD]) if RECORD in host else None, []
    for media in found:
        tokens, has_media = family.tokens[media.kind], media.data is not None
        runs = find_runs(host["ids"], tokens, has_media=has_media, valid=host.get(MASK), document_starts=starts)
        items = pair(runs, media, record, host.get(COUNTS))
        if has_media and media.kind == "image" and record is not None:
            _check_record(record, host["measured"], runs, items)
        if has_media:
            placements.append(Placement(media, list(_spans(runs, items, media.rows, host["ids"].shape[-1]))))
    if record and "measured" not in host:
        malformed(f"`{RECORD}` describes {len(record)} images, but there are no `pixel_values`.")
    return placements


def _without(media: Media, skipped: Skipped | None) -> Media:
    entries = skipped.entries.get(media.kind, ()) if skipped else ()
    return media._replace(items=[item for item in media.items if item.entries[0] not in entries]) if entries else media


def _without_text(
    family: Family, found: list[Media], ids: np.ndarray, arguments: Mapping[str, Any]
) -> np.ndarray | None:
    """The ids without the placeholders that are padding or text, or None if there are none. Reads the device again."""
    evidence = {name: arguments.get(name) for name in ("attention_mask", "labels")}
    host = read({name: each for name, each in evidence.items() if isinstance(each, Tensor) and each.shape == ids.shape})
    rows = {name: each.reshape(-1, ids.shape[-1]) for name, each in {"ids": ids, **host}.items()}
    kinds = {family.tokens[media.kind]: media.data is not None for media in found}
    fewer = without_text(rows["ids"], kinds, rows.get("attention_mask"), rows.get("labels")).reshape(ids.shape)
    return fewer if np.isin(ids[fewer != ids], [tokens.placeholder for tokens in kinds]).any() else None


def pair(runs: Sequence[Run], media: Media, record: Record | None, counts: np.ndarray | None) -> list[Item]:
    """`fit`, with all that the batch says about its images: the record's tiles, and the `counts` of `num_tokens`."""
    items = media.items
    if media.kind != "image" or media.data is None:
        return fit(runs, items, media.kind, media.cause)
    if record is not None and all(item.joinable for item in items):
        items = group_tiles(items, [image.grid.tiles for image in record])
    items = fit(runs, items)
    if counts is not None:
        fit(runs, [Item(features) for features in counts.reshape(-1).tolist()], cause=MISCOUNTED)
    return items


def _check_record(record: Record, measured: np.ndarray, runs: Sequence[Run], items: Sequence[Item]) -> None:
    exact = compare(record, [Measurement.join(item.size, measured[list(item.entries)]) for item in items], runs)
    if any(image.fingerprint and not same for image, same in zip(record, exact, strict=True)):
        warn_once(
            f"Some pixels agree with `{RECORD}` only to 1%, so a small change would pass. For an exact check, pass "
            "the pixels and the record that `nemo_automodel_patch.rollout.reproduce` returns, and not in float16."
        )


def _spans(runs: Sequence[Run], items: Sequence[Item], rows: Sequence[int], width: int) -> Iterator[Span]:
    """Where the items that fit their runs go, in ids of `width` tokens a row."""
    offsets = list(accumulate(rows, initial=0))
    for run, item in zip(runs, items, strict=True):
        position, left = run.row * width + run.start, run.length
        for entry in item.entries:
            length = min(left, rows[entry])
            yield Span(position, offsets[entry], length)
            position, left = position + length, left - length


def _global_ids(family: Family, arguments: MutableMapping[str, Any]) -> Tensor | None:
    """The whole batch's ids, if `input_ids` is a shard. A batch that was sharded without us has only masks."""
    ids = arguments.pop(GLOBAL_IDS, None)
    for placeholder, mask in family.global_masks(arguments).items() if ids is None else ():
        ids = torch.where(mask.reshape(-1), placeholder, -1 if ids is None else ids)
    return ids if int(arguments.get("cp_size") or 1) > 1 else None


def _on_shard(
    family: Family,
    placements: list[Placement],
    host: Mapping[str, np.ndarray],
    starts: np.ndarray,
    arguments: Mapping[str, Any],
) -> list[Placement]:
    rank = int(arguments["cp_rank"])
    held = packing.partition(starts, host["ids"].size, int(arguments["cp_size"]), rank)
    expected, found = host["ids"].reshape(-1)[held], host["local_ids"].reshape(-1)
    placeholders = {tokens.placeholder for tokens in family.tokens.values()}
    if not all(np.array_equal(expected == token, found == token) for token in placeholders):
        why = f"rank {rank} does not hold the tokens that Transformer Engine's partition of `cu_seqlens` gives it"
        raise refusal("this context parallelism", why)
    return [Placement(media, packing.localise(spans, held)) for media, spans in placements]
