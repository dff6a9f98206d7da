"""Notes what a load, a refit or a sleep does to vLLM's encoders.

vLLM skips names that it does not know, and a tensor that it accepts may still never reach its parameter. So its loader
gets every tensor, nothing is raised meanwhile, and the parameters are judged by their values afterwards.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ... import reporting, settings
from ...activation.edits import Edits
from ...errors import CheckpointError
from .contents import UNUSED, Change, Contents, is_optional, no_place
from .supplies import NORM, NORM_TENSORS, Supplies
from .weight_values import digests, has_values, own_share, pieces

LEDGER = "_nemo_automodel_patch_ledger"  # on the model

_ENCODER = re.compile(r"(model\.)?[^.]*(vision|visual|radio|mlp1|project|sound|audio)")
_RELEASED = ("vision_model.radio_model.", "sound_encoder.", "sound_projection.")

Weights = Iterable[tuple[str, Tensor]]


class Ledger:
    """Follows one model's loads, and has its `Contents` judged when the parameters can be read.

    A refit may take several calls of `load_weights`. Each notes the values that the tensors should get, and `_settle`
    compares those with the values that they have.

    Attributes:
        faults: by vLLM's name for a modality, why its encoder must not run.
        outdated: whether features that were computed earlier must not be used again. Its reader clears it.
        has_failed: whether a call of `load_weights` has raised since the last refit that ended.
    """

    def __init__(self, model: Any, edits: Edits, *, loaded: bool) -> None:
        self._model, self.edits = model, edits
        self.faults: dict[str, str] = {}
        self.outdated = self.has_failed = False
        self._error: str | None = None
        self._is_asleep = self._was_discarded = False

        # These have a `load_weights`, which returns what it has filled.
        self._parts = {name: part for name in ("vision_model", "sound_encoder") if (part := getattr(model, name, None))}
        self._targets: dict[str, list[str]] = {}  # where a part's loader put each name; empty if it took none
        self._supplies = Supplies(model)
        # Listed once, because a layerwise reload on 0.25.1 adds buffers that no checkpoint holds to the state dict.
        self._names = set(self._state())
        # No released checkpoint holds layer scales. They keep their first values, which a dummy load would lose.
        self._supplies.adopt(self._tensors(), self._supplies.lasting)

        self._contents = Contents(self._pieces().keys() - NORM_TENSORS if loaded else set())
        self._is_disturbed = not loaded  # since the last `_settle`, by a sleep or any load, which may reset the scales
        self._is_unread = False  # whether that has concerned the encoders
        self._change = Change.WRITTEN
        if self._supplies.lends_norm:
            edits.on_undo(model.vision_model.register_forward_hook(self._apply_norm).remove)

    @contextmanager
    def loading(self, weights: Weights) -> Iterator[Weights]:
        """Yields the weights for one call of vLLM's loader, and notes them as they pass."""
        self._contents.has_loaded = self._is_disturbed = True
        if is_in_torch_dispatch_mode():  # which turns the loader's copies into sparse updates
            self._change = Change.PATCHED
            yield self._noted(weights, self._note_difference)
            return
        for name, part in self._parts.items():
            vars(part)["load_weights"] = partial(self._load_part, name, part.load_weights)
        try:
            yield self._noted(weights, self._note)
        except BaseException as error:
            unknown = [name for name in self._contents.strays if name.startswith("mlp1")]
            self.has_failed, self._contents.received, self._contents.strays = True, set(), {}
            if isinstance(error, KeyError) and unknown and not settings.reporting():  # vLLM's error gives no cause
                raise CheckpointError(no_place(unknown)) from error
            raise
        finally:
            for part in self._parts.values():
                del vars(part)["load_weights"]

    def end_refit(self) -> None:
        self._settle(reads=True)
        error = self._contents.end_refit(lends_norm=self._supplies.lends_norm)
        self._error = self._error or error
        self.faults, self.has_failed = self._contents.faults(), False

    def take_error(self) -> str | None:
        """Once for each refit: what was wrong with it, which may be "". None if no refit has ended since."""
        error, self._error = self._error, None
        return error

    def refresh(self, *, after_call: bool) -> None:
        """Takes in a refit that has not ended, or never says so. Otherwise it reads no memory."""
        may_be_restored = after_call and self._was_discarded and bool(self.faults)
        if not self._is_asleep and (self._is_disturbed or may_be_restored):
            self._settle(reads=self._is_unread or may_be_restored)

    def fall_asleep(self, *, discards: bool) -> None:
        self.refresh(after_call=False)
        self._is_asleep = True
        if discards:
            self._contents.has_loaded |= bool(self._contents.filled)  # a transport may go around `load_weights`
            self._change = Change.LOST
            self._is_disturbed = self._is_unread = self._was_discarded = True

    def wake_up(self) -> None:
        self._is_asleep = False
        self.refresh(after_call=False)

    def _noted(self, weights: Weights, note: Callable[[str, Tensor, dict[str, Tensor]], None]) -> Weights:
        """Passes the tensors on one by one, since a sender may reuse its buffer."""
        own: dict[str, Tensor] = {}
        for name, tensor in weights:
            with reporting.guard("load_weights"):
                if _ENCODER.match(name) and not UNUSED.search(name):
                    if not own:
                        own, self._is_unread = self._tensors(), True
                        if _is_reloading(own):
                            self._change = Change.LOST
                    note(name, tensor, own)
                    if not settings.reporting():  # vLLM 0.35 fails on timm's name for a scale, `ls1.gamma`
                        name = re.sub(r"(?<=\.ls[12])\.\w+$", "", name)
            yield name, tensor

    def _note(self, name: str, tensor: Tensor, own: dict[str, Tensor]) -> None:
        if not self._contents.received:
            self._contents.strays = {}
        self._contents.received.add(name)
        place = self._supplies.place_of(name)
        if place is None or place not in own or (place in self._supplies.lasting and tensor.shape != own[place].shape):
            # A stray, until a part's loader takes it. Other loaders show only by the values that they have taken one.
            self._contents.strays[name] = None
            if has_values(tensor) and not name.startswith(_RELEASED):
                self._contents.strays |= digests({name: tensor.to(self._model.llm_dtype)})
            return
        # In a layerwise reload, loaders lose what they copy into a plain layer, which is then on the meta device.
        layer = place.rpartition(".")[0]
        may_be_lost = own[place].is_meta and not hasattr(self._model.get_submodule(layer), "quant_method")
        if has_values(tensor) and tensor.shape == own[place].shape and (may_be_lost or place in self._supplies.lasting):
            self._supplies.want(place, tensor)
            self._contents.sent[place] = None
        elif place in self._supplies.lasting:
            self._note_difference(name, tensor, own)
        else:
            self._expect([(place, name, tensor)], own)

    def _note_difference(self, name: str, tensor: Tensor, own: dict[str, Tensor]) -> None:
        """Leaves a tensor to vLLM's loader, because its values are not the ones that the model should get."""
        place = self._supplies.place_of(name)
        if place is None or place not in self._supplies.lasting:
            return
        if has_values(tensor) and tensor.isnan().all():  # which stands for "unchanged"
            return
        self._supplies.forget(place)
        if place in NORM_TENSORS and self._supplies.lends_norm:
            self._contents.mark_wrong(place)

    def _load_part(self, part: str, load: Callable[[Weights], set[str]], weights: Weights) -> set[str]:
        """Loads each name that is new in a call of its own, to see where it goes."""
        weights = list(weights)
        needed = [pair for pair in weights if not is_optional(pair[0])]
        if not needed:
            return load(weights)
        own, loaded = self._tensors(), set[str]()
        known = [pair for pair in needed if pair[0] in self._targets]
        calls = [known] if known else []
        calls += [[pair] for pair in needed if pair[0] not in self._targets]
        # These go last and not alone: a loader may reset the scales that a call lacks, or warn if it takes nothing.
        calls[-1] = calls[-1] + [pair for pair in weights if is_optional(pair[0])]
        for call in calls:
            loaded |= (taken := set(load(call)))
            self._targets.setdefault(call[0][0], [f"{part}.{name}" for name in taken if not is_optional(name)])
        with reporting.guard("load_weights"):
            loads = [(target, name, tensor) for name, tensor in needed for target in self._targets[name]]
            for _, name, _ in loads:  # a part's loader may get a name without its first word
                self._contents.strays.pop(name, None)
                self._contents.strays.pop(f"{part}.{name}", None)
            self._expect(loads, own)
        return loaded

    def _expect(self, loads: list[tuple[str, str, Tensor]], own: dict[str, Tensor]) -> None:
        """Notes (the model's name, the sender's name, the tensor) for each load. `own` is from before those loads."""
        shares: dict[str, Tensor | None] = {}
        for target, name, tensor in loads:
            if target in own:
                held = pieces(target, own[target])
                shares |= {key: own_share(piece, held[key]) for key, piece in pieces(target, tensor, name).items()}
        self._contents.sent |= dict.fromkeys(shares)
        if not self._model.model_config.quantization:
            self._contents.sent |= digests({name: share for name, share in shares.items() if share is not None})

    def _settle(self, *, reads: bool) -> None:
        """Supplies what vLLM has dropped. Then, if it `reads`, it judges each tensor by its values."""
        tensors = self._tensors()
        if _is_reloading(tensors):
            return
        if self._is_disturbed:
            self._supplies.supply(tensors, counts=self._contents.has_loaded)
        else:
            self._supplies.adopt(tensors, self._supplies.lasting)
        if reads:
            self.outdated |= self._contents.judge(digests(self._pieces()), self._change, self._supplies.lasting)
        self._is_disturbed, self._is_unread, self._change = False, False, Change.WRITTEN
        self.faults = self._contents.faults()

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, part in (self._parts | {"mlp1": self._model.mlp1, NORM: self._supplies.norm}).items():
            state |= part.state_dict(prefix=f"{name}.", keep_vars=True)
        return state

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._state().items() if name in self._names}

    def _pieces(self) -> dict[str, Tensor]:
        return {name: piece for whole in self._tensors().items() for name, piece in pieces(*whole).items()}

    def _apply_norm(self, tower: nn.Module, arguments: object, output: tuple[Tensor, Tensor]) -> object:
        """Applies Super 3.5's LayerNorm to the tower's output, on releases of vLLM that lack it."""
        if settings.reporting() or not self._contents.has_norm():
            return None
        summary, features = output
        return summary, self._supplies.normalise(features)


def _is_reloading(tensors: dict[str, Tensor]) -> bool:
    """Whether a layerwise reload is under way."""
    return any(tensor.is_meta for tensor in tensors.values())
