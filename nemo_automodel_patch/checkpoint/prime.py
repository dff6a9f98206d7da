"""What Prime-RL's loader demands of a folder besides its weights. It builds the tower from the checkpoint's code."""

import hashlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

_ENTRY = "AutoModelForImageTextToText"
_CODE, _CLASS = "modeling_nemotron_h_omni", "NemotronH_Omni_Reasoning_V3"


def completed_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The config with the entry that Prime-RL looks up, if it names that class only under other entries."""
    entries, wanted = config.get("auto_map"), f"{_CODE}.{_CLASS}"
    if isinstance(entries, dict) and _ENTRY not in entries and wanted in entries.values():
        return {**config, "auto_map": entries | {_ENTRY: wanted}}
    return None


def obstacles(config: Mapping[str, Any], files: Collection[str], destination: Path) -> list[str]:
    """Why Prime-RL would refuse the folder, each with its remedy."""
    if config.get("model_type") != "nemotron_h_omni":
        return []  # its Nano Omni model makes no such demands
    found, entries = [], (completed_config(config) or config).get("auto_map") or {}
    if entries.get(_ENTRY) != f"{_CODE}.{_CLASS}" or f"{_CODE}.py" not in files:
        found.append(
            "Prime-RL needs the released checkpoint's *.py files, and its `auto_map` in config.json; copy them"
        )
    if not any(re.fullmatch(r"[0-9a-fA-F]{40}", part) for part in destination.parts):
        snapshot = destination.with_name(hashlib.sha1(destination.name.encode(errors="replace")).hexdigest())
        found.append(f"Prime-RL needs a folder of 40 hex digits in the path; move the output into {snapshot}")
    return found
