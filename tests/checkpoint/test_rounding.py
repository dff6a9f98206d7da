"""A LoRA that is too small for its base's dtype."""

import re
from unittest import mock

import pytest
import torch

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint, write
from nemo_automodel_patch.cli.main import main
from tests.support import checkpoints, reference
from tests.support.checkpoints import LAYERS, bits, read

SMALL, LARGE = f"{LAYERS}.0.mixer.in_proj", f"{LAYERS}.2.mixer.q_proj"


def job(folder, size, dtype=torch.bfloat16):
    """A LoRA that moves one weight by the share `size`, beside another that it moves by a fifth."""
    tensors = {n: t.to(dtype) if t.dim() == 2 else t for n, t in read(reference.toy_checkpoint("nano")).items()}
    base = checkpoints.write(folder / "base", tensors, reference.toy_config("nano"))
    noise, factors = torch.Generator().manual_seed(0), {}
    for module, share in ((LARGE, 0.2), (SMALL, size)):
        weight = tensors[f"{module}.weight"].float()
        a, b = torch.randn(8, weight.shape[1], generator=noise), torch.randn(len(weight), 8, generator=noise)
        b *= share * weight.norm() / (b @ a).norm()
        factors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    checkpoints.write_adapter(folder / "lora", factors, r=8, lora_alpha=8, base_model_name_or_path=str(base))
    return weight, b @ a


def kept(got, wanted):
    return float((got * wanted).sum() / wanted.square().sum())


def test_the_merge_is_refused_with_the_share_that_pytorchs_rounding_loses(tmp_path):
    weight, update = job(tmp_path, 1e-3)
    with pytest.raises(CheckpointError, match=r"(?s)1 kind .*in_proj.weight in bfloat16 .*unmerged") as caught:
        convert_checkpoint(tmp_path / "lora", tmp_path / "out", "hf", base=tmp_path / "base", merge=True, dry_run=True)
    lost, unmoved = (int(number) / 100 for number in re.findall(r"(\d+)%", str(caught.value)))
    got = (weight + update).bfloat16().float() - weight
    assert lost == pytest.approx(1 - kept(got, update), abs=0.05) and lost > 0.3
    assert unmoved == pytest.approx(float((got == 0).float().mean()), abs=0.05)


def test_the_loss_can_be_accepted_and_is_printed(tmp_path, capsys):
    weight, update = job(tmp_path, 1e-3)
    words = [tmp_path / "lora", tmp_path / "out", "--to", "hf", "--merge", "--rounding", "nearest"]
    assert main(["convert", *map(str, words)]) == 0
    assert re.search(r"lost to rounding: [3-9]\d\.\d%", capsys.readouterr().out)
    assert torch.equal(read(tmp_path / "out")[f"{SMALL}.weight"], (weight + update).bfloat16())


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-4)])
def test_stochastic_rounding_keeps_it_and_is_the_same_however_the_work_is_cut(tmp_path, dtype, size):
    weight, update = job(tmp_path, size, dtype)
    convert_checkpoint(tmp_path / "lora", tmp_path / "out", "hf", merge=True, rounding="stochastic", verify=True)
    found = read(tmp_path / "out")[f"{SMALL}.weight"].float()
    assert kept(found - weight, update) == pytest.approx(1, abs=0.05)
    assert kept((weight + update).to(dtype).float() - weight, update) < 0.7
    torch.testing.assert_close(found, weight + update, rtol=torch.finfo(dtype).eps, atol=1e-7)
    with mock.patch.object(write, "_CHUNK_BYTES", 1000):
        convert_checkpoint(tmp_path / "lora", tmp_path / "again", "hf", merge=True, rounding="stochastic")
    assert bits(read(tmp_path / "again")) == bits(read(tmp_path / "out"))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e-2), (torch.bfloat16, 0), (torch.float32, 1e-4)])
def test_an_update_that_survives_is_merged_unasked(tmp_path, dtype, size):
    job(tmp_path, size, dtype)
    assert convert_checkpoint(tmp_path / "lora", tmp_path / "out", "hf", merge=True).lost < 0.05


def test_rounding_goes_with_a_merge(tmp_path):
    with pytest.raises(ValueError, match="goes with --merge"):
        convert_checkpoint(reference.toy_checkpoint("nano"), tmp_path / "out", "hf", rounding="nearest")
