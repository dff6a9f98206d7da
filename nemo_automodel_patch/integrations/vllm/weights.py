"""Makes sure that vLLM's encoders hold what a load or a refit gave them.

vLLM skips names that it does not know, and a tensor that it accepts may still never reach its parameter.
"""

import importlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import CheckpointError, count, printable, warn_once
from .engine import MODEL, vllm_class
from .weight_values import Digest, digests, own_share, pieces

LEDGER = "_nemo_automodel_patch_ledger"
_LOADERS = ("vision_model", "sound_encoder")  # the parts with a `load_weights`, which returns what it has filled
_NEEDS = {"image": ("image",), "video": ("image", "video"), "audio": ("sound",)}  # by vLLM's name for a modality

_ENCODER = re.compile(r"(model\.)?[^.]*(vision|visual|radio|mlp1|project|sound|audio)")
# vLLM takes the first three from the config, and has no place for these biases if the config has none.
_OPTIONAL = re.compile(r"input_conditioner\.|summary_idxs$|feature_extractor\.|\.conv\.\w+_conv\d?\.bias$|_tracked$")
_SCALE = re.compile(r"\.(\d+)\.(?:ls|layer_scale)([12])(?:\.\w+)?$")
_NORM = re.compile(r"(?:vision_projector\.)?vision_final_layernorm\.(weight|bias)")
_VIDEO = re.compile(r"video_embedder|video_patch_projection")

Weights = Iterable[tuple[str, Tensor]]


def install(module: ModuleType, edits: Edits) -> None:
    model_class = required(module, MODEL)

    def ledger_of(model: Any, *, loaded: bool) -> Ledger | None:
        media = model.model_config.multimodal_config if isinstance(model, model_class) else None
        if media is None or not any(map(media.get_limit_per_prompt, _NEEDS)):  # it has no encoders then
            return None
        if LEDGER not in vars(model) or not getattr(model, LEDGER).edits.active:
            setattr(model, LEDGER, Ledger(model, edits, loaded=loaded))
        return getattr(model, LEDGER)

    def load(call: Call) -> Any:
        if (ledger := ledger_of(call["self"], loaded=False)) is None:
            return call()
        with ledger.loading(call["weights"]) as call["weights"]:
            return call()

    def load_dummy(call: Call) -> Any:
        ledger_of(call["model"], loaded=False)
        return call()

    def finish(call: Call) -> Any:
        result = call()
        # A model that has no ledger yet was filled by a loader that goes around `load_weights`.
        if ledger := ledger_of(call["model"], loaded=True):
            ledger.end_refit()
        return result

    loaders = "model_executor.model_loader"
    wrap(edits, model_class, "load_weights", load, "self weights", report=load)
    dummy_loader = vllm_class(f"{loaders}.dummy_loader", "DummyModelLoader")
    wrap(edits, dummy_loader, "load_weights", load_dummy, "model", report=load_dummy)
    for home, name in (("utils", "process_weights_after_loading"), ("reload", "finalize_layerwise_processing")):
        wrap(edits, importlib.import_module(f"vllm.{loaders}.{home}"), name, finish, "model", report=finish)


class Ledger:
    """Which of one model's encoder tensors hold a trainer's or a checkpoint's values.

    A refit may take several calls of `load_weights`. Each notes the values that the tensors should get, and `end_refit`
    compares those with the values that they have. Layer scales and the final norm are kept here and written by us,
    because some releases drop or reset them. In report mode nothing is written, and what would be is counted.

    Attributes:
        faults: by vLLM's name for a modality, why its encoder must not run.
        outdated: whether features that were computed before the last `report` must not be used again.
    """

    def __init__(self, model: Any, edits: Edits, *, loaded: bool) -> None:
        self._model, self.edits, self.faults, self.outdated = model, edits, dict[str, str](), False
        self._parts = {name: part for name in _LOADERS if (part := getattr(model, name, None)) is not None}
        # Listed once, because a layerwise reload on 0.25.1 adds buffers that no checkpoint holds to the state dict.
        self._names = set(self._state())
        self._scale_names = {found.groups(): name for name in self._names if (found := _SCALE.search(name))}
        self._scales: dict[tuple[str, ...], Tensor] = {}
        self._norm: dict[str, Tensor] = {}
        self._targets: dict[str, list[str]] = {}  # where a part's loader put each name; empty if it took none
        # The rest go by the names of `_pieces`.
        self._held: dict[str, Digest] = {}  # when the values were last read
        self._sent: dict[str, Digest | None] = {}  # since then; None if the values cannot be predicted
        self._cleared: set[str] = set()  # since then, by a layerwise reload of their layer
        self._filled, self._wrong = set(self._pieces() if loaded else ()), set[str]()
        self._rerouted: set[str] = set()  # in report mode, those that we would have loaded in vLLM's place
        self._has_loaded = False
        edits.on_undo(model.vision_model.register_forward_hook(self._apply_norm).remove)

    @contextmanager
    def loading(self, weights: Weights) -> Iterator[Weights]:
        """Yields the weights for one call of vLLM's loader. Raises `CheckpointError` if that call drops any."""
        passed_on: list[str] = []
        self._has_loaded = True
        for name, part in self._parts.items():
            vars(part)["load_weights"] = partial(self._load_part, name, part.load_weights)
        try:
            yield self._sorted(weights, passed_on)
        finally:
            for part in self._parts.values():
                del vars(part)["load_weights"]
        # A part's loader may get a name without its first word.
        dropped = [name for name in passed_on if not any(map(self._targets.get, (name, name.partition(".")[2])))]
        if dropped:
            raise CheckpointError(
                f"vLLM has no place for {count(len(dropped), 'encoder tensor')}, and would generate without: "
                f"{_some(dropped)}.\nFix: send the names of the released checkpoint, which "
                "`nemo-automodel-patch convert --to hf` writes, and give vLLM the learner's config."
            )

    def end_refit(self) -> None:
        """Judges the tensors by their values. Raises `CheckpointError` if a part of the vision encoder is not right.

        An encoder that was left out whole, and any fault of the sound encoder, is no error: a job may never need it.
        """
        self._read_values()
        for kind in ("image", "video", "sound"):
            needed, lacking = self._needed(kind)
            if lacking and lacking == needed and not self._wrong & set(needed):
                outcome = "answer with random ones for" if settings.reporting() else "refuse"
                warn_once(f"vLLM has been given no weights for its {kind} encoder, so it will {outcome} any {kind}.")
            elif lacking and kind != "sound":
                raise CheckpointError(self._fault(kind))

    def report(self) -> tuple[bool, dict[str, str]]:
        """`outdated`, which it then clears, and `faults`. It reads no memory unless a refit has just written to it."""
        if self._sent:  # a refit that has not ended, or never says so
            self._read_values()
        outdated, self.outdated = self.outdated, False
        return outdated, self.faults

    def _read_values(self) -> None:
        self._write_defaults()
        tensors = self._pieces()
        if any(tensor.is_meta for tensor in tensors.values()):  # a layerwise reload is under way
            return
        held = digests(tensors)
        for name, digest in held.items():
            if name in self._sent:
                is_right = not ((sent := self._sent[name]) and sent.contradicts(digest))
                if not is_right and name in self._rerouted:
                    reporting.would("repair", "tensor", "layerwise-reload", f"vLLM did not load {name}")
                    is_right = True
            elif digest != self._held.get(name, digest):  # some transports write straight into the parameters
                is_right = name not in self._cleared
            else:
                continue
            (self._filled.add if is_right else self._filled.discard)(name)
            (self._wrong.add if name in self._sent and not is_right else self._wrong.discard)(name)
        self.outdated |= bool(self._held) and held != self._held
        self._held, self._sent, self._cleared, self._rerouted = held, {}, set(), set()
        faults = {modality: next(filter(None, map(self._fault, kinds)), "") for modality, kinds in _NEEDS.items()}
        self.faults = {modality: why for modality, why in faults.items() if why}

    def _needed(self, kind: str) -> tuple[list[str], list[str]]:
        """The tensors of one encoder, and those of them that are not filled. Before any load, nothing is expected."""
        names = [*self._held, *(f"vision_final_layernorm.{leaf}" for leaf in ("weight", "bias") if self._norm)]
        needed = [name for name in dict.fromkeys(names) if _kind(name) == kind and not _is_optional(name)]
        return needed, [name for name in needed if name not in self._filled and self._has_loaded]

    def _fault(self, kind: str) -> str:
        needed, lacking = self._needed(kind)
        if wrong := [name for name in lacking if name in self._wrong]:
            return (
                f"vLLM accepted {count(len(wrong), 'tensor')} for its {kind} encoder, but holds other values: "
                f"{_some(wrong)}.\nFix: refit in another way, such as by `load_weights` without a layerwise reload, or "
                "use a supported release of vLLM."
            )
        if lacking:
            return (
                f"vLLM's {kind} encoder was never given {len(lacking)} of its {len(needed)} tensors, and would "
                f"generate with random ones: {_some(lacking)}.\nFix: send the whole encoder, its frozen parts and "
                "buffers included, in the first refit after a dummy load and in every layerwise reload."
            )
        return ""

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._state().items() if name in self._names}

    def _state(self) -> dict[str, Tensor]:
        parts = self._parts | {"mlp1": self._model.mlp1}
        states = {name: part.state_dict(keep_vars=True) for name, part in parts.items()}
        return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    def _pieces(self) -> dict[str, Tensor]:
        own = {name: piece for whole in self._tensors().items() for name, piece in pieces(*whole).items()}
        return own | {f"vision_final_layernorm.{leaf}": tensor for leaf, tensor in self._norm.items()}

    def _sorted(self, weights: Weights, passed_on: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Keeps what is ours to load, and passes the rest on one by one: a sender may reuse its buffer."""
        own: dict[str, Tensor] = {}
        for name, tensor in weights:
            kept = False
            with reporting.guard("load_weights"):
                own = own or self._tensors()
                if _ENCODER.match(name) and not _OPTIONAL.search(name):
                    kept = self._keeps(name, tensor, own, passed_on)
            if not kept or settings.reporting():
                yield name, tensor

    def _keeps(self, name: str, tensor: Tensor, own: dict[str, Tensor], passed_on: list[str]) -> bool:
        """Notes one encoder tensor, and returns whether vLLM's loader must not get it."""
        scale, norm = _SCALE.search(name), _NORM.fullmatch(name)
        if scale and scale.groups() in self._scale_names:
            self._scales[scale.groups()] = tensor.detach().clone()
            self._sent[self._scale_names[scale.groups()]] = None
        elif norm:
            self._norm[norm[1]] = tensor.detach().to(own["mlp1.0.weight"].dtype, copy=True)
            self._sent[f"vision_final_layernorm.{norm[1]}"] = None
        elif name.startswith("mlp1") and name in own:
            self._expect([(name, name, tensor)], own)
            if not own[name].is_meta:
                return False
            if settings.reporting():
                self._rerouted.add(name)
            else:  # before 0.36, vLLM's loader writes nowhere during a layerwise reload
                own[name].weight_loader(own[name], tensor.detach().clone())  # type: ignore[attr-defined]
        else:
            passed_on.append(name)
            return name.startswith("mlp1")  # vLLM would raise a bare KeyError
        return True

    def _load_part(self, part: str, load: Callable[[Weights], set[str]], weights: Weights) -> set[str]:
        """Loads a name that is new by itself, to see where it goes, and all the others in one call."""
        own, weights = self._tensors(), list(weights)
        loaded = set(load([each for each in weights if each[0] in self._targets]))
        for name, tensor in (each for each in weights if each[0] not in self._targets):
            loaded |= (taken := set(load([(name, tensor)])))
            self._targets[name] = [f"{part}.{each}" for each in taken if not _is_optional(each)]
        with reporting.guard("load_weights"):
            self._expect([(target, name, tensor) for name, tensor in weights for target in self._targets[name]], own)
        return loaded

    def _expect(self, loads: list[tuple[str, str, Tensor]], own: dict[str, Tensor]) -> None:
        """Notes (the model's name, the sender's name, the tensor) for each load. `own` is from before those loads."""
        shares: dict[str, Tensor | None] = {}
        for target, name, tensor in (each for each in loads if each[0] in own):
            held = pieces(target, own[target])
            shares |= {key: own_share(piece, held[key]) for key, piece in pieces(target, tensor, name).items()}
        predictable = {} if self._model.model_config.quantization else shares
        self._sent |= dict.fromkeys(shares) | digests({k: each for k, each in predictable.items() if each is not None})
        # A layerwise reload builds a layer's meta tensors anew, from only what it is sent.
        layers = {target.rpartition(".")[0] for target, _, _ in loads}
        for name, tensor in own.items():
            if tensor.is_meta and name.rpartition(".")[0] in layers:
                self._cleared.update(pieces(name, tensor))

    def _write_defaults(self) -> None:
        """Released checkpoints hold no layer scales, so after a dummy load they would stay random."""
        for name, parameter in self._model.vision_model.named_parameters():
            if scale := _SCALE.search(name):
                self._write(name, parameter, self._scales.get(scale.groups(), 1.0), "layer-scale")
        norm: nn.Module | None = getattr(self._model, "vision_final_layernorm", None)
        for leaf, parameter in norm.named_parameters() if norm is not None else ():
            self._write(leaf, parameter, self._norm.get(leaf, float(leaf == "weight")), "final-norm")
        if norm is None and self._norm and settings.reporting():
            reporting.would("repair", "tensor", "final-norm", "this vLLM has no final norm for Super 3.5's tower", 2)

    def _write(self, name: str, parameter: Tensor, value: Tensor | float, cause: str) -> None:
        if not settings.reporting():
            parameter.data[:] = value
        elif self._has_loaded and not parameter.is_meta and (parameter != torch.as_tensor(value).to(parameter)).any():
            reporting.would("repair", "tensor", cause, f"vLLM's {name} does not hold the checkpoint's values")

    def _apply_norm(self, tower: nn.Module, arguments: Any, output: tuple[Tensor, Tensor]) -> Any:
        """Applies Super 3.5's LayerNorm to the tower's output, on releases of vLLM that lack it."""
        if len(self._norm) < 2 or settings.reporting() or getattr(self._model, "vision_final_layernorm", None):
            return None
        summary, features = output
        weight, bias = (self._norm[leaf].to(features) for leaf in ("weight", "bias"))
        epsilon = getattr(self._model.config.vision_config, "layer_norm_eps", 1e-6)
        return summary, torch.layer_norm(features, weight.shape, weight, bias, epsilon)


def _is_optional(name: str) -> bool:
    return bool(_OPTIONAL.search(name) or _SCALE.search(name))


def _kind(name: str) -> str:
    return "sound" if name.startswith("sound") else "video" if _VIDEO.search(name) else "image"


def _some(names: list[str]) -> str:
    return ", ".join(map(printable, names[:4])) + ", ..." * (len(names) > 4)
