"""Which slices of which tensors make each converted tensor. Names and shapes only, so files and memory share it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..errors import CheckpointError, printable
from . import layouts
from .catalogue import SPELLINGS, layer_number
from .layouts import HF, Form, Layout
from .problems import refuse

STACKS = (Form.STACKED, Form.TRANSPOSED)
FLOATS = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}
_QUANTISED = re.compile(r"\.(?:\w+_scale(?:_2|_inv)?|weight_packed|qweight|qzeros|scales|absmax|_?amax|SCB)$")


class Described(Protocol):
    """A tensor, or an entry of a file's header."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> Any: ...


@dataclass
class Group:
    """The stored tensors of one family. `shape` is that of one tensor in the HF layout."""

    family: str
    form: Form
    names: dict[int | None, str] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: Any = None
    experts: int = 0
    twin: str | None = None  # the same tensor again, under its other spelling

    @property
    def name(self) -> str:
        return next(iter(self.names.values()))

    @property
    def stored(self) -> list[str]:
        return [*self.names.values(), *([self.twin] if self.twin else [])]


class Piece(NamedTuple):
    """`source[rows]`, transposed if `flip`."""

    source: str
    rows: int | slice | None = None
    flip: bool = False


class Output(NamedTuple):
    """The pieces end to end, in this shape. An output that is set `aside` is named as in the HF layout."""

    name: str
    shape: tuple[int, ...]
    pieces: list[Piece]
    aside: bool
    repeat: bool = False  # an earlier output has the same bytes


def detect(names: Collection[str], candidates: Sequence[Layout] = layouts.ALL) -> Layout:
    """The layout that knows every name. Where several do, the names mean the same in each."""
    for layout in candidates:
        if all(layout.parse(name) for name in names):
            return layout
    refuse([name for name in names if _QUANTISED.search(name)], "tensor", "of a quantised checkpoint", UNQUANTISED)
    strangers = {layout: [name for name in names if not layout.parse(name)] for layout in candidates}
    nearest = min(candidates, key=lambda layout: len(strangers[layout]))
    if len(strangers[nearest]) == len(names) > 1:
        raise CheckpointError(
            f"these are not Nemotron Omni weights: none of the {len(names)} names is known, "
            f"such as {printable(strangers[nearest][0])}"
        )
    refuse(strangers[nearest], "key", f"unknown to the {nearest.name} layout")
    return nearest


UNQUANTISED = "convert the BF16 checkpoint instead; the trainers' layouts have no place for scales."


def group(tensors: Mapping[str, Described], layout: Layout | None = None) -> list[Group]:
    """Families outside the language model's layers first, then layer by layer, then the MTP head."""
    layout = detect(tensors, layouts.ALL if layout is None else [layout])
    groups: dict[str, Group] = {}
    for name in tensors:
        key = layout.parse(name)
        assert key is not None
        found = groups.get(key.family) or groups.setdefault(key.family, Group(key.family, key.form))
        if key.part not in found.names and key.form is found.form:
            found.names[key.part] = name
        elif {name, found.name} & SPELLINGS.keys() and not found.twin:
            found.twin = name
        else:
            raise CheckpointError(f"{name} and {found.names.get(key.part, found.name)} are two names for one tensor")
    faults = [fault for found in groups.values() for fault in _measure(found, tensors)]
    refuse(faults, "tensor", "of the wrong shape or dtype")
    return sorted(groups.values(), key=lambda found: _order(found.family))


def _measure(found: Group, tensors: Mapping[str, Described]) -> list[str]:
    found.names = dict(sorted(found.names.items(), key=lambda item: item[0] or 0))
    kinds = {name: (tuple(tensors[name].shape), tensors[name].dtype) for name in found.stored}
    every = list(kinds.values())
    shape, found.dtype = usual = max(dict.fromkeys(every), key=every.count)
    if found.form in STACKS:
        if len(shape) != 3 or not shape[0]:
            return [f"{found.name} is {list(shape)}, not a stack of matrices"]
        found.experts, shape = shape[0], shape[1:] if found.form is Form.STACKED else shape[:0:-1]
    elif found.form is Form.EXPERTS:
        found.experts = max(part or 0 for part in found.names) + 1
    elif found.form is Form.THIRDS and shape:
        shape = (3 * shape[0], *shape[1:])
    found.shape = shape
    return [
        f"{name} is {kind[1]} {list(kind[0])}, but its siblings are {usual[1]} {list(usual[0])}"
        for name, kind in kinds.items()
        if kind[0] != usual[0] or (kind[1] != usual[1] and not {str(kind[1]), str(usual[1])} <= FLOATS)
    ]


def _order(family: str) -> tuple[int, int, str]:
    stage = 1 if "language_model.backbone.layers." in family else 2 if "language_model.mtp." in family else 0
    number = layer_number(family)
    return stage, -1 if number is None else number, family


def spellings(names: Iterable[str]) -> list[str]:
    """Of these HF names, those that differ from the released ones, and the released one where both are there."""
    given = set(names)
    odd = SPELLINGS.keys() & given
    return sorted(odd | {SPELLINGS[name] for name in odd} & given)


def plan(groups: Iterable[Group], target: Layout, like: Iterable[str] = ()) -> list[Output]:
    """HF names are spelled as they are in `like`, and otherwise as in the released checkpoints."""
    spelled: dict[str, list[str]] = {}
    for name in spellings(like):
        spelled.setdefault(SPELLINGS.get(name, name), []).append(name)
    outputs = []
    for found in groups:
        aside = not target.holds(found.family)
        layout = HF if aside else target
        place = layout.place(found.family)
        assert place is not None, found.family
        templates = spelled.get(place.name, [place.name]) if layout is HF else [place.name]
        for part, shape, pieces in _arrange(found, place.form):
            label = str(part) if place.form is Form.EXPERTS or part is None else layout.qkv[part]
            for template in templates:
                repeat = template != templates[0] or (place.form is Form.COPIES and bool(part))
                outputs.append(Output(template.replace("*", label), shape, pieces, aside, repeat))
    return outputs


def _arrange(found: Group, form: Form) -> list[tuple[int | None, tuple[int, ...], list[Piece]]]:
    shape = found.shape
    if form is Form.THIRDS:
        if not shape or shape[0] % 3:
            raise CheckpointError(f"{found.name} is {list(shape)}, which does not divide into q, k and v")
        shape = (shape[0] // 3, *shape[1:])
    elif form in STACKS:
        if len(shape) != 2:
            raise CheckpointError(f"{found.name} is {list(shape)}, not a matrix")
        shape = (found.experts, *(shape if form is Form.STACKED else shape[::-1]))
    if form is found.form:
        return [(part, shape, [Piece(name)]) for part, name in found.names.items()]

    pieces = _pieces(found, form)
    if form is Form.WHOLE or form in STACKS:
        return [(None, shape, pieces[:1] if found.form is Form.COPIES else pieces)]
    return [(part, shape, [piece]) for part, piece in enumerate(pieces)]


def _pieces(found: Group, form: Form) -> list[Piece]:
    flip = Form.TRANSPOSED in (found.form, form)
    if found.form in STACKS:
        return [Piece(found.name, expert, flip) for expert in range(found.experts)]
    if found.form is Form.WHOLE:
        third = found.shape[0] // 3
        return [Piece(found.name, slice(i * third, (i + 1) * third) if form is Form.THIRDS else None) for i in range(3)]
    refuse(absent_parts(found, found.experts), "tensor", "missing")
    return [Piece(name, flip=flip) for name in found.names.values()]


def absent_parts(found: Group, experts: int) -> list[str]:
    if found.form is Form.EXPERTS:
        template = re.sub(r"\.experts\.[0-9]+\.", ".experts.*.", found.name)
        return [template.replace("*", str(expert)) for expert in range(experts) if expert not in found.names]
    if found.form in (Form.THIRDS, Form.COPIES):
        return [f"the {'qkv'[part]} that goes with {found.name}" for part in range(3) if part not in found.names]
    return []


def check_values(groups: Iterable[Group], target: Layout, values: Callable[[str], list[float]]) -> None:
    """Refuses the conversions whose soundness depends on what some small tensors hold."""
    scales, loras, twins = [], [], []
    for found in groups:
        if found.twin and values(found.twin) != values(found.name):
            twins.append(f"{found.name} and {found.twin}")
        if ".layer_scale" in found.family and not target.holds(found.family):
            scales += [found.name] if set(values(found.name)) - {1.0} else []
        elif found.form is Form.COPIES and (place := target.place(found.family)) and place.form is Form.WHOLE:
            first, *others = map(values, found.names.values())
            loras += [found.name] if any(other != first for other in others) else []
    refuse(twins, "tensor", "stored under two names with different values")
    refuse(scales, "layer scale", f"other than 1, which the {target.name} layout's tower would ignore")
    refuse(loras, "LoRA", "with q, k and v trained apart, which cannot be fused", "merge it into the weights first.")
