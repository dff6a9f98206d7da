"""The composite's adapter, under AutoModel's real checkpointer and called as NeMo-RL calls it."""

import copy
import json
import pickle

import pytest
import torch

from nemo_automodel_patch.checkpoint import CheckpointError
from tests.support import checkpoint_jobs, checkpoints, reference
from tests.support.checkpoints import LAYERS, bits, composite, read
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.automodel
each_release = pytest.mark.each_release  # the tests in which AutoModel's checkpointer takes part


def held(folder):
    """The tensors of a checkpoint that a model has, in float32."""
    unheld = ("input_conditioner", "summary_idxs", "layer_scale", "featurizer")
    tensors = {name: t for name, t in read(folder).items() if not any(word in name for word in unheld)}
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


@pytest.fixture
def released(tmp_path):
    tensors = {n: t.float() if t.is_floating_point() else t for n, t in checkpoints.as_released("super").items()}
    return checkpoints.write(tmp_path / "base", tensors, reference.toy_config("super"))


@each_release
@pytest.mark.parametrize("kind", ["released", "super", "nano"])
def test_the_checkpointer_loads_saves_and_resumes(tmp_path, released, kind):
    folder = released if kind == "released" else reference.toy_checkpoint(kind)
    model = composite(folder)
    expected, keeper = bits(model.state_dict()), checkpoints.checkpointer(tmp_path, model_repo_id=str(folder))
    checkpoint_jobs.note_keys(model)
    checkpoint_jobs.wipe(model)
    keeper.load_model(model, str(folder), is_init_step=True)
    assert bits(model.state_dict()) == expected

    keeper.save_model(model, str(tmp_path / "step"))
    assert bits(read(tmp_path / "step/model/consolidated")) == bits(held(folder))
    checkpoint_jobs.wipe(model)
    keeper.load_model(model, str(tmp_path / "step/model"))
    assert bits(model.state_dict()) == expected


@pytest.mark.parametrize(("world", "ep"), [(2, 1), pytest.param(2, 2, marks=each_release), (4, 2)])
@pytest.mark.ranks
def test_the_same_under_fsdp_and_expert_parallelism(tmp_path, released, world, ep):
    expected = held(released)
    for results in on_ranks(checkpoint_jobs.load_save_and_resume, world, folder=released, out=tmp_path / "step", ep=ep):
        for stage in ("loaded", "resumed", "filled"):
            assert bits(results[stage]) == bits(expected), stage
        if ep > 1:
            assert bits(results["from_hf"]) == bits({n: t for n, t in expected.items() if ".experts." in n})
    assert bits(read(tmp_path / "step/model/consolidated")) == bits(expected)


def test_a_refit_as_nemo_rl_makes_it_gives_the_checkpoint(released):
    model = composite(released)
    state = model.state_dict() | {"language_model.lm_head._extra_state": object()}
    options = {"exclude_key_regex": r".*_extra_state.*", "quantization": False}
    pairs = [p for n, t in state.items() for p in model.state_dict_adapter.convert_single_tensor_to_hf(n, t, **options)]
    assert bits(dict(pairs)) == bits(held(released))
    assert sorted(model.state_dict_adapter.get_hf_state_dict_keys(state)) == sorted(name for name, _ in pairs)


def test_from_hf_names_a_missing_last_expert(released):
    tensors = read(released)
    del tensors[f"{LAYERS}.1.mixer.experts.3.up_proj.weight"]
    with pytest.raises(CheckpointError, match=r"missing:\n.*layers\.1\.mixer\.experts\.3\.up_proj"):
        composite(released).state_dict_adapter.from_hf(tensors)


def test_views_that_were_swapped_are_not_mistaken_for_the_models_storage(released):
    model = composite(released)
    tensors = model.state_dict_adapter.to_hf(model.state_dict(), for_checkpoint_load=True)
    first, second = (f"{LAYERS}.1.mixer.experts.{expert}.down_proj.weight" for expert in (0, 1))
    tensors[first], tensors[second] = tensors[second], tensors[first]
    name = "language_model.model.layers.1.mixer.experts.down_projs"
    assert torch.equal(model.state_dict_adapter.from_hf(tensors)[name], model.state_dict()[name][[1, 0, 2, 3]])


def test_the_adapter_survives_copying_and_pickling(released):
    model = composite(released)
    for adapter in (copy.deepcopy(model.state_dict_adapter), pickle.loads(pickle.dumps(model.state_dict_adapter))):
        assert bits(adapter.to_hf(model.state_dict())) == bits(held(released))


def test_a_lora_is_saved_under_hf_names_and_comes_back(tmp_path, released, one_rank):
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    model, lora = composite(released), PeftConfig(target_modules=["*mixer.q_proj", "*.experts", "*.linear1"], dim=2)
    apply_lora_to_linear_modules(model, lora)
    trained = {name: p.data.normal_() for name, p in model.named_parameters() if "lora_" in name}
    expected, keeper = bits(trained), checkpoints.checkpointer(tmp_path, is_peft=True, model_repo_id=str(released))
    keeper.save_model(model, str(tmp_path / "step"), peft_config=lora)

    modules = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in read(tmp_path / "step/model")}
    assert {f"{LAYERS}.2.mixer.q_proj", f"{LAYERS}.3.mixer.experts.3.down_proj", "mlp1.1"} <= modules
    assert {f"{module}.weight" for module in modules} <= read(released).keys()
    assert set(json.loads((tmp_path / "step/model/adapter_config.json").read_text())["target_modules"]) == modules
    for tensor in trained.values():
        tensor.zero_()
    keeper.load_model(model, str(tmp_path / "step/model"))
    assert bits({name: p for name, p in model.named_parameters() if "lora_" in name}) == expected
