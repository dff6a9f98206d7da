"""Mends AutoModel 0.7's Omni state-dict adapter for the towers that keep q, k and v apart.

It exports them one at a time under names that no generator loads. And it knows only the names of the checkpoint's
remote code, so the attention of transformers' own RADIO stays as it was initialised.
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
    """LoRAs are left to AutoModel, which saves and loads them under the tower's own names."""
    return layout.parse(name) if name.startswith("vision_model.") and not is_lora(name) else None


def _renamed(state_dict: dict[str, Any], source: Layout, target: Layout) -> dict[str, Any]:
    """In place, because AutoModel's adapter empties the dict that it is given to keep memory down."""
    for name in list(state_dict):
        key = _tower_key(name, source) if ".attention." in name else None
        if key and (place := target.place(key.family)):
            state_dict[place.name.replace("*", target.qkv[key.part or 0])] = state_dict.pop(name)
    return state_dict


def _collect(adapter: Any, key: Key, name: str, tensor: Any) -> dict[str, Any]:
    """Holds back q, k and v until all three have come, in any order."""
    waiting = vars(adapter).setdefault("_patch_unfused", {})
    parts = waiting.setdefault(key.family, {})
    if name in parts:
        waiting.clear()  # so that the next whole pass starts clean
        raise CheckpointError(
            f"{name} was exported twice before the rest of its q, k and v, so {key.family} was never sent.\n"
            "Fix: export all three in every refit."
        )
    parts[name] = tensor.detach().clone()  # the caller may reuse its buffer
    return waiting.pop(key.family) if len(parts) == 3 else {}


def _tower_of(config: Any) -> Layout:
    """The adapter never sees the model, so this follows the model's own search for its tower's class."""
    from transformers.utils import cached_file

    try:
        own = cached_file(config.name_or_path, installed.TOWER_CODE, local_files_only=True)
    except (AttributeError, OSError, ValueError):
        own = None
    code = Path(own).read_text(encoding="utf-8", errors="replace") if own else ""
    if not code and type(getattr(config, "vision_config", None)).__module__.startswith("transformers.models.radio."):
        code = installed.transformers_tower_code()
    return _TRANSFORMERS if installed.tower_in(code) == "transformers" else _REMOTE
