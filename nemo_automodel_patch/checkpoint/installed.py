"""Which variant of the `automodel` layout the installed AutoModel would build for a checkpoint.

It reads source files as text: importing AutoModel takes more memory than a conversion, and a checkpoint's own code
must not run.
"""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import settings
from . import layouts
from .layouts import Layout, Tower

TOWER_CODE = "modeling_radio.py"


def layout_named(name: str, folder: Path | None = None, config: Mapping[str, Any] | None = None) -> Layout:
    """Takes "hf", "prime", "automodel" or "automodel:TOWER". Without AutoModel, it follows 0.6."""
    if name in ("hf", "prime"):
        return layouts.HF if name == "hf" else layouts.PRIME
    backbone = _source("nemo_automodel", "components/models/nemotron_v3/layers.py")
    holder = not backbone or "_fp32_params" in backbone
    if name == "automodel":
        return layouts.automodel(tower=_built_tower(folder, config or {}), fp32_holder=holder)
    for tower in layouts.TOWERS:
        if name == f"automodel:{tower}":
            return layouts.automodel(tower=tower, fp32_holder=holder)
    towers = ", ".join(layouts.TOWERS)
    raise ValueError(f"unknown layout {name!r}: choose hf, automodel, prime or automodel:TOWER ({towers})")


def tower_in(code: str) -> Tower:
    """The module tree that a `modeling_radio.py` builds."""
    return "transformers" if "self.q_proj" in code else "remote"


def transformers_tower_code() -> str:
    return _source("transformers", f"models/radio/{TOWER_CODE}")


def _built_tower(folder: Path | None, config: Mapping[str, Any]) -> Tower:
    """Follows AutoModel 0.7: the checkpoint's own RadioModel, else the class that its vision config leads to."""
    adapter = _source("nemo_automodel", "components/models/nemotron_omni/state_dict_adapter.py")
    if folder is None or "vision_uses_native_radio" not in adapter or settings.prefer_composite():
        return "legacy"
    if code := _read(folder / TOWER_CODE):
        return tower_in(code)
    vision = config.get("vision_config")
    if isinstance(vision, Mapping) and vision.get("model_type") == "radio" and not vision.get("auto_map"):
        return tower_in(transformers_tower_code())
    return "legacy"


def _source(package: str, path: str) -> str:
    spec = importlib.util.find_spec(package)
    return _read(Path(spec.origin).parent / path) if spec and spec.origin else ""


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
