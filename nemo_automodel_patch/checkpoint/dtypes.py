"""Makes a config state the dtype in which its model is to run.

NeMo-RL saves float32 there, whatever the tensors are. vLLM then runs the language model in bfloat16 and builds the
vision projector in float32, and ends at the first image.
"""

from collections import Counter
from typing import Any

from . import saves
from .folder import Checkpoint
from .shard import TORCH_NAMES

_FIELDS = ("dtype", "torch_dtype")
_HALVES = ("bfloat16", "float16")


def with_true_dtype(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the checkpoint's config, with the dtype of most of its weights wherever it states one."""
    sizes: Counter[str] = Counter()
    for group in checkpoint.groups:
        if group.pattern.startswith("language_model."):
            sizes[TORCH_NAMES[group.dtype]] += sum(checkpoint.tensors[name].nbytes for name in group.stored)
    dtype = max(sizes, key=sizes.__getitem__)
    if dtype not in _HALVES:  # master weights: only the recipe can say that the model ran in less than the config does
        match saves.recipe_of(checkpoint.folder):
            case {"policy": {"precision": str(precision)}} if precision in _HALVES:
                dtype = precision
            case _:
                return checkpoint.config
    return _stating(dtype, checkpoint.config)


def _stating(dtype: str, config: dict[str, Any]) -> dict[str, Any]:
    changed = dict(config)
    for name, value in config.items():
        if name in _FIELDS and isinstance(value, str):
            changed[name] = dtype
        elif name.endswith("_config") and isinstance(value, dict):
            changed[name] = _stating(dtype, value)
    return changed
