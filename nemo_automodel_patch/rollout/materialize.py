"""`materialize`: makes a learner's images, video and sound from their sources and the rollout's ids.

Every trainer calls it once for a batch, with a `Request` for each message or sample.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from PIL import Image
from torch import Tensor

from ..core import causes
from ..core.fit import Item, fit
from ..core.runs import Run, runs_of
from ..errors import AlignmentError, Misfit, count, listed, restated
from ..media.entry import Entry, Level
from ..media.image import sources as images
from ..media.image.geometry import plan_unshared
from ..media.image.settings import ImageSettings
from ..media.measure import same_bits
from ..media.modality import Modality, Parts, Tensors
from ..media.registry import modality_of
from ..record.compare import check_number, fit_record
from ..record.record import Record, recorded
from .reproduction import Reproduction
from .verification import REPAIR_SLACK, same_values

_THREADS = 8  # decoding and resizing release the interpreter's lock. Each thread holds one decoded item.


class Request(NamedTuple):
    """The items of one modality that a message or a sample holds.

    Attributes:
        sources, settings, record: as for `reproduce`.
        runs: their placeholders in the rollout's ids. None for a video or a sound whose ids do not exist yet.
        own: what the trainer has already made of the sources, if anything.
    """

    sources: Sequence[object]
    runs: Sequence[Run] | None
    settings: Hashable
    record: Record | None = None
    own: Tensors | None = None


class Made(NamedTuple):
    """One item's values, and the entry that seals them. It says `repaired` if the trainer's own would be wrong."""

    values: Parts
    entry: Entry


class ImageProcessor:
    """A trainer's way with one RGB image. With it, an image is processed only once, and not by both sides.

    Args:
        process: returns the image's tiles, [tiles, 3, height, width].
        settings: those by which it chooses their size.
    """

    def __init__(self, process: Callable[[Image.Image], Tensor], settings: ImageSettings) -> None:
        self._process, self._settings = process, settings
        self._lock = threading.RLock()  # a checkpoint's processor need not be safe in threads
        self._is_exact: dict[ImageSettings, bool] = {}

    def __call__(self, image: Image.Image) -> Tensor:
        with self._lock:
            return self._process(image)

    def tokens(self, image: Image.Image) -> int:
        """Returns the length of the run that this processor gives an image."""
        (grid,) = plan_unshared([(image.height, image.width)], self._settings)
        return grid.tokens

    def is_exact(self, generator: ImageSettings) -> bool:
        """Returns whether it resizes and normalises a test picture to the very bits that the generator does."""
        with self._lock:
            if generator not in self._is_exact:
                picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 130, 3), dtype=np.uint8))
                (made,) = materialize([Request([picture], runs_of([self.tokens(picture)]), generator)])
                self._is_exact[generator] = isinstance(made, list) and _has_bits(made[0].values, self(picture))
            return self._is_exact[generator]


class _Task(NamedTuple):
    """What is made in one piece: a single image, or all of a request's videos or sounds."""

    sources: Sequence[object]
    runs: Sequence[Run] | None
    settings: Hashable
    entries: Sequence[Entry]  # the generator's, or none
    own: Sequence[Parts]  # the trainer's, or none

    def key(self) -> Hashable:
        """Returns a value that is equal only for tasks with the same result."""
        lengths = tuple(run.length for run in self.runs or ())
        if self.entries and all(entry.checksum for entry in self.entries):
            return lengths, tuple((entry, entry.checksum) for entry in self.entries)
        names = tuple(source if isinstance(source, str | bytes) else id(source) for source in self.sources)
        return lengths, names, self.settings, tuple(self.entries)


def materialize(
    requests: Sequence[Request], processor: ImageProcessor | None = None
) -> list[list[Made] | AlignmentError]:
    """Returns each request's items as the generator made them, or the error that says why that cannot be done.

    Each distinct item is made once, and the requests that hold it share its tensor. Values that the trainer gets
    right keep the trainer's bits, whether they come as a request's `own` or from the `processor`.
    """
    futures: dict[Hashable, Future[list[Made]]] = {}
    planned: list[list[_Task] | AlignmentError] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for request in requests:
            try:
                tasks = _tasks(request)
            except AlignmentError as error:
                planned.append(error)
                continue
            planned.append(tasks)
            for task in tasks:
                if task.key() not in futures:
                    futures[task.key()] = pool.submit(_make, task, processor)
    return [tasks if isinstance(tasks, AlignmentError) else _collect(tasks, futures) for tasks in planned]


def _tasks(request: Request) -> list[_Task]:
    """Divides a request into tasks. Raises `AlignmentError` if it has too few or too many items."""
    sources, runs, settings = request.sources, request.runs, request.settings
    modality = modality_of(settings)
    entries = recorded(request.record, modality)
    if modality.resizable:
        fit(runs or (), [Item(None, resizable=True)] * len(sources), modality.unit, causes.IMAGE_COUNT)
    if entries is not None:
        check_number(modality, len(entries), len(sources))
    entries, own = entries or (), _own_values(request, modality, entries or ())
    if not modality.resizable:
        return [_Task(sources, runs, settings, entries, own)]
    lengths = [run.length for run in runs or ()]  # a run's position differs from row to row, and decides nothing
    places = [slice(index, index + 1) for index in range(len(sources))]
    return [_Task(sources[at], runs_of(lengths[at]), settings, entries[at], own[at]) for at in places]


def _own_values(request: Request, modality: Modality, entries: Sequence[Entry]) -> list[Parts]:
    """Returns the trainer's values of each item, or none if they cannot be told apart."""
    if request.own is not None:
        with contextlib.suppress(AlignmentError):
            values = modality.split(request.own, request.runs or (), request.settings, entries).values
            if len(values) == len(request.sources):
                return values
    return []


def _make(task: _Task, processor: ImageProcessor | None) -> list[Made]:
    modality = modality_of(task.settings)
    if task.entries and task.own and all(map(_has_checksum, task.own, task.entries)):
        if task.runs is not None:
            fit_record(modality, task.entries, task.runs, causes.IMPOSSIBLE_COUNT if modality.resizable else None)
        return [Made(values, replace(entry, sealed=True)) for values, entry in zip(task.own, task.entries, strict=True)]
    if processor is not None and isinstance(task.settings, ImageSettings) and not (task.own or task.entries):
        return [_make_image(task, task.settings, processor)]
    made = _reproduce(task)
    return _prefer_own(made, task.own) if task.entries else made  # without entries, each row's own is compared


def _make_image(task: _Task, settings: ImageSettings, processor: ImageProcessor) -> Made:
    """Makes an image, and runs the trainer's processor only if it might give the same values in other bits."""
    try:
        with images.opened(cast(images.Source, task.sources[0])) as image:
            picture = images.opaque(images.upright(image), settings.color_key, settings.background)
            is_stored = images.shows_as_stored(picture, image)
    except images.UNREADABLE as error:
        raise ValueError("the image cannot be read") from error
    (made,) = _reproduce(task._replace(sources=[picture]))
    if not is_stored or made.entry.token_counts != (processor.tokens(picture),):
        return made
    if processor.is_exact(settings):
        return Made(made.values, replace(made.entry, repaired=False))
    return _prefer_own([made], [processor(picture)])[0]


def _reproduce(task: _Task) -> list[Made]:
    reproduction = Reproduction(task.sources, task.runs, task.settings, Record.of(task.entries) or None)
    reproduction.refuse_ambiguity()
    tensor, entries = reproduction.render()
    views = reproduction.modality.views(tensor, entries)
    return [Made(values, replace(entry, repaired=True)) for values, entry in zip(views, entries, strict=True)]


def _prefer_own(made: list[Made], own: Sequence[Parts]) -> list[Made]:
    """Returns the items, with the trainer's `own` values for each that differs from them by rounding at most."""
    result = list(made)
    for index, values in enumerate(own):
        right, entry = made[index]
        if _has_bits(values, right):
            result[index] = Made(right, replace(entry, repaired=False))
        elif same_values(values, right, REPAIR_SLACK):
            checksum = modality_of(entry.kind).measure(values).checksum  # None in float16, which cannot be sealed
            if checksum:
                result[index] = Made(values, replace(entry, checksum=checksum, repaired=False))
    return result


def _collect(tasks: Sequence[_Task], futures: dict[Hashable, Future[list[Made]]]) -> list[Made] | AlignmentError:
    """Returns the items of one request's tasks, or one error for all that have failed."""
    made, errors, misfits = list[Made](), list[AlignmentError](), list[Misfit]()
    for index, task in enumerate(tasks):
        try:
            items = futures[task.key()].result()
        except ValueError as error:
            errors.append(_with_cause(error, modality_of(task.settings)))
            misfits += listed(errors[-1], item=index) if len(tasks) > 1 else listed(errors[-1])
        else:
            made += items if task.entries else _prefer_own(items, task.own)
    if not errors:
        return made
    if len(tasks) == 1:
        return errors[0]
    return restated(errors[0], misfits, f"{len(errors)} of {count(len(tasks), 'image')} cannot be made as vLLM did.")


def _with_cause(error: ValueError, modality: Modality) -> AlignmentError:
    if isinstance(error, AlignmentError):
        return error
    why = str(error.__cause__ or error)
    misfit = Misfit(modality.kind, 0 if modality.resizable else None, detail=why)
    return AlignmentError(f"The {modality.kind} cannot be read.", [misfit], causes.UNREADABLE)


def _has_checksum(values: Parts, entry: Entry) -> bool:
    """Returns whether the values have the checksum that was taken in the generator."""
    found = modality_of(entry.kind).measure(values)
    return entry.level is Level.PIXELS and entry.is_exactly(found) and entry.shape[0] == found.parts


def _has_bits(one: Parts, other: Parts) -> bool:
    return len(one) == len(other) and all(map(same_bits, one, other))
