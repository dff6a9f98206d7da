"""The mend of AutoModel 0.7's adapter, each fault shown on stock first."""

import types

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.errors import CheckpointError, UnsupportedUpstreamError
from nemo_automodel_patch.integrations.automodel import adapter
from tests.support import checkpoints
from tests.support.checkpoints import VIT, bits, read
from tests.support.omni import stock

pytestmark = pytest.mark.each_release


@pytest.fixture
def folder(tmp_path):
    if not checkpoints.knows_split_towers():
        pytest.skip("this release knows only the legacy tower")
    return checkpoints.released_folder(tmp_path / "hf")


@pytest.fixture(params=["remote", "transformers"])
def model(request, folder):
    if request.param == "remote":
        (folder / "modeling_radio.py").write_text(checkpoints.REMOTE_TOWER)
    model = checkpoints.automodel_class(folder, request.param)
    checkpoints.checkpointer(folder.parent).load_model(model, str(folder), is_init_step=True)
    return model


def tower_of(tensors):
    return bits({name: tensor for name, tensor in tensors.items() if name.startswith("vision_model.")})


def stored_tower(folder):
    return bits({name: tensor for name, tensor in read(folder).items() if name.startswith(VIT)})


def one_by_one(model, items):
    convert = model.state_dict_adapter.convert_single_tensor_to_hf
    return dict(pair for name, tensor in items for pair in convert(name, tensor, exclude_key_regex=".*_extra_state.*"))


def test_it_is_live_only_where_it_is_needed():
    expected = "live" if checkpoints.knows_split_towers() else "not needed"
    assert nemo_automodel_patch.apply()["radio-state-dict"].state == expected


def test_transformers_tower_gets_its_attention(folder):
    model = checkpoints.automodel_class(folder, "transformers")
    with stock():
        report = model.load_state_dict(model.state_dict_adapter.from_hf(read(folder)), strict=False)
    assert len([name for name in report.missing_keys if ".attention." in name]) == 2 * 8

    assert not model.load_state_dict(model.state_dict_adapter.from_hf(read(folder)), strict=False).missing_keys
    from transformers import NemotronH_Omni_Reasoning_V3

    theirs = NemotronH_Omni_Reasoning_V3.from_pretrained(folder, dtype=torch.bfloat16).vision_model.state_dict()
    ours = model.vision_model.state_dict()
    assert bits(ours) == bits({name: theirs[name] for name in ours})


def test_a_refit_sends_the_checkpoints_own_tensors(model, folder):
    with stock():
        assert not tower_of(one_by_one(model, model.state_dict().items())).keys() & read(folder).keys()
    for items in (list(model.state_dict().items()), list(model.state_dict().items())[::-1]):
        assert tower_of(one_by_one(model, items)) == stored_tower(folder)


def test_a_saved_step_has_the_released_names_and_resumes(model, folder, tmp_path):
    keeper, expected = checkpoints.checkpointer(tmp_path, model_repo_id=str(folder)), bits(model.state_dict())
    keeper.save_model(model, str(tmp_path / "step"))
    assert tower_of(read(tmp_path / "step/model/consolidated")) == stored_tower(folder)
    for tensor in model.vision_model.state_dict().values():
        tensor.zero_()
    keeper.load_model(model, str(tmp_path / "step/model"))
    assert bits(model.state_dict()) == expected


def test_a_held_back_tensor_may_be_overwritten_by_the_caller(model, folder):
    def reusing():
        for name, tensor in model.state_dict().items():
            yield name, (buffer := tensor.clone())
            if "query" in name or "q_proj" in name:
                buffer.zero_()

    assert tower_of(one_by_one(model, reusing())) == stored_tower(folder)


def test_a_q_without_its_k_and_v_is_an_error_at_the_next_refit(model, folder):
    items = list(model.state_dict().items())
    q = [item for item in items if item[0].startswith("vision") and ("query" in item[0] or "q_proj" in item[0])][:1]
    assert one_by_one(model, q) == {}
    with pytest.raises(CheckpointError, match=r"blocks\.0\.attn\.qkv\.weight was never sent"):
        one_by_one(model, q)
    assert tower_of(one_by_one(model, items)) == stored_tower(folder)


def test_nothing_else_changes(tmp_path):
    source = checkpoints.released_folder(tmp_path / "nano", "nano")
    model = checkpoints.automodel_class(source, "legacy")

    def everything():
        loaded = model.state_dict_adapter.from_hf(read(source))
        return bits(loaded), bits(one_by_one(model, loaded.items())), bits(model.state_dict_adapter.to_hf(loaded))

    with stock():
        expected = everything()
    assert everything() == expected


def test_an_unknown_shape_is_reported():
    with pytest.raises(UnsupportedUpstreamError, match="NemotronOmniStateDictAdapter"):
        adapter.install(types.ModuleType("renamed"), Edits())
