"""Works out how the installed AutoModel builds a checkpoint: its variant of the `automodel` layout, and its tower.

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
    """Returns the layout "hf", "prime", "automodel" or "automodel:TOWER". Without AutoModel, 0.6 is assumed."""
    if name in ("hf", "prime"):
        return layouts.HF if name == "hf" else layouts.PRIME
    backbone = installed_source("nemo_automodel", "components/models/nemotron_v3/layers.py")
    holder = not backbone or "_fp32_params" in backbone
    if name == "automodel":
        return layouts.automodel(tower=_built_tower(folder, config or {}), fp32_holder=holder)
    for tower in layouts.TOWERS:
        if name == f"automodel:{tower}":
            return layouts.automodel(tower=tower, fp32_holder=holder)
    towers = ", ".join(layouts.TOWERS)
    raise ValueError(f"unknown layout {name!r}: choose hf, automodel, prime or automodel:TOWER ({towers})")


def tower_in(code: str) -> Tower:
    """Returns which tower's names the source of a `modeling_radio.py` uses."""
    return "transformers" if "self.q_proj" in code else "remote"


def transformers_tower_code() -> str:
    return installed_source("transformers", f"models/radio/{TOWER_CODE}")


def _built_tower(folder: Path | None, config: Mapping[str, Any]) -> Tower:
    """Returns the tower that AutoModel builds. 0.7 prefers the checkpoint's own code, then transformers' RADIO."""
    adapter = installed_source("nemo_automodel", "components/models/nemotron_omni/state_dict_adapter.py")
    if folder is None or "vision_uses_native_radio" not in adapter or settings.prefer_composite():
        return "legacy"
    if code := read_code(folder / TOWER_CODE):
        return tower_in(code)
    vision = config.get("vision_config")
    if isinstance(vision, Mapping) and vision.get("model_type") == "radio" and not vision.get("auto_map"):
        return tower_in(transformers_tower_code())
    return "legacy"


def loader_leaves_tower_eager() -> bool:
    """True if the installed AutoModel builds the tower with eager attention and leaves it so, as before 0.5."""
    model = installed_source("nemo_automodel", "components/models/nemotron_omni/model.py")
    loader = installed_source("nemo_automodel", "_transformers/infrastructure.py")
    return "set_fused_attn(False)" in model and bool(loader) and "fused_attn" not in loader


def installed_source(package: str, path: str) -> str:
    """Returns the text of a file in an installed package without importing it, or "" if it is absent."""
    spec = importlib.util.find_spec(package)
    return read_code(Path(spec.origin).parent / path) if spec and spec.origin else ""


def read_code(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
