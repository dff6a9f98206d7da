"""AutoModel's own loader finds the composite, given only the model's name."""

import json
import shutil
import sys

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from tests.support import reference
from tests.support.composite import TorchOnCpu, load, padded, pictures, prompt, slots

pytestmark = pytest.mark.each_release

SUPER, NANO = "NemotronH_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3"
SETTING = "NEMO_AUTOMODEL_PATCH_COMPOSITE"


@pytest.fixture
def registry(monkeypatch):
    """The registry with no patch applied."""
    from nemo_automodel._transformers import registry

    nemo_automodel_patch.revert()
    yield registry
    monkeypatch.undo()
    nemo_automodel_patch.revert()
    nemo_automodel_patch.apply()


def chosen(registry, architecture):
    found = registry.ModelRegistry.model_arch_name_to_cls
    return found[architecture].__name__ if architecture in found else None


@pytest.mark.parametrize("preferred", [False, True])
def test_ours_fills_the_gap_and_replaces_automodels_only_when_asked(registry, monkeypatch, preferred):
    ours, theirs = "NemotronHOmniForCausalLM", "NemotronOmniForConditionalGeneration"
    stock = chosen(registry, SUPER), chosen(registry, NANO)
    assert stock == (theirs if SUPER in registry.MODEL_ARCH_MAPPING else None, theirs)

    monkeypatch.setenv(SETTING, str(int(preferred)))
    state = nemo_automodel_patch.apply()["composite-model"].state
    assert state == ("live" if preferred or not stock[0] else "not needed")
    assert (chosen(registry, SUPER), chosen(registry, NANO)) == (
        (ours, ours) if preferred else (stock[0] or ours, theirs)
    )

    nemo_automodel_patch.revert()
    assert (chosen(registry, SUPER), chosen(registry, NANO)) == stock


@pytest.mark.parametrize("kind", ["super", "nano"])
def test_automodels_loader_builds_and_fills_it(registry, monkeypatch, tmp_path, kind):
    pytest.importorskip("torchao", reason="AutoModel's loader needs torchao")
    from nemo_automodel import NeMoAutoModelForCausalLM

    folder = shutil.copytree(reference.toy_checkpoint(kind), tmp_path / kind)
    (folder / "config.json").write_text(json.dumps(reference.toy_config(kind)))
    monkeypatch.setenv(SETTING, "1")
    monkeypatch.setattr("nemo_automodel._transformers.auto_model.torch", TorchOnCpu())
    nemo_automodel_patch.apply()
    model = NeMoAutoModelForCausalLM.from_pretrained(
        str(folder), torch_dtype="float32", use_liger_kernel=False, freeze_tower=True
    )
    assert isinstance(model, nemo_automodel_patch.NemotronHOmniForCausalLM)
    assert not any(parameter.requires_grad for parameter in model.vision_model.parameters())
    assert all(parameter.requires_grad for parameter in model.vision_projector.parameters())
    expected = load(kind)
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(model)), dict(tensors(expected)), atol=0, rtol=0)
    images = pictures((64, 96))
    arguments = {"input_ids": prompt(slots(images))[None], **padded(images)}
    assert torch.equal(model(**arguments).logits, expected(**arguments).logits)


def test_a_model_that_cannot_be_imported_refuses_instead_of_vanishing(registry, monkeypatch):
    monkeypatch.setenv(SETTING, "1")
    monkeypatch.setitem(sys.modules, "nemo_automodel_patch.model.composite", None)
    nemo_automodel_patch.apply()
    with pytest.raises(UnsupportedUpstreamError, match="cannot build NemotronHOmniForCausalLM"):
        registry.ModelRegistry.resolve_custom_model_cls(SUPER, None)(None)


def test_automodels_own_class_is_the_patched_one():
    from nemo_automodel._transformers.registry import ModelRegistry
    from nemo_automodel.components.models.nemotron_omni.model import ModelClass

    assert ModelRegistry.get_model_cls_from_model_arch(NANO) is ModelClass and hasattr(
        ModelClass.forward, "__wrapped__"
    )


def test_the_model_is_strict_with_every_patch_off(registry):
    with pytest.raises(AlignmentError):
        load()(input_ids=prompt([4])[None], **padded(pictures((128, 128))))
