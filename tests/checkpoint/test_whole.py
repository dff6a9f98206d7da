"""A converted checkpoint has every tensor that its config declares, under a name that vLLM reads."""

import re

import pytest
import torch

from nemo_automodel_patch.checkpoint import (
    CheckpointError,
    convert_checkpoint,
    convert_state_dict,
    plan,
    refit_stream,
    validate,
)
from nemo_automodel_patch.cli.main import main
from tests.support import checkpoints, reference, vllm_checkpoints, vllm_engine
from tests.support.checkpoints import bits, read

EMBEDDINGS = "language_model.backbone.embeddings.weight"
CONSTANTS = re.compile("input_conditioner|summary_idxs|featurizer|num_batches_tracked")  # no loader needs these


@pytest.fixture
def convert(tmp_path, capsys):
    def run(source, *words):
        status = main(["convert", str(source), str(tmp_path / "out"), "--to", "hf", "--verify", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


def prime_save(folder, kind, names):
    """What the trainer holds, under its own names or, with its marker, turned back into HF's."""
    held, _ = convert_state_dict(checkpoints.as_released(kind), "prime")
    trained = {name: each + 1 if each.is_floating_point() else each for name, each in held.items()}
    checkpoints.write(folder, convert_state_dict(trained, names)[0], reference.toy_config(kind))
    if names == "hf":
        (folder / "STABLE").touch()
    return convert_state_dict(trained, "hf")[0]


@pytest.mark.parametrize(("kind", "part"), [("nano", "sound encoder"), ("super", "MTP head")])
@pytest.mark.parametrize("names", ["prime", "hf"])
@pytest.mark.parametrize("layout", ["hf", "prime", "automodel"])
def test_a_prime_rl_save_is_filled_from_the_base_or_refused(convert, tmp_path, kind, part, names, layout):
    trained = prime_save(tmp_path / "save", kind, names)
    status, said = convert(tmp_path / "save")
    assert status == 2 and f"lacks the {part}" in said and "--base" in said

    released = checkpoints.released_folder(tmp_path / "released", kind)
    convert_checkpoint(released, base := tmp_path / "base", layout)
    status, said = convert(tmp_path / "save", "--base", base)
    assert status == 0 and "verified" in said and f"base: {base}" in said and "filled in from the base" in said
    expected = {name: each for name, each in read(released).items() if "summary_idxs" not in name} | trained
    assert bits(read(tmp_path / "out")) == bits(expected)


def test_a_base_that_lacks_the_sound_encoder_too_is_named(convert, tmp_path):
    prime_save(tmp_path / "save", "nano", "hf")
    prime_save(tmp_path / "base", "nano", "hf")
    status, said = convert(tmp_path / "save", "--base", tmp_path / "base")
    assert status == 2 and f"{tmp_path / 'base'} lacks that too" in said


def test_transformers_save_has_no_mtp_head_so_it_converts_but_is_not_called_verified(convert):
    status, said = convert(reference.toy_checkpoint("super"))
    assert status == 0 and "lacks the MTP head" in said and "verified" not in said


@pytest.mark.parametrize("kind", ["super", "nano"])
def test_no_tensor_nor_kind_of_tensor_nor_layer_can_be_absent_unnoticed(kind):
    tensors = {name: each for name, each in checkpoints.as_released(kind).items() if not CONSTANTS.search(name)}
    config = reference.toy_config(kind)
    rows = {re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)) for name in tensors}
    layers = {re.escape(found[0]) for name in tensors if (found := re.match(r".*?\.\d+\.", name))}

    def is_whole(kept):
        try:
            groups = plan.group(kept)
            validate.check_shapes(groups, config)
            validate.check_complete(groups, config)
        except CheckpointError:
            return False
        return not validate.mtp_gaps(groups, config)

    assert is_whole(tensors)
    unnoticed = [
        gone
        for gone in sorted({*map(re.escape, tensors), *rows, *layers})
        if is_whole({name: each for name, each in tensors.items() if not re.match(gone, name)})
    ]
    assert [gone for gone in unnoticed if "video_embedder" not in gone] == []


@pytest.mark.parametrize(
    ("kind", "gone"),
    [
        ("super", "vision_final"),
        ("super", "latent"),
        ("super", "video_emb"),
        ("super", "mtp.layers.1"),
        ("nano", "conv1d.b"),
    ],
)
def test_the_command_does_not_say_verified_without_them(convert, tmp_path, kind, gone):
    tensors = {name: each for name, each in checkpoints.as_released(kind).items() if gone not in name}
    status, said = convert(checkpoints.write(tmp_path / "source", tensors, reference.toy_config(kind)))
    assert status == (0 if "mtp" in gone else 2) and "verified" not in said


def test_the_released_config_declares_the_towers_depth_by_its_name():
    shapes = reference.released_shapes()["nano"]
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items() if ".blocks.31." not in name}
    with pytest.raises(CheckpointError, match=r"blocks\.31\."):
        validate.check_complete(plan.group(tensors), reference.RELEASED["nano"])


def with_old_embedding(tensors):
    return {name.replace("backbone.embeddings.", "backbone.embedding."): each for name, each in tensors.items()}


def test_the_embedding_gets_vllms_name_on_every_route(tmp_path):
    tensors = checkpoints.as_released("nano")
    old = with_old_embedding(tensors)
    source = checkpoints.write(tmp_path / "old", old, reference.toy_config("nano"))
    convert_checkpoint(source, tmp_path / "prime", "prime")
    for number, folder in enumerate((source, tmp_path / "prime")):
        convert_checkpoint(folder, tmp_path / str(number), "hf", verify=True)
        assert bits(read(tmp_path / str(number))) == bits(tensors)
    assert bits(convert_state_dict(old, "hf")[0]) == bits(dict(refit_stream(old))) == bits(tensors)


@pytest.mark.one_vllm
def test_vllm_loads_that_and_not_the_source(tmp_path):
    convert_checkpoint(vllm_checkpoints.toy("nano"), source := tmp_path / "old", "hf")
    weights = read(source)
    for file in source.glob("*.safetensors*"):
        file.unlink()
    vllm_checkpoints.saved(with_old_embedding(weights), source)
    convert_checkpoint(source, tmp_path / "new", "hf")
    model = vllm_engine.model_of(vllm_engine.start(tmp_path / "new", max_model_len=256)[0])
    assert torch.equal(model.language_model.model.embed_tokens.weight, weights[EMBEDDINGS])
    with pytest.raises((KeyError, ValueError), match="embedding"):
        vllm_engine.start(source, max_model_len=256)
