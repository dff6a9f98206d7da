"""Checks a batch's media at the top of `forward`, with one read of the device and then integer work on the host."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .. import reporting
from ..core.causes import malformed
from ..core.fit import Media
from ..core.runs import Run, find_runs
from ..errors import AlignmentError, count, refusal, warn_once
from ..families.family import Family
from ..media.modality import Modality
from ..media.registry import MODALITIES
from ..readback import Reading, integers, read
from ..record.record import Record, from_rows
from . import packing
from .packing import Span
from .pairing import Paired, hold_to_record, measure_arguments, pair_all
from .text import without_text

# The arguments that strict insertion adds to every family's `forward`.
RECORD, COUNTS, MASK = "image_record", "num_tokens", "media_token_validity_mask"
SKIPPED = "_skipped_media"
GLOBAL_IDS = "_global_input_ids"  # the whole batch's, where packed context parallelism shards `input_ids`
_MEASURED = "measured."  # with a kind, the name under which `measure_arguments`' result is read


@dataclass(frozen=True)  # not a tuple, which trainers take apart to move it to the device
class Skipped:
    """Marks the media of masked rows. They are still encoded, so that ranks keep equal collectives, but not placed."""

    entries: Mapping[str, Collection[int]]  # by kind
    masked_rows: int  # those that had labels


class Placement(NamedTuple):
    """Media of one kind, and the token positions that their features go to."""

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
    whole, skipped = arguments.pop(GLOBAL_IDS, None), arguments.pop(SKIPPED, None)
    if int(arguments.get("cp_size") or 1) == 1:
        whole = None  # `input_ids` are not sharded
    taken = {name: arguments.pop(name, None) for name in (*family.media_arguments, RECORD, COUNTS, MASK)}
    small = (*family.small_arguments, RECORD, COUNTS, MASK)
    given = {name: value for name, value in taken.items() if value is not None and (name in small or len(value))}
    if input_ids is None or (embedded and not given.keys() - small):
        if given.keys() - small:
            warn_once("Media that come with `inputs_embeds` and no `input_ids` are ignored, and cannot be checked.")
        return []

    ids = input_ids if whole is None else whole
    record = given.pop(RECORD) if isinstance(given.get(RECORD), Record) else None
    wanted = {name: integers(name, given[name]) for name in small if name in given}
    # Packing flattens the ids and leaves the mask as it was.
    if MASK in wanted and wanted[MASK].shape != ids.shape and ids.shape != (wanted[MASK].numel(),):
        malformed(f"`{MASK}` is shaped {list(wanted[MASK].shape)}, but `input_ids` {list(ids.shape)}.")
    if record is not None or RECORD in given:
        wanted |= {_MEASURED + kind: rows for kind, rows in measure_arguments(given | wanted).items()}
    if whole is not None:
        wanted["local_ids"] = input_ids
    host = (reading or Reading()).ask({"ids": ids, **wanted, **packing.describe_documents(arguments, ids.numel())})()
    starts = packing.document_starts(host, ids.shape)

    found = [_without(media, skipped) for media in family.items(given, host)]
    for kind, tokens in () if embedded else family.tokens.items():
        if all(family.tokens[media.kind] != tokens for media in found):
            found.append(Media(kind, [], []))  # its placeholders must then be absent too
    record = from_rows(host[RECORD]) if RECORD in host else record
    try:
        placements = _place(family, found, record, host, starts)
    except AlignmentError as error:
        # Only now: a dummy image's slots lie in the padding, and some collators label every slot.
        fewer = None if MASK in host else _without_text(family, found, host["ids"], arguments)
        if fewer is None:
            raise
        try:
            placements = _place(family, found, record, {**host, "ids": fewer}, starts)
        except AlignmentError:
            raise error from None
    if embedded:
        return []
    reporting.performed.update({reporting.INSERTION: len(placements), reporting.SEAL: bool(placements and record)})
    return placements if whole is None else _on_shard(family, placements, host, starts, arguments)


def _place(
    family: Family, found: list[Media], record: Record | None, host: Mapping[str, np.ndarray], starts: np.ndarray
) -> list[Placement]:
    """Pairs the media with their runs in the host's "ids", and checks them against the record if there is one."""
    width, present = host["ids"].shape[-1], {media.kind for media in found if media.data is not None}
    missing = [each for each in MODALITIES if record and record.of_kind(each.kind) and each.unit not in present]
    for modality in missing:
        # Before pairing, or the kind that shares its placeholder would be blamed.
        if family.tokens.get(modality.unit) in [family.tokens[unit] for unit in present]:
            _refuse_missing(record, modality)

    def document_of(run: Run) -> int:
        return run.row + int(np.count_nonzero(starts <= run.row * width + run.start))

    pairs = []
    for tokens in dict.fromkeys(family.tokens[media.kind] for media in found):
        sharing = [media for media in found if family.tokens[media.kind] == tokens]
        has_media = sharing[0].data is not None
        runs = find_runs(host["ids"], tokens, has_media=has_media, valid=host.get(MASK), document_starts=starts)
        paired = pair_all(runs, sharing, record, host.get(COUNTS), document_of)
        pairs += paired if has_media else []
    for modality in missing:
        _refuse_missing(record, modality)
    measured = {name.removeprefix(_MEASURED): rows for name, rows in host.items() if name.startswith(_MEASURED)}
    for each in pairs:
        if record is not None and not hold_to_record(record, each, measured):
            warn_once(
                f"Some pixels agree with `{RECORD}` only to 1%, so a small change would pass. For an exact check, pass "
                "the pixels and the record that `nemo_automodel_patch.rollout.reproduce` returns, and not in float16."
            )
    return [Placement(each.media, list(_spans(each, width))) for each in pairs]


def _refuse_missing(record: Any, modality: Modality) -> NoReturn:
    described = count(len(record.of_kind(modality.kind)), modality.kind)
    malformed(f"`{RECORD}` describes {described}, but {modality.absence.format(modality.argument)}.")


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


def _spans(paired: Paired, width: int) -> Iterator[Span]:
    """Yields where each item's features go, in ids of `width` tokens a row."""
    media, runs, items = paired
    offsets = list(accumulate(media.rows, initial=0))
    unpadded = {item.entries[0]: item.features for item in media.items if len(item.entries) == 1}
    for run, item in zip(runs, items, strict=True):
        position, left = run.row * width + run.start, run.length
        for entry in item.entries:
            length = left if entry == item.entries[-1] else unpadded.get(entry) or media.rows[entry]
            yield Span(position, offsets[entry], length)
            position, left = position + length, left - length


def _on_shard(
    family: Family,
    placements: list[Placement],
    host: Mapping[str, np.ndarray],
    starts: np.ndarray,
    arguments: Mapping[str, Any],
) -> list[Placement]:
    """Keeps the part of each placement that this context-parallel rank holds, in its own positions."""
    rank = int(arguments["cp_rank"])
    held = packing.partition(starts, host["ids"].size, int(arguments["cp_size"]), rank)
    expected, found = host["ids"].reshape(-1)[held], host["local_ids"].reshape(-1)
    placeholders = {tokens.placeholder for tokens in family.tokens.values()}
    if not all(np.array_equal(expected == token, found == token) for token in placeholders):
        why = f"rank {rank} does not hold the tokens that Transformer Engine's partition of `cu_seqlens` gives it"
        raise refusal("this context parallelism", why)
    return [Placement(media, packing.localise(spans, held)) for media, spans in placements]
