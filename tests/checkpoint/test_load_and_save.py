import pytest
import torch

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint, refit_stream
from nemo_automodel_patch.checkpoint.model_io import load_into, save_weights, stored_shapes
from tests.support import checkpoints
from tests.support.checkpoints import LAYERS, bits, read

pytestmark = pytest.mark.automodel


@pytest.fixture
def source(tmp_path):
    return checkpoints.released_folder(tmp_path / "hf", "nano")


@pytest.fixture
def model(source):
    """AutoModel's own class, filled by its own adapter."""
    model = checkpoints.automodel_class(source, "legacy")
    model.load_state_dict(model.state_dict_adapter.from_hf(read(source)), strict=False)
    return model


@pytest.mark.parametrize("layout", ["hf", "automodel:remote", "prime"])
def test_a_meta_model_is_filled_from_any_layout(source, model, tmp_path, layout):
    convert_checkpoint(source, tmp_path / "out", layout)
    expected = bits(model.state_dict())
    model.vision_model.requires_grad_(False)
    trainable = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    load_into(model.to("meta"), tmp_path / "out")
    assert bits(model.state_dict()) == expected
    assert {name: parameter.requires_grad for name, parameter in model.named_parameters()} == trainable
    assert stored_shapes(tmp_path / "out") == {name: shape for name, (_, shape, _) in expected.items()}


def test_every_disagreement_is_named_and_nothing_is_loaded(source, model, tmp_path):
    tensors = {name: torch.zeros_like(tensor) for name, tensor in read(source).items()}
    del tensors["mlp1.0.weight"]
    tensors |= {f"{LAYERS}.7.norm.weight": torch.zeros(64), "mlp1.1.weight": torch.zeros(3, 3)}
    before = bits(model.state_dict())
    with pytest.raises(CheckpointError) as caught:
        load_into(model, checkpoints.write(tmp_path / "bad", tensors))
    assert str(caught.value).splitlines()[1:] == [
        "  missing: vision_projector.norm.weight",
        "  wrong shape: vision_projector.linear1.weight is stored as [3, 3], not [48, 128]",
        f"  unexpected: {LAYERS}.7.norm.weight",
    ]
    assert bits(model.state_dict()) == before


def test_a_saved_stream_is_the_checkpoint(source, model, tmp_path):
    (out := tmp_path / "out").mkdir()
    save_weights(refit_stream(model), out, shard_bytes=100_000)
    report = convert_checkpoint(out, tmp_path / "unused", "hf", dry_run=True)  # checks the index against the shards
    expected = {n: t for n, t in read(source).items() if "input_conditioner" not in n and "featurizer" not in n}
    assert len(list(out.glob("*.safetensors"))) > 3 and report.tensors == len(expected)
    assert all(torch.equal(tensor.float(), expected[name].float()) for name, tensor in read(out).items())
