"""Finds, reads and saves the composite's checkpoint folder. None of a checkpoint's code is run."""

import os
from collections import deque
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..checkpoint import companions, hub, plan, refit_stream, validate
from ..checkpoint.folder import open_checkpoint, read_json, require_file, spellings_in, untrained
from ..checkpoint.layouts import Layout
from ..checkpoint.model_io import read_tensor, save_weights, stored_shapes
from ..checkpoint.staging import check_destination, resolved, staged
from ..errors import CheckpointError, log
from .config import NemotronHOmniConfig

MTP = "language_model.mtp."
_FINAL_NORM = "vision_projector.vision_final_layernorm."
# vLLM and AutoModel read the first name. transformers reads the second, and quietly resets the norm without it.
_FINAL_NORM_NAMES = [name + leaf for name in (_FINAL_NORM, "vision_final_layernorm.") for leaf in ("weight", "bias")]


def folder_of(path: str | os.PathLike[str], **options: Any) -> Path:
    """Returns `path` if it is a folder, or else downloads the Hub repository of that name with `options`."""
    if Path(path).is_dir():
        return Path(path)
    if not isinstance(path, str) or Path(path).exists():
        raise CheckpointError(f"{os.fspath(path)!r} is not a folder.")
    return hub.download(path, ["*.safetensors", *companions.PATTERNS], **options)


def load_config(folder: Path) -> NemotronHOmniConfig:
    file = folder / "config.json"
    require_file(file)
    fields = read_json(file)
    if not fields.keys() & {"llm_config", "text_config"}:
        raise CheckpointError(f"{file} is not a Nemotron Omni config: it has no `llm_config` or `text_config`.")
    try:
        config = NemotronHOmniConfig.from_fields(fields)
    except Exception as error:  # transformers' validators raise types of their own
        raise CheckpointError(f"{file}: {error}") from error
    config.name_or_path = str(folder)
    return config


def follow_tensors(config: NemotronHOmniConfig, options: dict[str, Any]) -> dict[str, Any]:
    """Adjusts `config` to its checkpoint's tensors, and returns `options` with the MTP head off if that has none.

    The constructor calls this, because AutoModel builds a model before it opens the weights.
    """
    folder = config.local_folder()
    if folder is None or not any(folder.glob("*.safetensors")):
        return options
    names = stored_shapes(folder)
    # A norm that the config implies stays, and is then reported missing: the generator would apply it.
    config.vision_final_layernorm |= any(name.startswith(_FINAL_NORM) for name in names)
    expected = config.llm_config.num_nextn_predict_layers and "num_nextn_predict_layers" not in options
    if expected and not any(name.startswith(MTP) for name in names):
        log(f"{config.name_or_path} has no MTP tensors, so the model is built with that head off.")
        return options | {"num_nextn_predict_layers": 0}
    return options


def check_values(config: NemotronHOmniConfig, layout: Layout) -> None:
    """Raises `CheckpointError` if a loader that only renames the checkpoint's tensors to `layout` would lose any."""
    folder = config.local_folder()
    if folder is not None and any(folder.glob("*.safetensors")):
        checkpoint = open_checkpoint(folder)
        validate.check_unquantised_dtypes(checkpoint.groups)
        plan.check_values(checkpoint.groups, layout, lambda name: checkpoint.tensors[name].values())


def save(model: Any, destination: str | os.PathLike[str], *, tokenizer: Any = None, overwrite: bool = False) -> None:
    """Writes the model as an HF checkpoint. Every rank of a sharded model must call this, and rank 0 writes."""
    source = model.config.local_folder()
    files = companions.of_base(source)
    check_destination(resolved(destination), overwrite, files)
    tensors = refit_stream(model, like=[*_FINAL_NORM_NAMES, *spellings_in(source)])
    if any(isinstance(weight, DTensor) for weight in model.parameters()) and torch.distributed.get_rank():
        deque(tensors, maxlen=0)  # takes part in the gathering
        return
    constants = {name: read_tensor(stored) for name, stored in untrained(source).items()} if source else {}
    # Nothing uses the tower's summary, but transformers reports its indices missing.
    summary = torch.tensor(getattr(model.config.vision_config, "summary_idxs", None) or [0, 1])
    if not any(name.endswith(".summary_idxs") for name in constants):
        constants["vision_model.radio_model.summary_idxs"] = summary
    with staged(destination, overwrite=overwrite, incoming=files) as folder:
        companions.copy_files(files, folder)
        save_weights(chain(tensors, constants.items()), folder)
        model.config.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
