"""What releases stored still opens and works. Version 1 is from 0.1.0, 2 and 3 from 0.2.0, and 4 from 0.3.0."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.rollout import (
    ImageBatch,
    ImageSettings,
    Level,
    Record,
    SoundSettings,
    VideoSettings,
    reproduce,
    verify,
)
from tests.support import nemo_rl_job as job
from tests.support.omni import framed, rows
from tests.support.vllm_images import photo

HERE = Path(__file__).parent


def stored(version):
    """The record from its JSON, its tensor, and the batch. vLLM 0.25.1 made the pixels from source.png."""
    tensor = torch.tensor(json.loads((HERE / f"record-v{version}.tensor.json").read_text()))
    batch = ImageBatch.from_bytes((HERE / f"batch-v{version}.safetensors").read_bytes())
    return Record.from_json((HERE / f"record-v{version}.json").read_text()), tensor, batch


@pytest.fixture(scope="module")
def model():
    from nemo_automodel_patch.tools.doctor import toy

    return toy.build()


@pytest.mark.parametrize("version", [1, 2])
def test_every_form_of_the_record_opens_whole_and_verifies(version):
    record, tensor, batch = stored(version)
    written = json.loads((HERE / f"record-v{version}.json").read_text())["images"][0]
    settings = written.pop("settings")
    for opened in (record, Record.from_tensor(tensor), batch.record):
        image = json.loads(opened.to_json())["images"][0]
        assert written.items() <= image.items() and settings.items() <= image["settings"].items()

    source = Image.open(HERE / "source.png")
    made = reproduce([source], [2], ImageSettings(), record)
    assert made.levels == verify(batch.pixel_values, None, [2], ImageSettings(), record=record, images=[source])
    assert made.levels == [Level.PIXELS]
    torch.testing.assert_close(made.pixel_values, batch.pixel_values, rtol=0, atol=1e-5)


def test_version_2_is_what_is_written_for_images():
    record, tensor, batch = stored(2)
    assert record[0].sealed and batch.levels == [Level.PIXELS]
    assert record.to_json() == (HERE / "record-v2.json").read_text().strip() and torch.equal(record.to_tensor(), tensor)


def test_version_3_opens_whole_and_verifies_a_video_and_a_sound():
    """vLLM 0.25.1 made the record from source-frames.npy and source.wav."""
    text, tensor = (HERE / "record-v3.json").read_text(), json.loads((HERE / "record-v3.tensor.json").read_text())
    record = Record.from_json(text)
    assert record.to_json() == Record.from_tensor(torch.tensor(tensor)).to_json() == text.strip()
    video = np.load(HERE / "source-frames.npy"), {"fps": 2, "frames_indices": [0, 3, 6]}
    assert reproduce([video], [6, 6], VideoSettings(), record).levels == [Level.PIXELS]
    assert reproduce([HERE / "source.wav"], [3], SoundSettings(), record).levels == [Level.PIXELS]


def test_version_4_opens_whole_and_in_the_prompts_order():
    """vLLM 0.25.1 made the record from source-frames.npy, source.png and source.wav, in that order."""
    text, tensor = (HERE / "record-v4.json").read_text(), json.loads((HERE / "record-v4.tensor.json").read_text())
    record = Record.from_json(text)
    assert record.to_json() == Record.from_tensor(torch.tensor(tensor)).to_json() == text.strip()
    assert record.to_tensor().tolist() == tensor
    assert record.ordered and [entry.kind for entry in record.entries] == ["video", "image", "sound"]
    video = np.load(HERE / "source-frames.npy"), {"fps": 2, "frames_indices": [0, 3, 6]}
    assert reproduce([video], [6, 6], VideoSettings(), record).levels == [Level.PIXELS]
    assert reproduce([HERE / "source.png"], record.token_counts, ImageSettings(), record).levels == [Level.PIXELS]
    assert reproduce([HERE / "source.wav"], [3], SoundSettings(), record).levels == [Level.PIXELS]


@pytest.mark.automodel
def test_forward_checks_rows_of_both_versions_in_one_tensor(model):
    (_, first, batch), (_, second, _) = stored(1), stored(2)
    inputs = {"input_ids": rows(framed(2, 2)), "image_record": torch.cat([first, second])}
    pixels = torch.cat([batch.pixel_values] * 2).bfloat16()
    assert torch.equal(model(pixels, **inputs).logits, model(pixels, inputs["input_ids"]).logits)
    with pytest.raises(AlignmentError, match="row 0, image 0: the size is right"):
        model(torch.cat([-batch.pixel_values, batch.pixel_values]).bfloat16(), **inputs)


def replayed(name, seed=0, **changes):
    """A rollout from a replay buffer of release 0.1.0, which kept everything in `image_notes`."""
    packed, pixels = (
        job.rl("data.multimodal_utils").PackedTensor,
        reproduce([photo(768, 1024, seed)], [494], ImageSettings()),
    )
    message = job.message(framed(494)) | {"pixel_values": packed(pixels.pixel_values, 0, pad_to_max_shape=True)}
    message |= {"imgs_sizes": packed(pixels.imgs_sizes.int(), 0), "num_frames": packed(torch.tensor([1]), 0)}
    message["image_notes"] = json.dumps(json.loads((HERE / name).read_text()) | changes)
    return [message, job.message([6], "assistant")]


@pytest.mark.automodel
@pytest.mark.usefixtures("fresh_job")
class TestNotes:
    def test_their_records_are_counted_and_checked_beside_new_ones(self, model):
        policy = job.gym_policy()
        new = [job.message(framed(300), images=[photo(480, 640)]), job.message([6], "assistant")]
        data = job.train_data([replayed("notes-v1-repaired.json"), new])
        assert job.step(policy, data) == {"geometry_reproduced": 2, "repaired": 1}
        assert len(job.forward(model, job.sent(policy, data)).images) == 2
        with pytest.raises(AlignmentError, match="row 0, image 0: the size is right"):
            job.forward(model, job.sent(policy, job.train_data([replayed("notes-v1-repaired.json", seed=1)])))

    def test_an_image_without_a_record_is_counted(self, model):
        policy = job.gym_policy()
        data = job.train_data([replayed("notes-v1-repaired.json", images=[[1, False, None]])])
        assert job.step(policy, data) == {"count_matched": 1} and job.forward(model, job.sent(policy, data)).images

    def test_their_refusals_stop_the_run(self):
        with pytest.raises(AlignmentError, match="sample 0, turn 0, image 0: 1024x1024 pixels") as caught:
            job.step(job.gym_policy(), job.train_data([replayed("notes-v1.json")]))
        refusal = json.loads((HERE / "notes-v1.json").read_text())["refusal"]
        misfit = refusal["misfits"][0] | {"size": (1024, 1024), "sample": 0, "turn": 0}
        assert (caught.value.code, dataclasses.asdict(caught.value.misfits[0])) == ("ambiguous-grid", misfit)

    def test_a_later_version_is_named(self):
        job.gym_policy()
        with pytest.raises(ValueError, match="format version 2"):
            job.train_data([replayed("notes-v1.json", version=2)])


@pytest.mark.automodel
@pytest.mark.usefixtures("fresh_job")
class TestMessages:
    def test_one_with_finished_pixels_and_a_packed_record_trains(self, model):
        """Release 0.3.0 made this record in Gym's actor, of three screens that vLLM had shrunk."""

        def data(seeds):
            packed, policy = job.rl("data.multimodal_utils").PackedTensor, job.gym_policy()
            made = reproduce([photo(1080, 1920, seed) for seed in seeds], [1323] * 3, ImageSettings(max_model_len=4096))
            fields = {"pixel_values": made.pixel_values, "imgs_sizes": made.imgs_sizes.int()}
            fields["num_frames"] = torch.ones(3, dtype=torch.int64)
            fields["image_record"] = torch.tensor(json.loads((HERE / "message-record-0.3.json").read_text()))
            message = job.message(framed(1323) * 3) | {name: packed(value, 0) for name, value in fields.items()}
            return policy, job.train_data([[message, job.message([6], "assistant")]])

        assert job.step(*data([0, 1, 2])) == {"geometry_reproduced": 3, "repaired": 3}
        with pytest.raises(AlignmentError, match="row 0, image 0: the size is right"):
            job.forward(model, job.sent(*data([3, 1, 2])))

    @pytest.mark.parametrize("field", ["media_sources", "prompt_sources"])
    def test_sources_of_version_1_give_their_picture(self, field):
        """The file is red on the left, and transparent on the right."""
        policy, text = job.gym_policy(), (HERE / "sources-v1.json").read_bytes()
        packed = job.rl("data.multimodal_utils").PackedTensor(torch.tensor(list(text), dtype=torch.uint8), 0)
        flat = Image.new("RGB", (64, 48), "white")
        flat.paste("red", (0, 0, 32, 48))
        expected = job.NANO([flat], "<image>")
        ids = framed(int(expected["num_tokens"][0]))
        message = job.message(ids) | {field: json.loads(text) if field == "media_sources" else packed}
        sent = job.sent(policy, job.train_data([[message, job.message([6], "assistant")]]))
        assert torch.equal(sent["pixel_values"].as_tensor(), expected["pixel_values"].bfloat16())


@pytest.mark.automodel
@pytest.mark.parametrize("version", [1, 2])
def test_a_trace_of_each_version_is_scored(version):
    from tests.support import parity

    words = "--half", "learner", "--trace", Path(__file__).with_name(f"trace-v{version}")
    found = parity.report(*words, "--model", parity.model("nano", "bfloat16"))
    assert found["verdict"]["code"] == "agree" and found["rows"][0]["media"] == ["image"]
