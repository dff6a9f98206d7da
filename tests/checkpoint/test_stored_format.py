"""Committed data. `source` is a tiny Super in the released names, and `format-1` is its conversion by release 0.1.

`prime-4c4ccad.json` has the name, shape and CRC-32 of each tensor that Prime-RL's `conversion_chain` for
Nemotron-H Omni, as of commit 4c4ccad, makes of `source`.
"""

import json
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint
from nemo_automodel_patch.checkpoint.folder import FORMAT_VERSION
from tests.support import checkpoints
from tests.support.checkpoints import bits, read

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_still_converts_back(tmp_path, version):
    convert_checkpoint(DATA / f"format-{version}", tmp_path / "out", "hf")
    assert bits(read(tmp_path / "out")) == bits(read(DATA / "source"))


def test_what_is_written_is_the_current_format(tmp_path):
    convert_checkpoint(DATA / "source", tmp_path / "out", "prime")
    current = DATA / f"format-{FORMAT_VERSION}"
    assert {f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()} == {
        f.name: f.read_bytes() for f in current.iterdir()
    }


def test_the_side_file_is_safetensors_under_hf_names():
    aside = {n: t for n, t in read(DATA / "source").items() if ".mtp." in n or "input_conditioner" in n}
    assert bits(load_file(DATA / "format-1/set-aside.tensors")) == bits(aside)


def test_a_newer_format_is_refused(tmp_path):
    newer = shutil.copytree(DATA / "format-1", tmp_path / "newer")
    (newer / "conversion.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(CheckpointError, match=rf"(?s)format version {FORMAT_VERSION + 1}.*upgrade"):
        convert_checkpoint(newer, tmp_path / "out", "hf")


def test_the_record_of_merged_adapters_still_stops_a_second_merge(tmp_path):
    module = "base_model.model.language_model.backbone.layers.2.mixer.q_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(1, 8), f"{module}.lora_B.weight": torch.ones(8, 1)}
    adapter = checkpoints.write_adapter(tmp_path / "adapter", factors, r=1, lora_alpha=1)
    convert_checkpoint(adapter, tmp_path / "merged", "hf", base=DATA / "source", merge=True)
    assert (tmp_path / "merged/merged_adapters.json").read_bytes() == (DATA / "merged_adapters-1.json").read_bytes()
    with pytest.raises(CheckpointError, match="already holds"):
        convert_checkpoint(adapter, tmp_path / "twice", "hf", base=tmp_path / "merged", merge=True)


def test_prime_output_is_what_prime_rl_made(tmp_path):
    convert_checkpoint(DATA / "source", tmp_path / "out", "prime")
    ours = {
        n: [list(t.shape), zlib.crc32(t.flatten().view(torch.uint8).numpy())] for n, t in read(tmp_path / "out").items()
    }
    assert ours == json.loads((DATA / "prime-4c4ccad.json").read_text())


def test_prime_output_is_what_the_installed_prime_rl_makes(tmp_path):
    reason = "needs a Prime-RL that has Nemotron-H Omni"
    omni = pytest.importorskip("prime_rl.trainer.models.nemotron_h_omni.converting_nemotron_h_omni", reason=reason)
    from prime_rl.trainer.models.conversion_ops import apply_hf_to_prime

    source = checkpoints.released_folder(tmp_path / "hf")
    language = SimpleNamespace(layer_types=["mamba", "moe", "attention", "moe", "mamba"])
    chain = omni.conversion_chain(
        SimpleNamespace(llm_config=language, vision_config=SimpleNamespace(num_hidden_layers=2))
    )
    convert_checkpoint(source, tmp_path / "out", "prime")
    assert bits(read(tmp_path / "out")) == bits(apply_hf_to_prime(read(source), chain))
