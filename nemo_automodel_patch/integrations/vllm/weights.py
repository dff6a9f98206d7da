"""Accounts for every encoder tensor that vLLM's `load_weights` is given. It skips names that it does not know."""

import importlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import CheckpointError, count, printable, warn_once
from ...insertion.digests import row_sums
from ...readback import read
from .engine import MODEL

LEDGER = "_nemo_automodel_patch_ledger"
_LOADERS = ("vision_model", "sound_encoder")  # the parts with a `load_weights`, which returns what it has filled

_ENCODER = re.compile(r"(model\.)?[^.]*(vision|visual|radio|mlp1|project|sound|audio)")
# vLLM takes the first three from the config, and has no place for these biases if the config has none.
_OPTIONAL = re.compile(r"input_conditioner\.|summary_idxs$|feature_extractor\.|\.conv\.\w+_conv\d?\.bias$|_tracked$")
_SCALE = re.compile(r"\.(\d+)\.(?:ls|layer_scale)([12])(?:\.\w+)?$")
_NORM = re.compile(r"(?:vision_projector\.)?vision_final_layernorm\.(weight|bias)")
_THIRD = re.compile(r"\.(?:([qkv])_proj|(q)uery|(k)ey|(v)alue)\.")  # of the tower's fused q, k and v
_VIDEO = re.compile(r"video_embedder|video_patch_projection")

Weights = Iterable[tuple[str, Tensor]]


def install(module: ModuleType, edits: Edits) -> None:
    def load(call: Call) -> Any:
        model = call["self"]
        media = model.model_config.multimodal_config
        if not any(map(media.get_limit_per_prompt, ("image", "video", "audio"))):  # it has no encoders then
            return call()
        if LEDGER not in vars(model):
            setattr(model, LEDGER, Ledger(model, edits))
        with getattr(model, LEDGER).loading(call["weights"]) as call["weights"]:
            return call()

    def finish(call: Call) -> Any:
        if hasattr(call["model"], LEDGER):
            getattr(call["model"], LEDGER).settle()
        return call()

    wrap(edits, required(module, MODEL), "load_weights", load, "self weights")
    loader = importlib.import_module("vllm.model_executor.model_loader.utils")
    wrap(edits, loader, "process_weights_after_loading", finish, "model")


class Ledger:
    """What one model's encoders have been given since it was built.

    A refit takes several calls. It has ended when vLLM post-processes the weights, or at the latest when an encoder
    runs. Layer scales and the final norm are kept here, because some releases drop or reset them.

    Attributes:
        changed: whether a tensor has come with new values since this was last set to False.
    """

    def __init__(self, model: Any, edits: Edits) -> None:
        self._model, self._settled, self.changed = model, True, False
        self._filled: set[str] = set()  # the model's own names
        self._thirds: dict[str, set[str]] = {}
        self._taken: set[str] = set()  # the names that the parts' loaders took in this call
        self._digests: dict[str, bytes] = {}
        self._scales: dict[tuple[str, ...], Tensor] = {}
        self._norm: dict[str, Tensor] = {}
        self._parts = {name: part for name in _LOADERS if (part := getattr(model, name, None)) is not None}
        self._unsound = ""  # why the sound encoder must not run
        hooks = [part.register_forward_pre_hook(partial(self._before, name)) for name, part in self._parts.items()]
        hooks.append(model.vision_model.register_forward_hook(self._apply_norm))
        for hook in hooks:
            edits.on_undo(hook.remove)

    @contextmanager
    def loading(self, weights: Weights) -> Iterator[Weights]:
        """Yields the weights for one call of vLLM's loader. Raises `CheckpointError` if that call drops any."""
        sums: dict[str, Tensor] = {}
        self._settled, self._taken = False, set()
        for name, part in self._parts.items():
            vars(part)["load_weights"] = partial(self._load_part, name, part.load_weights)
        try:
            yield self._sorted(weights, sums)
        finally:
            for part in self._parts.values():
                del vars(part)["load_weights"]
        digests = {name: rows.tobytes() for name, rows in read(sums).items()}
        self.changed |= not digests.items() <= self._digests.items()
        self._digests |= digests
        self._write_defaults()
        # A part's loader may get a name without its first word.
        dropped = [name for name in sums if not self._taken & {name, name.partition(".")[2]}]
        if dropped:
            raise CheckpointError(
                f"vLLM has no place for {count(len(dropped), 'encoder tensor')}, and would generate without: "
                f"{_some(dropped)}.\nFix: send the names of the released checkpoint, which "
                "`nemo-automodel-patch convert --to hf` writes, and give vLLM the learner's config."
            )

    def settle(self) -> None:
        """Ends a refit. Raises `CheckpointError` if the image encoder has some of its tensors, and not all."""
        if self._settled:
            return
        self._write_defaults()
        tensors, self._unsound = self._encoder_tensors(), ""
        needed = [name for name in tensors if not _is_optional(name)]
        needed += [f"vision_final_layernorm.{leaf}" for leaf in ("weight", "bias") if self._norm]
        for kind in ("image", "video", "sound"):
            names = [name for name in needed if _kind(name) == kind]
            missing = [name for name in names if name not in self._filled]
            if missing and missing == names:  # right for a job without such media, so no error
                warn_once(f"vLLM has been given no weights for its {kind} encoder. Do not send it any {kind}.")
            elif missing:
                message = (
                    f"vLLM's {kind} encoder was never given {len(missing)} of its {len(names)} tensors, and would "
                    f"generate with random ones: {_some(missing)}.\nFix: send the whole encoder in the first refit, "
                    "its frozen parts included, or start vLLM from the checkpoint instead of a dummy load."
                )
                if kind != "sound":
                    raise CheckpointError(message)
                self._unsound = message  # a job without sound is right as it is
        self._settled = True

    def _before(self, part: str, *_: object) -> None:
        self.settle()
        if part == "sound_encoder" and self._unsound:
            raise CheckpointError(self._unsound)

    def _encoder_tensors(self) -> dict[str, Tensor]:
        parts = self._parts | {"mlp1": self._model.mlp1}
        return {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}

    def _sorted(self, weights: Weights, sums: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Keeps what is ours to load, and passes the rest on one by one: a sender may reuse its buffer."""
        own = self._encoder_tensors()
        scales = {found.groups() for found in map(_SCALE.search, own) if found}
        for name, tensor in weights:
            if not _ENCODER.match(name) or _OPTIONAL.search(name):
                yield name, tensor
                continue
            sums[name] = row_sums(tensor)
            scale, norm = _SCALE.search(name), _NORM.fullmatch(name)
            if scale and scale.groups() in scales:
                self._scales[scale.groups()] = tensor.detach().clone()
            elif norm:
                self._norm[norm[1]] = tensor.detach().to(own["mlp1.0.weight"].dtype, copy=True)
                self._filled.add(f"vision_final_layernorm.{norm[1]}")
            elif not name.startswith("mlp1"):
                yield name, tensor
                continue
            elif name in own:
                self._filled.add(name)
                yield name, tensor
            else:
                continue
            self._taken.add(name)

    def _load_part(self, part: str, load: Callable[[Weights], set[str]], weights: Weights) -> set[str]:
        weights = list(weights)
        result = load(weights)
        needed = [each for each in weights if not _is_optional(each[0])]
        filled = {name for name in result if not _is_optional(name)}
        if len(filled) == len(needed) and not (part == "vision_model" and any(_THIRD.search(n) for n, _ in needed)):
            self._taken |= {name for name, _ in needed}
            self._filled |= {f"{part}.{name}" for name in filled}
            return result
        for name, tensor in needed:  # once more, one at a time, to see where each goes
            for target in (f"{part}.{each}" for each in load([(name, tensor)]) if not _is_optional(each)):
                self._taken.add(name)
                third = _THIRD.search(name) if ".qkv." in target else None
                self._thirds.setdefault(target, set()).update(filter(None, third.groups()) if third else "qkv")
                if len(self._thirds[target]) == 3:
                    self._filled.add(target)
        return result

    def _write_defaults(self) -> None:
        """Released checkpoints hold no layer scales, so after a dummy load they would stay random."""
        for name, parameter in self._model.vision_model.named_parameters():
            if scale := _SCALE.search(name):
                parameter.data[:] = self._scales.get(scale.groups(), 1.0)
        norm: nn.Module | None = getattr(self._model, "vision_final_layernorm", None)
        for leaf, parameter in norm.named_parameters() if norm is not None else ():
            parameter.data[:] = self._norm.get(leaf, float(leaf == "weight"))

    def _apply_norm(self, tower: nn.Module, arguments: Any, output: tuple[Tensor, Tensor]) -> Any:
        """Super 3.5's LayerNorm, on releases that lack it, computed as the later ones do."""
        if not self._norm or getattr(self._model, "vision_final_layernorm", None) is not None:
            return None
        summary, features = output
        features = features.bfloat16()
        weight, bias = (self._norm[leaf].to(features) for leaf in ("weight", "bias"))
        epsilon = getattr(self._model.config.vision_config, "layer_norm_eps", 1e-6)
        return summary, torch.layer_norm(features, weight.shape, weight, bias, epsilon)


def _is_optional(name: str) -> bool:
    return bool(_OPTIONAL.search(name) or _SCALE.search(name))


def _kind(name: str) -> str:
    return "sound" if name.startswith("sound") else "video" if _VIDEO.search(name) else "image"


def _some(names: list[str]) -> str:
    return ", ".join(map(printable, names[:4])) + ", ..." * (len(names) > 4)
