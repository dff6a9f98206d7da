"""Checks each row of a learner's batch on its own. `forward` cannot, as it sees neither rows' media nor loss masks."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ... import settings
from ...core import causes
from ...core.fit import Media, fit
from ...core.runs import Run, find_runs
from ...errors import AlignmentError, Misfit, count, listed, restated
from ...families.family import Family, UnknownForm
from ...insertion.certain import TYPES, with_processors_remedy
from ...insertion.check import COUNTS, MASK, RECORD
from ...insertion.pairing import pair_all
from ...media.entry import Level
from ...media.registry import modality_of
from ...record.compare import fit_record
from ...record.record import Record, from_rows
from .batches import FIELDS, NOTES, SAMPLED, SOUND_FIELDS, Batch, is_packed, json_in, part_of, segments
from .protections import CHECK_OF, OF_KIND, ROWS
from .route import AUTOMODEL, MEGATRON, Route
from .sources import Notes, from_refusal

_RESPONSE = -1  # stands in a row's prompt for each token that the policy sampled
_OTHER_KINDS = {"sound": SOUND_FIELDS, "video": ("pixel_values_videos",)}


@dataclass
class Row:
    """What the check of one sample has found. It has no tensors, so that it can travel over the data plane."""

    index: int
    masked: bool = False
    problem: AlignmentError | None = None  # why it cannot be trained on
    exempt: bool = False  # whether it may be masked for its problem beyond the limit on masked rows
    idle: bool = False  # whether it has no token to train on
    has_media: bool = False
    is_recorded: bool = True  # whether each of its items has an entry in its record
    in_dataset: int | None = None  # a fine-tuning row's index
    counts: dict[str, int] = field(default_factory=dict)  # of its items, by kind
    levels: list[tuple[str, int]] = field(default_factory=list)  # the kind and the `Level` of each item that fits
    repairs: list[tuple[str, str]] = field(default_factory=list)  # the kind and the cause of each repaired item
    lacks: dict[str, str] = field(default_factory=dict)  # by name, why it has not had a protection


def check_rows(batch: Batch, family: Family, route: Route) -> tuple[list[Row], np.ndarray]:
    """Returns each row's result, and a mask like `input_ids` of the slots in those that fit."""
    ids = batch["input_ids"].numpy()
    sampled = np.zeros(ids.shape, dtype=bool)
    if "token_mask" in batch or SAMPLED in batch:
        sampled = (batch["token_mask"] if "token_mask" in batch else torch.stack(segments(batch[SAMPLED]))).numpy() != 0
    prompts, slots = np.where(sampled, _RESPONSE, ids), np.zeros(ids.shape, dtype=bool)
    names = [name for name, value in batch.items() if is_packed(value) and name != SAMPLED]
    rows, last = [], None
    for index in range(len(ids)):
        media = {name: parts for name in names if (parts := part_of(batch, name, index))}
        check = _Check(batch, family, route, index, prompts[index], media, slots[index])
        if last is not None and check.repeats(last):
            rows.append(replace(last.row, index=index))
            slots[index] = last.slots
        else:
            rows.append(check.run())
            last = check
    return rows, slots


@dataclass
class _Check:
    """The check of one row, which fills its `slots`."""

    batch: Batch
    family: Family
    route: Route
    index: int
    prompt: np.ndarray
    media: dict[str, list[Tensor]]  # its segments in each packed field
    slots: np.ndarray

    def repeats(self, other: "_Check") -> bool:
        """Returns whether this row is sure to fit as `other` did, since it is another response to the same prompt."""
        if other.row.problem or not self.family.strict or MASK in self.batch or self.media.keys() != other.media.keys():
            return False
        for name, parts in self.media.items():
            if list(map(id, parts)) != list(map(id, other.media[name])):
                return False
        end = (other.prompt == _RESPONSE).argmax() + 1  # the prompt and the first sampled token
        if other.row.idle or not np.array_equal(self.prompt[:end], other.prompt[:end]):
            return False
        rest = self.batch["input_ids"].numpy()[[self.index, other.index], end - 1 :]
        return not any(tokens.placeholder in rest for tokens in self.family.tokens.values())

    def run(self) -> Row:
        notes: Notes = json_in(self.media[NOTES][0]) if NOTES in self.media else {}
        row = self.row = Row(self.index, exempt=notes.get("exempt", False), in_dataset=notes.get("index"))
        row.repairs = [(kind, cause) for kind, cause in notes.get("repairs", ())]
        row.has_media = bool(self.media.keys() - set(FIELDS)) or "refusals" in notes
        row.idle = _RESPONSE not in self.prompt
        self.ids = self.batch["input_ids"][self.index].numpy()
        self.runs = {"image": self._runs("image", self.family.media_arguments[0] in self.media)}
        if "clip" in self.family.tokens:
            self.runs["sound"] = self._runs("clip", not self.media.keys().isdisjoint(SOUND_FIELDS))
        row.counts = {kind: len(runs) for kind, runs in self.runs.items() if runs}

        if "refusals" in notes:
            errors = [(turn, from_refusal(refusal)) for turn, refusal in notes["refusals"]]
            misfits = [misfit for turn, error in errors for misfit in listed(error, turn=turn)]
            row.problem = restated(errors[0][1], misfits)
            if misfits[0].kind == "tubelet":
                row.counts = {"video": 1}
        elif not (row.repairs and settings.reporting()):  # else its media are stock's, and known to be wrong
            try:
                self._fit_exactly() if self.family.strict else self._fit_if_certain()
            except UnknownForm as error:
                row.lacks[ROWS] = f"Some rows of this {self.family.name} job are not checked: {error}"
                row.is_recorded = False
                self.slots[:] = True
            except AlignmentError as error:
                error = error if self.family.strict else with_processors_remedy(error)
                row.problem, row.levels = restated(error, map(self._located, listed(error, row=None))), []
                self.slots[:] = False
        return row

    def _runs(self, unit: str, has_media: bool) -> list[Run]:
        return find_runs(self.prompt, self.family.tokens[unit], has_media=has_media)

    def _small_fields(self, *names: str) -> dict[str, np.ndarray]:
        return {name: torch.cat(self.media[name]).numpy() for name in names if name in self.media}

    def _fit_exactly(self) -> None:
        """Pairs a strict family's media with the row's runs and its record. Raises `AlignmentError` for any misfit."""
        if not self.media.keys().isdisjoint(("pixel_values_videos", "image_flags")):
            raise UnknownForm("they hold `pixel_values_videos` or `image_flags`, which only `forward` can check")
        host = self._small_fields("imgs_sizes", "num_frames", "num_patches", COUNTS, RECORD)
        record = from_rows(host[RECORD]) if RECORD in host else Record()
        found, pixels = [Media("image", [], [])], _as_images(self.media.get("pixel_values", []), host.get("imgs_sizes"))
        if pixels:
            found = self.family.items({"pixel_values": pixels}, host)
        if sum(entry.shape[0] for entry in (*record.images, *record.videos)) != sum(map(len, pixels)):
            record = Record(sounds=record.sounds)  # some turn has brought pixels without an entry
        paired = pair_all(self.runs["image"], found, record or None, host.get(COUNTS))
        if pixels and "num_frames" in host:
            self.row.counts["video"] = int((host["num_frames"] > 1).sum())
        self.row.counts["image"] = sum(len(pair.items) for pair in paired if pair.media.kind == "image")
        self.row.counts = {kind: number for kind, number in self.row.counts.items() if number}

        sounds = self.runs.get("sound", [])
        if self.media.keys().isdisjoint(SOUND_FIELDS):  # such as the sound of a video, which Gym leaves behind
            fit([run for run in sounds if run.opened and run.closed], [], "clip")
            self.runs["sound"] = []
            self.row.counts.pop("sound", None)
        elif record.sounds:
            fit_record(modality_of("sound"), record.sounds, sounds)
        self._grade(record)
        for run in (run for runs in self.runs.values() for run in runs):
            self.slots[run.start : run.start + run.length] = True
        self._refuse_strays()

    def _grade(self, record: Record) -> None:
        """Gives each item its level. Raises `AlignmentError` if one lacks the record that its route promises."""
        row, route = self.row, self.route
        # The engine is not asked about a plain row with video. With `RESIZE`, its way with video need not be known.
        is_excused = "video" in row.counts and (not route.gym or settings.resize_is_set())
        for kind, number in row.counts.items():
            levels = [entry.level for entry in record.of_kind(kind)]
            row.is_recorded &= bool(levels)
            if not levels and route.makes(kind) and not is_excused:
                summary = f"Nothing shows that the {kind} is the generator's, since its source was not seen."
                raise AlignmentError(summary, cause=causes.NOT_REPORTED)
            row.levels += [(kind, level) for level in levels or [Level.COUNT] * number]
            if route.generator and not route.carried and min(levels, default=Level.COUNT) is Level.COUNT:
                row.lacks[OF_KIND[kind]] = f"Some {kind}s are only counted, and neither repaired nor verified"

    def _refuse_strays(self) -> None:
        """Without strict insertion, a model takes every placeholder for a slot, and compares only the totals."""
        if self.route.strict_forward and not settings.reporting():
            return
        units = ["image"] if "pixel_values" in self.media else []
        if "sound" in self.row.counts or (self.family.hears and self.route.learner == MEGATRON):
            units.append("clip")  # Megatron looks for these even in a batch without sound
        for unit in units:
            stray = (self.ids == self.family.tokens[unit].placeholder) & ~self.slots
            if MASK in self.batch:  # later releases tell the model which are slots
                stray &= self.batch[MASK][self.index].numpy() != 0
            if not stray.any():
                continue
            if self.route.strict_forward:
                self.row.repairs, self.row.levels = [("image", causes.STRAY_PLACEHOLDER.code)], []
                return
            token, kind = self.family.spellings[unit], modality_of(unit).kind
            detail = f"{count(int(stray.sum()), 'placeholder')} outside of any {kind}, the first at {stray.argmax()}"
            remedy = (
                f"list `{token}` in `policy.generation.bad_words`, or on Gym in the model's `extra_body.bad_words`, "
                "and take it out of the dataset's text."
            )
            summary = f"The learner would take `{token}` in the text for a slot."
            cause = replace(causes.STRAY_PLACEHOLDER, remedy=remedy)
            raise AlignmentError(summary, [Misfit(unit, detail=detail)], cause)

    def _fit_if_certain(self) -> None:
        """Pairs a checked family's images with the runs. Raises `AlignmentError` only if the model is sure to fail."""
        family, row, pixels = self.family, self.row, self.family.media_arguments[0]
        if self.batch.get(pixels) is not None and not is_packed(self.batch[pixels]):
            raise UnknownForm(f"`{pixels}` is a {type(self.batch[pixels]).__name__}")
        others = sorted(self.media.keys() - {*FIELDS, *family.media_arguments})
        why = f"only images are, and they hold {', '.join(others)}"
        for kind, names in _OTHER_KINDS.items():
            if not self.media.keys().isdisjoint(names):
                row.lacks[CHECK_OF[kind]] = f"Some rows of this {family.name} job are not checked: {why}"
        if others and pixels not in self.media:
            row.counts = {}
            if row.lacks:
                return
            raise UnknownForm(why)
        items = family.images(self.media, self._small_fields(*family.small_arguments))
        if not items:  # a single placeholder is text that spells one out, and was text for the generator too
            fit([run for run in self.runs["image"] if run.length > 1 or run.cut], [])
            row.counts = {}
            return
        placeholders = self.ids == family.tokens["image"].placeholder
        try:  # the model takes an image wherever it stands, even among the labels
            family.fit(family.runs(self.ids, placeholders), items)
        except AlignmentError:
            family.fit(self.runs["image"], items)
        row.counts, row.levels = {"image": len(items)}, [("image", Level.COUNT)] * len(items)
        goes_by_types = family.fills_by_type and self.route.learner == AUTOMODEL and TYPES in self.batch
        if placeholders.sum() > sum(item.features or 0 for item in items) and not goes_by_types:
            row.exempt = True  # a policy may sample one at any time, so no limit applies
            summary = f"Sample {row.index} has a placeholder outside of its images, which the model takes for a slot."
            raise AlignmentError(summary, cause=causes.STRAY_PLACEHOLDER)

    def _located(self, misfit: Misfit) -> Misfit:
        """Returns the misfit with its turn, and with its image's number within that turn."""
        image, runs = misfit.item, self.runs["image"]
        if misfit.kind == "image" and image is None and misfit.positions is not None:  # a run whose image is missing
            image = [run.start for run in runs].index(misfit.positions[0])
        if misfit.kind != "image" or image is None:  # video and sound come with the first turn
            return misfit
        sampled = self.prompt == _RESPONSE
        responses = np.cumsum(sampled & ~np.append(False, sampled[:-1]))
        turns = [int(responses[run.start]) for run in runs]
        turn = turns[min(image, len(turns) - 1)] if turns else 0
        return replace(misfit, turn=turn, item=image - sum(earlier < turn for earlier in turns))


def _as_images(pixels: list[Tensor], sizes: np.ndarray | None) -> list[Tensor]:
    """Returns tensors of the pixels' shapes, [n, 3, height, width], also where later releases hold them as patches."""
    if not pixels or pixels[0].dim() == 4:
        return pixels
    side, patches = math.isqrt(pixels[0].shape[-1] // 3), sum(part.shape[-2] for part in pixels)
    if sizes is None or (sizes // max(side, 1)).prod(axis=1).sum() != patches:
        causes.malformed(f"`pixel_values` holds {patches} patches, which `imgs_sizes` does not describe.")
    return [torch.empty(()).expand(1, 3, height, width) for height, width in sizes.tolist()]
