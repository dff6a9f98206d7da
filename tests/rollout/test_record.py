import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.rollout import Grid, ImageBatch, ImageRecord, ImageSettings, Record, reproduce
from tests.support.vllm_images import photo

FIXTURES = Path(__file__).parents[1] / "released"
SMALL = ImageSettings(min_num_patches=4)

positive = st.integers(1, 10**6)
three = st.tuples(*[st.floats(0.01, 300)] * 3)
settings = st.builds(
    ImageSettings,
    max_model_len=positive,
    min_num_patches=positive,
    max_num_patches=st.integers(0, 10**6),
    max_tiles=positive,
    dynamic=st.booleans(),
    thumbnail=st.booleans(),
    color_key=st.booleans(),
    background=st.tuples(*[st.integers(0, 255)] * 3),
    resize=st.sampled_from(["float32", "uint8"]),
    mean=three,
    std=three,
)
images = st.builds(
    ImageRecord,
    index=st.integers(0, 1000),
    source=st.none() | st.binary(min_size=8, max_size=8).map(bytes.hex),
    grid=st.builds(Grid, positive, positive, positive, positive),
    settings=settings,
    fingerprint=st.none() | st.tuples(*[st.integers(-(2**40), 2**40)] * 24),
    captured=st.booleans(),
    checksum=st.none() | st.binary(min_size=8, max_size=8).map(bytes.hex),
    sealed=st.booleans(),
    repaired=st.booleans(),
)
records = st.lists(images, max_size=3).map(Record)


@given(records, records)
def test_a_record_survives_every_way_of_travel(first, second):
    def whole(record):
        """Equality leaves out the seal."""
        return list(map(dataclasses.astuple, record))

    assert whole(Record.from_json(first.to_json())) == whole(first)
    assert whole(pickle.loads(pickle.dumps(first))) == whole(first)
    both = Record.from_tensor(torch.cat([first.to_tensor(), second.to_tensor()]))
    assert whole(both) == whole(first + second)
    assert both[len(first) :] == second


def test_pixels_are_handed_over_exactly():
    batch = reproduce([photo(64, 128), photo(96, 64)], [8, 6], SMALL)
    copy = ImageBatch.from_bytes(batch.to_bytes())
    assert torch.equal(copy.pixel_values, batch.pixel_values)
    assert copy.record == batch.record
    assert len(ImageBatch.from_bytes(reproduce([], [], SMALL).to_bytes()).record) == 0


def test_a_damaged_hand_over_is_refused():
    data = reproduce([photo(64, 64), photo(64, 64, seed=1)], [4, 4], SMALL).to_bytes()
    with pytest.raises(ValueError, match="cannot read the image batch"):
        ImageBatch.from_bytes(data[:-5])
    tensors = safetensors.torch.load(data)
    tensors["image.0"], tensors["image.1"] = tensors["image.1"], tensors["image.0"]
    with pytest.raises(AlignmentError, match="generator's image 1"):
        ImageBatch.from_bytes(safetensors.torch.save(tensors))
    del tensors["image.1"]
    with pytest.raises(ValueError, match="lacks the tensor"):
        ImageBatch.from_bytes(safetensors.torch.save(tensors))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content.update(version=5), "format version is 5"),
        (lambda content: content["images"][0].pop("grid"), "lacks the field 'grid'"),
        (lambda content: content["images"][0].update(source="xyz"), "16 hexadecimal"),
        (lambda content: content["images"][0]["fingerprint"].pop(), "24 numbers"),
        (lambda content: content["images"][0]["grid"].update(height=-2), "positive"),
        (lambda content: content["images"][0]["settings"].update(resize="nearest"), "resize must be"),
    ],
)
def test_damaged_json_is_named(damage, words):
    content = json.loads((FIXTURES / "record-v1.json").read_text())
    damage(content)
    with pytest.raises(ValueError, match=words):
        Record.from_json(json.dumps(content))


def test_a_damaged_tensor_is_named():
    tensor = Record.from_json((FIXTURES / "record-v1.json").read_text()).to_tensor()
    for damaged, words in ((tensor.float(), "cast to"), (tensor[:, :-1], "must be shaped"), (tensor + 3, "version 5")):
        with pytest.raises(ValueError, match=words):
            Record.from_tensor(damaged)
