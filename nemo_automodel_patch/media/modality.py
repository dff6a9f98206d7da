"""`Modality`: the interface behind which images, video and sound differ."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from ..core.fit import Item, Media, fit
from ..core.runs import Run
from ..errors import Cause
from .entry import Entry
from .measure import Measurement, measure
from .pixels import canvas

Parts = Tensor | Sequence[Tensor]  # the values of one image, video or sound: its tiles, frames or clips, unpadded


class Tensors(NamedTuple):
    """What a learner holds of one modality, as `verify` takes it."""

    values: Any  # a tensor, or a list of tensors
    layout: np.ndarray | None = None  # what tells real values from padding: `imgs_sizes`, or a sound's mask
    num_patches: Sequence[int] | None = None  # the number of tiles of each image
    num_frames: np.ndarray | None = None  # the number of frames of each video


class Split(NamedTuple):
    """A learner's tensors, taken apart."""

    items: list[Item]  # one for each run
    values: list[Parts]  # of each image, video or sound


class Loaded(NamedTuple):
    """One decoded source, and what the generator may have made of it."""

    data: Any  # what `Modality.render` needs
    options: Sequence[Entry]  # several if the token count leaves the geometry in doubt; none if nothing fits it
    items: Sequence[Item] = ()  # for `fit`, in place of the first option's
    doubt: str = ""  # describes the options, if there are several


class Modality:
    """One kind of medium. The defaults suit a medium whose parts are [3, height, width], with one run for each item.

    A new kind needs a subclass with the attributes, `plan_one`, `load`, `draw` and `split`, listed in the registry.

    Attributes:
        kind: its name in records, errors and metrics.
        unit: what fills one run of placeholders. It is the `kind` of a `Media`, and the key in `Family.tokens`.
        argument, layout_argument: the arguments of `forward` that hold its values, and that mark their padding.
        header: the named tuple of numbers from which `plan_one` works.
        resizable: whether the generator chooses among sizes, so that a run's length is evidence of an item's geometry.
        always_recorded: whether a record without this kind says that there is none. Otherwise it says nothing.
        swapped, substituted, miscounted: the causes for values in another order, other values, and another number.
        values_name, shape_format, absence: wording for errors.
    """

    kind: ClassVar[str]
    unit: ClassVar[str]
    settings_type: ClassVar[type]
    entry_type: ClassVar[type[Entry]]
    argument: ClassVar[str]
    layout_argument: ClassVar[str] = ""
    header: ClassVar[Any]
    resizable: ClassVar[bool] = False
    always_recorded: ClassVar[bool] = False
    swapped: ClassVar[Cause]
    substituted: ClassVar[Cause]
    miscounted: ClassVar[Cause]
    values_name: ClassVar[str] = "values"
    shape_format: ClassVar[str] = "{} parts of {}x{}"
    absence: ClassVar[str] = "there are no `{}`"

    # From a source to the generator's values.

    def plan(self, sizes: Iterable[Sequence[Any]], settings: Any, text_tokens: int) -> list[Any]:
        """The geometry that the generator gives each item of a request. Raises `ValueError` for one that it refuses."""
        plans = []
        for index, size in enumerate(sizes):
            try:
                if not hasattr(size, "__len__") or len(size) != len(self.header._fields):
                    raise ValueError(f"a size is ({', '.join(self.header._fields)}), not {size!r}")
                plans.append(self.plan_one(self.header(*size), settings))
            except ValueError as error:
                raise ValueError(f"{self.kind} {index}: {error}") from None
        return plans

    def plan_one(self, header: Any, settings: Any) -> Any:
        """The geometry of one item, for a medium in which it does not depend on the rest of the request."""
        raise NotImplementedError

    def load(self, index: int, source: Any, settings: Any, recorded: Any, tokens: int) -> Loaded:
        """Decodes the request's item `index`. Raises `ValueError` if its source cannot be read.

        Args:
            recorded: the generator's entry for it, or None.
            tokens: the length of its run, if the modality is `resizable`.
        """
        raise NotImplementedError

    def render(self, data: Sequence[Any], entries: Sequence[Any], settings: Any) -> Tensor:
        """The generator's values for a request's loaded `data`, as one padded float32 tensor of all their parts."""
        tensor = canvas([entry.shape[1] for entry in entries for _ in range(entry.shape[0])])
        for each, entry, view in zip(data, entries, self.views(tensor, entries), strict=True):
            self.draw(each, entry, view)
        return tensor

    def draw(self, data: Any, entry: Any, out: Any) -> None:
        """Writes one item's values into `out`, [parts, 3, height, width]."""
        raise NotImplementedError

    def views(self, tensor: Tensor, entries: Sequence[Any]) -> list[Any]:
        """The `Parts` of each entry within a tensor that is laid out as `render` does it."""
        shapes = [entry.shape for entry in entries]
        groups = tensor.split([parts for parts, _ in shapes])
        return [group[:, :, :height, :width] for group, (_, (height, width)) in zip(groups, shapes, strict=False)]

    # The values that a learner has.

    def split(self, own: Tensors, runs: Sequence[Run], settings: Any, recorded: Sequence[Any]) -> Split:
        """Takes a learner's tensors apart, without their padding. Raises `AlignmentError` if their form is wrong."""
        raise NotImplementedError

    def measure(self, parts: Parts) -> Measurement:
        """The checksum and the fingerprint of one item. This reads its device."""
        return Measurement.of(parts)

    def source_difference(self, made: Any, recorded: Any) -> str:
        """Says how a loaded source is certain to differ from the recorded one. Empty if it may be the same."""
        return "" if recorded.source in (None, made.source) else "its source is not the generator's"

    def difference(self, entry: Any, found: Measurement) -> tuple[Cause, str]:
        """The likely cause, and a description, of values that do not agree with their entry."""
        if entry.shape != (found.parts, found.size):
            ours, theirs = (self.shape_format.format(n, *size) for n, size in ((found.parts, found.size), entry.shape))
            return self.substituted, f"{ours}, but the generator had {theirs}"
        if gap := entry.gap(found):
            return self.substituted, f"the shape is right, but the values differ by about {gap:.2g}"
        return self.substituted, "the shape is right, but some values have changed since they were sealed"

    # A batch, as `forward` and a trainer's driver see it.

    def share(
        self, runs: Sequence[Run], media: Media, other: Media, documents: Mapping[Run, int], /
    ) -> tuple[list[Run], list[Run]]:
        """Divides `runs` into those of the `other` media, which have the same placeholder, and those of `media`."""
        raise NotImplementedError

    def pair(
        self, runs: Sequence[Run], media: Media, recorded: Sequence[Any], counts: Any, documents: Mapping[Run, int]
    ) -> list[Item]:
        """The item of `media` for each run. Raises `AlignmentError` if they do not fit.

        Args:
            recorded: the record's entries of this kind, if any.
            counts: the batch's `num_tokens` as an array, or None.
            documents: the number of the row or packed sample that each run lies in.
        """
        return fit(runs, media.items, self.unit, media.cause)

    def measure_argument(self, values: Any, layout: Tensor | None) -> Tensor | None:
        """One row of `measure` for each part in `argument`, without reading the device. None for an unknown form."""
        return measure(values, layout)

    def measurements(self, media: Media, items: Sequence[Item], rows: Mapping[str, np.ndarray]) -> list[Measurement]:
        """The measurement of each paired image, video or sound, from what `measure_argument` gave for each kind."""
        return [Measurement.join(item.size, rows[self.kind][list(item.entries)]) for item in items]

    def counted(self, media: Media, items: Sequence[Item]) -> list[Entry]:
        """Entries without evidence for paired items, to stand among recorded ones. Empty if the kind has none."""
        return []
