"""`plan` and `reproduce`: the generator's geometry and values, rebuilt from the sources and the rollout's runs."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..core import causes
from ..core.fit import fit, fit_number
from ..core.runs import Run, runs_of
from ..errors import AlignmentError, Misfit, count
from ..media.entry import Entry
from ..media.files import listed
from ..media.measure import Measurement
from ..media.registry import modality_of
from ..record.compare import check_number, compare, wrong_media
from ..record.record import Record, recorded
from .batches import batch_of


def plan(sizes_hw: Iterable[Sequence[Any]], settings: Any, text_tokens: int = 0) -> list[Any]:
    """Predicts, from sizes alone, what the generator makes of each item of a request that misses its cache.

    Args:
        sizes_hw: an image's upright (height, width), a video's (frames, height, width, fps), or a sound's
            (samples, rate).
        settings: `ImageSettings`, `VideoSettings` or `SoundSettings`. Their type says which modality is meant.
        text_tokens: how much of the context the generator holds back for the text. It matters to images alone.

    Returns:
        A `Grid` for an image. For a video its `frames`, their `size` and each tubelet's `token_counts`. For a sound
        the samples in its `clips`, and its `tokens`.

    Raises:
        ValueError: the generator refuses this request, or it is beyond our limits.
    """
    return modality_of(settings).plan(sizes_hw, settings, text_tokens)


def reproduce(images: Iterable[Any], token_counts: Iterable[int], settings: Any, record: Record | None = None) -> Any:
    """Rebuilds the tensors that the generator made of a request's images, videos or sounds.

    Args:
        images: the sources, as the generator got them: paths, data URLs or the bytes of files; or else PIL images,
            a video's (frames, metadata), or a sound's (samples, rate).
        token_counts: the length of each run of placeholders in the rollout. A video has one for each tubelet.
        settings: as for `plan`.
        record: the generator's. It supplies the settings, an image's grid and a video's frames. Without one, an
            image's count must fit exactly one grid that the generator could have chosen.

    Returns:
        An `ImageBatch`, or its like for video or sound: `forward`'s arguments, and a `record` that seals them.

    Raises:
        AlignmentError: the sources are not the recorded ones, or do not fit the counts in exactly one way.
        ValueError: a source cannot be read, or is beyond our limits.
        ImportError: a file needs the extra `video` or `sound`.
    """
    return Reproduction(images, runs_of(whole_numbers("token_counts", token_counts)), settings, record).batch()


class Reproduction:
    """A request's sources of one modality, decoded, and known to fit their runs and their record.

    The arguments are those of `reproduce`. With `runs=None`, video or sound is made without being fitted to any.
    """

    def __init__(
        self, sources: Iterable[Any], runs: Sequence[Run] | None, settings: Any, record: Record | None = None
    ) -> None:
        self.modality = modality = modality_of(settings)
        given, entries = listed(sources), recorded(record, modality)
        tokens = [0] * len(given)
        if modality.resizable:
            fit_number(runs or (), len(given))
            tokens = [run.length for run in runs or ()]
        if entries is not None:
            check_number(modality, len(entries), len(given))
        self._recorded = [replace(entry, sealed=False, repaired=False) for entry in entries or ()]
        self._settings, self._loaded = entries[0].settings if entries else settings, []
        for index, source in enumerate(given):
            entry = entries[index] if entries else None
            self._loaded.append(
                modality.load(index, source, entry.settings if entry else settings, entry, tokens[index])
            )
        self._refuse_other_sources()
        if runs is not None:
            items = [item for each in self._loaded for item in each.items or each.options[0].items()]
            fit(runs, items, modality.unit, causes.IMPOSSIBLE_COUNT if modality.resizable else None)

    def batch(self) -> Any:
        """What `reproduce` returns."""
        self.refuse_ambiguity()
        tensor, entries = self.render()
        return batch_of(self.modality.kind, tensor, Record.of(entries))

    def render(self, own: Sequence[Measurement] = ()) -> tuple[Tensor, list[Entry]]:
        """The generator's values as one padded tensor, and the entries that seal them.

        Where several geometries fit an item, the one of the learner's `own` values is taken, at `Level.COUNT`.
        """
        modality, made = self.modality, []
        for index, (_, options, *_) in enumerate(self._loaded):
            same = [entry for entry in options if own[index:] and entry.shape[1] == own[index].size]
            made.append(options[0] if len(options) == 1 else replace((same or options)[0], source=None))
        tensor = modality.render([each.data for each in self._loaded], made, self._settings)
        found = list(map(modality.measure, modality.views(tensor, made)))
        made = [replace(entry, fingerprint=each.fingerprint) for entry, each in zip(made, found, strict=True)]
        exact = compare(modality, self._recorded, found) if self._recorded else []
        for index, given in enumerate(self._recorded):
            # The generator's entry, with its level, is kept only on exact evidence: its source digest or its checksum.
            if given.fingerprint is not None and (exact[index] or given.source == made[index].source):
                made[index] = given
        return tensor, [replace(e, checksum=each.checksum, sealed=True) for e, each in zip(made, found, strict=True)]

    def refuse_ambiguity(self) -> None:
        """Raises `AlignmentError` if several geometries fit an item."""
        kind, misfits = self.modality.kind, []
        for index, (_, options, items, doubt) in enumerate(self._loaded):
            if len(options) > 1:
                misfits.append(Misfit(kind, index, placeholders=items[0].features, size=items[0].size, detail=doubt))
        if misfits:
            summary = f"Several grids fit the token count of {len(misfits)} of {count(len(self._loaded), kind)}."
            raise AlignmentError(summary, misfits, causes.AMBIGUOUS_GRID)

    def _refuse_other_sources(self) -> None:
        modality, entries = self.modality, self._recorded
        made = [each.options[0] for each in self._loaded[: len(entries)]]
        details = enumerate(map(modality.source_difference, made, entries))
        wrong = {index: detail for index, detail in details if detail}
        places = {entries[index].source: index for index in wrong if entries[index].source != made[index].source}
        moved = {index: places[made[index].source] for index in wrong if made[index].source in places}
        wrong |= {index: f"its source is the generator's {modality.kind} {place}" for index, place in moved.items()}
        if wrong:
            misfits = [Misfit(modality.kind, index, detail=detail) for index, detail in wrong.items()]
            raise wrong_media(
                misfits, len(made), modality.swapped if len(moved) == len(wrong) else modality.substituted
            )


def whole_numbers(name: str, values: Iterable[int]) -> list[int]:
    """The argument `name` as a list of ints. Raises `ValueError` if it holds anything else."""
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"{name} must hold one whole number for each image, not {values!r}") from None
