"""Plans a conversion: which slices of which stored tensors make each output. It serves files and state dicts alike."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..errors import CheckpointError, printable, raise_faults
from . import layouts
from .catalogue import OLD_EMBEDDING, SPELLINGS, layer_number
from .layouts import HF, Form, Layout

STACKS = (Form.STACKED, Form.TRANSPOSED)
FLOATS = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}
UNQUANTISED = "convert the BF16 checkpoint instead; the trainers' layouts have no place for scales."
_QUANTISED = re.compile(r"\.(?:\w+_scale(?:_2|_inv)?|weight_packed|qweight|qzeros|scales|absmax|_?amax|SCB)$")


class Described(Protocol):
    """Anything with a shape and a dtype: a tensor, or an entry of a file's header."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> Any: ...


@dataclass
class Group:
    """The stored tensors of one pattern, such as every expert's `up_proj` in a layer. `shape` is one HF tensor's."""

    pattern: str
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
    """A slice of the stored tensor named `source`: its `rows`, or all of it, transposed if `flip`."""

    source: str
    rows: int | slice | None = None
    flip: bool = False


class Output(NamedTuple):
    """One converted tensor: `pieces` laid end to end in `shape`. If it is set `aside`, it has its HF name."""

    name: str
    shape: tuple[int, ...]
    pieces: list[Piece]
    aside: bool
    repeat: bool = False  # an earlier output has the same bytes


def detect(names: Collection[str], candidates: Sequence[Layout] = layouts.ALL) -> Layout:
    """Returns the first layout that knows every name, or raises `CheckpointError` with the unknown ones."""
    for layout in candidates:
        if all(layout.parse(name) for name in names):
            return layout
    raise_faults(
        [name for name in names if _QUANTISED.search(name)], "tensor", "of a quantised checkpoint", UNQUANTISED
    )
    strangers = {layout: [name for name in names if not layout.parse(name)] for layout in candidates}
    nearest = min(candidates, key=lambda layout: len(strangers[layout]))
    if len(strangers[nearest]) == len(names) > 1:
        raise CheckpointError(
            f"these are not Nemotron Omni weights: none of the {len(names)} names is known, "
            f"such as {printable(strangers[nearest][0])}"
        )
    raise_faults(strangers[nearest], "key", f"unknown to the {nearest.name} layout")
    return nearest


def group(tensors: Mapping[str, Described], layout: Layout | None = None) -> list[Group]:
    """Groups tensors by pattern, in order: those outside the language model's layers, each layer, the MTP head."""
    layout = detect(tensors, layouts.ALL if layout is None else [layout])
    groups: dict[str, Group] = {}
    for name in tensors:
        key = layout.parse(name)
        assert key is not None
        found = groups.get(key.pattern) or groups.setdefault(key.pattern, Group(key.pattern, key.form))
        if key.part not in found.names and key.form is found.form:
            found.names[key.part] = name
        elif {name, found.name} & SPELLINGS.keys() and not found.twin:
            found.twin = name
        else:
            raise CheckpointError(f"{name} and {found.names.get(key.part, found.name)} are two names for one tensor")
    faults = [fault for found in groups.values() for fault in _measure(found, tensors)]
    raise_faults(faults, "tensor", "of the wrong shape or dtype")
    return in_order(groups.values())


def in_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda found: _order(found.pattern))


def _measure(found: Group, tensors: Mapping[str, Described]) -> list[str]:
    """Fills in a group's shape, dtype and number of experts, and describes each tensor that disagrees with them."""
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


def _order(pattern: str) -> tuple[int, int, str]:
    stage = 1 if "language_model.backbone.layers." in pattern else 2 if "language_model.mtp." in pattern else 0
    number = layer_number(pattern)
    return stage, -1 if number is None else number, pattern


def spellings(names: Iterable[str]) -> list[str]:
    """Returns the `names` that are not the released spelling, and the released name too where both are given."""
    given = set(names)
    odd = SPELLINGS.keys() & given
    return sorted(odd | {SPELLINGS[name] for name in odd} & given)


def servable(names: Iterable[str]) -> list[str]:
    """Returns the `spellings` among `names` that may be passed on. vLLM stops at the embedding's other name."""
    return spellings(name for name in names if name != OLD_EMBEDDING)


def outputs(groups: Iterable[Group], target: Layout, like: Iterable[str] = ()) -> list[Output]:
    """Plans each tensor of the `target` layout. HF names are spelled as in `like`, or else as released."""
    spelled: dict[str, list[str]] = {}
    for name in spellings(like):
        spelled.setdefault(SPELLINGS.get(name, name), []).append(name)
    planned = []
    for found in groups:
        aside = not target.holds(found.pattern)
        layout = HF if aside else target
        place = layout.place(found.pattern)
        assert place is not None, found.pattern
        templates = spelled.get(place.name, [place.name]) if layout is HF else [place.name]
        for part, shape, pieces in _arrange(found, place.form):
            label = str(part) if place.form is Form.EXPERTS or part is None else layout.qkv[part]
            for template in templates:
                repeat = template != templates[0] or (place.form is Form.COPIES and bool(part))
                planned.append(Output(template.replace("*", label), shape, pieces, aside, repeat))
    return planned


def _arrange(found: Group, form: Form) -> list[tuple[int | None, tuple[int, ...], list[Piece]]]:
    """Returns the part number, shape and pieces of each tensor that the group becomes in `form`."""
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
    raise_faults(absent_parts(found, found.experts), "tensor", "missing")
    return [Piece(name, flip=flip) for name in found.names.values()]


def absent_parts(found: Group, experts: int) -> list[str]:
    """Names the experts, or those of q, k and v, that the group lacks."""
    if found.form is Form.EXPERTS:
        template = re.sub(r"\.experts\.[0-9]+\.", ".experts.*.", found.name)
        return [template.replace("*", str(expert)) for expert in range(experts) if expert not in found.names]
    if found.form in (Form.THIRDS, Form.COPIES):
        return [f"the {'qkv'[part]} that goes with {found.name}" for part in range(3) if part not in found.names]
    return []


def check_values(groups: Iterable[Group], target: Layout, values: Callable[[str], list[float]]) -> None:
    """Raises if converting would lose values: of unequal copies, of layer scales, or of unfusable LoRAs."""
    scales, loras, twins = [], [], []
    for found in groups:
        if found.twin and values(found.twin) != values(found.name):
            twins.append(f"{found.name} and {found.twin}")
        if ".layer_scale" in found.pattern and not target.holds(found.pattern):
            scales += [found.name] if set(values(found.name)) - {1.0} else []
        elif found.form is Form.COPIES and (place := target.place(found.pattern)) and place.form is Form.WHOLE:
            first, *others = map(values, found.names.values())
            loras += [found.name] if any(other != first for other in others) else []
    raise_faults(twins, "tensor", "stored under two names with different values")
    raise_faults(scales, "layer scale", f"other than 1, which the {target.name} layout's tower would ignore")
    raise_faults(
        loras, "LoRA", "with q, k and v trained apart, which cannot be fused", "merge it into the weights first."
    )
