"""Patches AutoModel 0.7's Omni state-dict adapter for vision towers that store q, k and v as three tensors.

Stock exports the three one at a time, under names that no generator loads. It also loads only the names of the
checkpoint's remote code, which leaves the attention of transformers' own RADIO randomly initialised.
"""

import inspect
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call, required, wrap
from ...checkpoint import installed, layouts, plan
from ...checkpoint.catalogue import is_lora
from ...checkpoint.layouts import HF, Form, Key, Layout
from ...checkpoint.state import rearrange, unwrapped
from ...errors import CheckpointError

_SPLIT = "vision_uses_native_radio"
_REMOTE, _TRANSFORMERS = (layouts.automodel(tower=tower, fp32_holder=True) for tower in ("remote", "transformers"))


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "NemotronOmniStateDictAdapter")
    if _SPLIT not in inspect.signature(cls).parameters:
        raise NotNeeded("this AutoModel knows only the legacy tower, whose q, k and v are fused")
    wrap(edits, cls, "from_hf", _load, "self")
    wrap(edits, cls, "to_hf", _export, "self state_dict")
    wrap(edits, cls, "convert_single_tensor_to_hf", _export_fused, "self fqn tensor")


def _load(call: Call) -> dict[str, Any]:
    adapter = call["self"]
    return _renamed(call(), _REMOTE, _tower_of(adapter.config)) if getattr(adapter, _SPLIT, False) else call()


def _export(call: Call) -> dict[str, Any]:
    if getattr(call["self"], _SPLIT, False):
        _renamed(call["state_dict"], _TRANSFORMERS, _REMOTE)
    return call()


def _export_fused(call: Call) -> list[tuple[str, Any]]:
    adapter, name, tensor = call["self"], unwrapped(call["fqn"]), call["tensor"]
    key = getattr(adapter, _SPLIT, False) and (_tower_key(name, _REMOTE) or _tower_key(name, _TRANSFORMERS))
    if not key:
        return call()
    ready = _collect(adapter, key, name, tensor) if key.form is Form.THIRDS else {name: tensor}
    exclude = call.get("exclude_key_regex")
    converted, _ = rearrange(ready, plan.group(ready), HF)
    return [pair for pair in converted.items() if not (exclude and re.match(exclude, pair[0]))]


def _tower_key(name: str, layout: Layout) -> Key | None:
    """Parses a tower weight's name. A LoRA gives None: AutoModel saves and loads it under the tower's own names."""
    return layout.parse(name) if name.startswith("vision_model.") and not is_lora(name) else None


def _renamed(state_dict: dict[str, Any], source: Layout, target: Layout) -> dict[str, Any]:
    """Renames the tower's attention in place, because AutoModel's adapter empties its input to save memory."""
    for name in list(state_dict):
        key = _tower_key(name, source) if ".attention." in name else None
        if key and (place := target.place(key.pattern)):
            state_dict[place.name.replace("*", target.qkv[key.part or 0])] = state_dict.pop(name)
    return state_dict


def _collect(adapter: Any, key: Key, name: str, tensor: Any) -> dict[str, Any]:
    """Holds back q, k and v, and returns the three once all have come, in any order."""
    waiting = vars(adapter).setdefault("_patch_unfused", {})
    parts = waiting.setdefault(key.pattern, {})
    if name in parts:
        waiting.clear()  # so that the next whole pass starts clean
        raise CheckpointError(
            f"{name} was exported twice before the rest of its q, k and v, so {key.pattern} was never sent.\n"
            "Fix: export all three in every refit."
        )
    parts[name] = tensor.detach().clone()  # the caller may reuse its buffer
    return waiting.pop(key.pattern) if len(parts) == 3 else {}


def _tower_of(config: Any) -> Layout:
    """Returns the layout of the tower that AutoModel builds for `config`. The adapter never sees the model."""
    from transformers.utils import cached_file

    try:
        own = cached_file(config.name_or_path, installed.TOWER_CODE, local_files_only=True)
    except (AttributeError, OSError, ValueError):
        own = None
    code = installed.read_code(Path(own)) if own else ""
    if not code and type(getattr(config, "vision_config", None)).__module__.startswith("transformers.models.radio."):
        code = installed.transformers_tower_code()
    return _TRANSFORMERS if installed.tower_in(code) == "transformers" else _REMOTE
