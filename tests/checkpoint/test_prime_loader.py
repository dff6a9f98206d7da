"""What Prime-RL's loader does with a folder: it checks the config and the path, and reads by torch's own reader."""

import json

import torch
from torch.distributed import checkpoint as dcp

from nemo_automodel_patch.checkpoint import convert_checkpoint
from tests.support import checkpoints

CLASS = "modeling_nemotron_h_omni.NemotronH_Omni_Reasoning_V3"


def released(folder):
    checkpoints.released_folder(folder)
    config = json.loads((folder / "config.json").read_text())
    changes = {"model_type": "nemotron_h_omni", "auto_map": {"AutoModelForCausalLM": CLASS}}
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "modeling_nemotron_h_omni.py").write_text("")
    return folder


def test_a_converted_folder_has_all_that_the_loader_asks_for(tmp_path):
    output = tmp_path / ("0a" * 20) / "super"
    assert convert_checkpoint(released(tmp_path / "hf"), output, "prime", shard_bytes=2**16).to_do == ()
    entries = json.loads((output / "config.json").read_text())["auto_map"]
    assert entries == {"AutoModelForCausalLM": CLASS, "AutoModelForImageTextToText": CLASS}

    stored = checkpoints.read(output)
    loaded = {name: torch.empty_like(tensor) for name, tensor in stored.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(output)))
    assert "model.language_model.embed_tokens.weight" in loaded and checkpoints.bits(loaded) == checkpoints.bits(stored)


def test_what_it_would_refuse_is_named_with_a_remedy_that_works(tmp_path):
    source = released(tmp_path / "hf")
    (step,) = convert_checkpoint(source, tmp_path / "out", "prime", dry_run=True).to_do
    advised = step.rpartition("move the output into ")[2]
    assert convert_checkpoint(source, f"{advised}/out", "prime", dry_run=True).to_do == ()
    (source / "modeling_nemotron_h_omni.py").unlink()
    assert "*.py files" in convert_checkpoint(source, f"{advised}/out", "prime", dry_run=True).to_do[0]
