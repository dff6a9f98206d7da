"""Checks each row of a training batch on its own. `forward` cannot, as it sees neither rows' media nor loss masks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ... import settings
from ...core.causes import PROCESSED_DIFFERENTLY, malformed
from ...core.fit import Item, Media, fit
from ...core.runs import Run, Tokens, find_runs
from ...errors import AlignmentError, Misfit, listed, restated
from ...families.family import Family, UnknownForm
from ...insertion.certain import with_processors_remedy
from ...insertion.check import COUNTS, RECORD
from ...insertion.pairing import Paired, pair_all
from ...media.modality import Modality
from ...media.registry import MODALITIES
from ...readback import read
from ...record.compare import fit_record, repair_cause
from ...record.record import Record, from_rows
from .route import ROWS, check_of
from .transport import FIELDS, NOTES, SOUND_FIELDS, RowNotes, as_images, entries_in, part_of, row_notes

HOST = "image_rows"  # `host_copies`, from the driver for AutoModel's workers
SAMPLED = -1
# Rows that have these are not in the form that NeMo-RL makes, and are left to `forward`.
_OTHER_MEDIA = ("pixel_values_videos", "image_flags")
_NO_IMAGES = {"sound": SOUND_FIELDS, "video": ("pixel_values_videos",)}


@dataclass
class Row:
    """One sample of a training batch, and what its check found.

    Attributes:
        prompt: its `ids`, with `SAMPLED` in place of whatever the policy sampled.
        parts, sizes: the number of images, tiles and frames in its `pixel_values`, and their `imgs_sizes`.
        lengths: its `num_frames`, if it has video.
        runs: its runs of placeholders, by the kind of their modality. A video's are among the images'.
        items: its images, once they are known to fit.
        paired: those and its videos, each with their runs, for a strict family.
        record: the entries of each kind of which every item has one. Any other item is only counted.
        problem: why it cannot be trained on. Its misfits name the turn and the image.
        refused: whether the problem was noted during the rollout.
        exempt: whether it may be masked for its problem beyond the limit on masked rows.
        notes: what its messages' notes say.
        repairs: the kind and the cause of each item that was repaired, or in report mode would have been.
        unchecked: why a part of it could not be checked, by the name of the protection that it lacks.
    """

    index: int
    masked: bool
    ids: np.ndarray
    prompt: np.ndarray
    parts: int
    sizes: np.ndarray | None
    lengths: list[int] = field(default_factory=list)
    runs: dict[str, list[Run]] = field(default_factory=lambda: {"image": []})
    items: list[Item] = field(default_factory=list)
    paired: list[Paired] = field(default_factory=list)
    record: Record = field(default_factory=Record)
    problem: AlignmentError | None = None
    refused: bool = False
    exempt: bool = False
    notes: RowNotes = field(default_factory=RowNotes)
    repairs: list[tuple[str, str]] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)

    @property
    def in_dataset(self) -> int | None:
        """A fine-tuning row's index in its dataset."""
        return self.notes.in_dataset

    @property
    def left_as_stock(self) -> bool:
        """Whether report mode has left out a repair, so that its media are known to be wrong."""
        return bool(self.repairs) and settings.reporting()

    def starts_of_responses(self) -> np.ndarray:
        """True at the first token of each response."""
        sampled = self.prompt == SAMPLED
        return sampled & ~np.append(False, sampled[:-1])

    def counts(self) -> dict[str, int]:
        """Returns how many items of each kind the row has. Where they do not fit, it goes by their placeholders."""
        found = {kind: len(runs) for kind, runs in self.runs.items()}
        if self.lengths:
            found |= {"image": self.lengths.count(1), "video": sum(length > 1 for length in self.lengths)}
        if self.items or not (self.problem or self.left_as_stock):
            found["image"] = len(self.items)
        return {kind: number for kind, number in found.items() if number}


def modalities_apart(tokens: Mapping[str, Tokens]) -> list[Modality]:
    """Returns the modalities, such as sound, that have their own placeholder among a family's `tokens`."""
    return [each for each in MODALITIES if each.unit in tokens and tokens[each.unit] != tokens["image"]]


def check_rows(batch: Mapping[str, Any], family: Family) -> list[Row]:
    """Returns each row of a batch with its media, or with the `problem` that keeps them from fitting.

    Reads the device once for a strict family, and not at all if the batch has `HOST`.
    """
    rows, width = [], batch["input_ids"].shape[-1]
    copies = batch.get(HOST)
    if copies is None or any(len(own["input_ids"]) < width for own in copies):
        copies = host_copies(batch)
    for index, own in enumerate(copies):
        ids, sizes = own["input_ids"][:width], own.get("imgs_sizes")  # a microbatch may have lost some of its padding
        prompt = np.where(own["token_mask"][:width], SAMPLED, ids) if "token_mask" in own else ids
        parts = entries_in(part_of(batch, family.media_arguments[0], index), sizes)
        row = Row(index, not own.get("sample_mask", True), ids, prompt, parts, sizes)
        row.notes = row_notes(own[NOTES]) if NOTES in own else row.notes
        row.repairs = [("image", PROCESSED_DIFFERENTLY.code)] * (row.notes.repaired or 0)
        row.repairs += [("image", cause) for cause in row.notes.would_repair or ()]
        try:
            if family.strict:
                _fit_exactly(row, batch, family, own)
            else:
                _fit_if_certain(row, batch, family)
        except UnknownForm as error:
            row.unchecked[ROWS] = f"Some rows of this {family.name} job are not checked: {error}"
        except AlignmentError as error:
            row.problem = located(row, error if family.strict else with_processors_remedy(error))
        unlabelled = "token_mask" in own and not own["token_mask"].any()
        if row.problem and unlabelled and (row.in_dataset is not None or not family.strict):
            row.masked = True  # it trains nothing
        rows.append(row)
    return rows


def host_copies(batch: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
    """Copies each row's ids, masks and small fields to the host, as a list, which workers leave there."""
    whole = {name: batch[name] for name in ("input_ids", "token_mask") if name in batch}
    if "sample_mask" in batch:
        whole["sample_mask"] = batch["sample_mask"] != 0
    names, rows = ("imgs_sizes", "num_frames", "num_patches", COUNTS, RECORD, NOTES), range(len(batch["input_ids"]))
    parts = {
        f"{name}.{row}": torch.cat(found) for row in rows for name in names if (found := part_of(batch, name, row))
    }
    host = read(whole | parts)
    return [
        {name: host[name][row] for name in whole}
        | {name: host[f"{name}.{row}"] for name in names if f"{name}.{row}" in host}
        for row in rows
    ]


def _fit_exactly(row: Row, batch: Mapping[str, Any], family: Family, own: Mapping[str, np.ndarray]) -> None:
    """Pairs a strict family's media with the row's runs and its record. Raises `AlignmentError` for any misfit."""
    pixels = part_of(batch, "pixel_values", row.index)
    other = any(part_of(batch, name, row.index) for name in _OTHER_MEDIA)
    runs = row.runs["image"] = find_runs(row.prompt, family.tokens["image"], has_media=bool(pixels) or other)
    for modality in modalities_apart(family.tokens):
        row.runs[modality.kind] = find_runs(
            row.prompt, family.tokens[modality.unit], has_media=_has(batch, row, modality)
        )
    if other:
        raise UnknownForm(f"they hold {' or '.join(_OTHER_MEDIA)}, which only `forward` can check")
    row.lengths = own["num_frames"].tolist() if np.any(own.get("num_frames", 1) > 1) else []
    if row.notes.refusal:
        row.problem, row.refused = row.notes.refusal, True
        return
    record = from_rows(own[RECORD]) if RECORD in own else Record()
    sizes = () if row.sizes is None else row.sizes.tolist()
    row.repairs += [(entry.kind, repair_cause(entry, sizes)) for entry in record.entries if entry.repaired]
    if row.left_as_stock:
        row.record = record
        return
    if not pixels and row.sizes is not None and len(row.sizes):
        fit(runs, [])
        malformed("It has `imgs_sizes`, but no `pixel_values`.")
    given = {"pixel_values": as_images(pixels, row.sizes, values=False)}
    record = _complete_kinds(record, row)
    paired = pair_all(runs, family.items(given, own) if pixels else [Media("image", [], [])], record, own.get(COUNTS))
    for modality in modalities_apart(family.tokens):
        if entries := record.of_kind(modality.kind):
            fit_record(modality, entries, row.runs[modality.kind])
        elif not _has(batch, row, modality):  # such as the sound of a video, which Gym's rollouts leave behind
            fit([run for run in row.runs[modality.kind] if run.opened and run.closed], [], modality.unit)
    row.paired, row.record = paired, record
    row.items = next((each.items for each in paired if each.media.kind == "image"), [])


def _has(batch: Mapping[str, Any], row: Row, modality: Modality) -> bool:
    """Whether the row has values of a modality, under any name that a processor or a learner gives them."""
    return any(part_of(batch, name, row.index) for name in _NO_IMAGES.get(modality.kind, [modality.argument]))


def _complete_kinds(record: Record, row: Row) -> Record:
    """Returns the record without the images, or the videos, if some turn brought one of them without an entry."""
    stills = row.lengths.count(1) if row.lengths else row.parts
    partial = {
        "image": sum(image.grid.tiles for image in record.images) != stills,
        "video": len(record.videos) != sum(length > 1 for length in row.lengths),
    }
    return Record.of([entry for entry in record.entries if not partial.get(entry.kind)], record.ordered)


def _fit_if_certain(row: Row, batch: Mapping[str, Any], family: Family) -> None:
    """Pairs a checked family's images with the row's runs.

    Raises:
        AlignmentError: the model is certain to misplace an image.
        UnknownForm: the row's media cannot be counted.
    """
    pixels, tokens = family.media_arguments[0], family.tokens["image"]
    packed = [name for name, value in batch.items() if hasattr(value, "iter_logical_segments")]
    if batch.get(pixels) is not None and pixels not in packed:
        raise UnknownForm(f"`{pixels}` is a {type(batch[pixels]).__name__}")
    given = {name: found for name in packed if name not in FIELDS and (found := part_of(batch, name, row.index))}
    others = sorted(given.keys() - set(family.media_arguments))
    why = f"only images are, and they hold {', '.join(others)}"
    for kind in (kind for kind, names in _NO_IMAGES.items() if given.keys() & set(names)):
        row.unchecked[check_of(kind)] = f"Some rows of this {family.name} job are not checked: {why}"
    if others and pixels not in given:
        if row.unchecked:
            return
        raise UnknownForm(why)
    if row.notes.refusal:
        row.problem, row.refused, row.runs["image"] = row.notes.refusal, True, family.runs(row.prompt)
        return
    host = read({name: torch.cat(given[name]) for name in family.small_arguments if name in given})
    items = family.images(given, host)
    if not items:  # a single placeholder is text that spells one out, and was text for the generator too
        row.runs["image"] = [run for run in find_runs(row.prompt, tokens, has_media=False) if run.length > 1 or run.cut]
        fit(row.runs["image"], [])
        return
    try:  # the model takes an image wherever it stands, even among the labels
        family.fit(family.runs(row.ids, row.ids == tokens.placeholder), items)
    except AlignmentError:
        row.runs["image"] = family.runs(row.prompt)
        family.fit(row.runs["image"], items)
    row.items = items


def located(row: Row, error: AlignmentError) -> AlignmentError:
    """Returns the error with each misfit's turn, and with its image's number within that turn."""
    return restated(error, [_located(row, misfit) for misfit in listed(error, row=None)])


def _located(row: Row, misfit: Misfit) -> Misfit:
    if misfit.kind != "image":  # video and sound come with the first turn
        return misfit
    image, runs = misfit.item, row.runs["image"]
    if image is None and misfit.positions is not None:  # a run whose image is missing
        image = [run.start for run in runs].index(misfit.positions[0])
    if image is None:
        return misfit
    responses = np.cumsum(row.starts_of_responses())
    turns = [int(responses[run.start]) for run in runs]
    turn = turns[min(image, len(turns) - 1)] if turns else 0
    return replace(misfit, turn=turn, item=image - sum(earlier < turn for earlier in turns))
