"""NeMo-RL's fine-tuning, from its data processor to the policy."""

import io
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image, ImageOps

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.integrations.nemo_rl.batches import FIELDS
from tests.support import file_server, nemo_rl_media, vision_processors
from tests.support import nemo_rl_job as job
from tests.support.fine_tuning import awkward_pictures
from tests.support.media_files import waveform
from tests.support.nemo_rl_job import message
from tests.support.omni import framed, stock
from tests.support.vllm_images import data_url, encoded, logo, phone_photo, photo

pytestmark = pytest.mark.automodel


def conversation(slots=300, answer=(6, 7)):
    """A 480x640 image takes 300 placeholders."""
    made = message([], images=())
    pixels = job.NANO([photo(480, 640)], "<image>", "pt")
    packed = job.rl("data.multimodal_utils").PackedTensor
    made |= {name: packed(pixels[name], 0) for name in ("pixel_values", "imgs_sizes")}
    return [made | {"token_ids": torch.tensor(framed(slots))}, message(list(answer), "assistant")]


def sft_data(rows, max_length=1000):
    """Rows 40, 41, ... of a dataset. Only the chat template is left out."""
    processors, spec = job.rl("data.processors"), SimpleNamespace(prompt=None)
    with mock.patch.object(processors, "get_formatted_message_log", lambda messages, *args, **options: messages):
        process = processors.PROCESSOR_REGISTRY["sft_processor"]
        made = [
            process({"task_name": "", "messages": row}, spec, job.NANO, max_length, 40 + n)
            for n, row in enumerate(rows)
        ]
    data = job.train_data(
        [each["message_log"] for each in made], [n for n, each in enumerate(made) if not each["loss_multiplier"]]
    )
    del data["generation_logprobs"]
    return data


@pytest.mark.parametrize("learner", [{}, job.MEGATRON], ids=["automodel", "megatron"])
def test_a_misfit_is_named_by_its_index_in_the_dataset(learner):
    policy = job.policy(config=learner)
    with pytest.raises(AlignmentError, match="sample 1 is row 41 of the dataset"):
        policy.train(sft_data([conversation(), conversation(100)]), None, gbs=2)


def test_it_can_be_masked_and_is_then_counted(monkeypatch, caplog):
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_MAX_MASKED", "0.5")
    policy = job.policy()
    data = sft_data([conversation(), conversation(100)])
    assert policy.train(data, None, gbs=2)["all_mb_metrics"]["images/masked_samples"] == [1]
    assert data["sample_mask"].tolist() == [1, 0] and "row 41 of the dataset" in caplog.text


@pytest.mark.parametrize("bad", [(2000,), (100, ())], ids=["overlong", "no labels"])
def test_a_row_that_trains_nothing_never_stops_the_run(model, bad):
    policy = job.policy()
    policy.train(sft_data([conversation(), conversation(*bad)]), None, gbs=2)
    (received,) = policy.worker_group.received
    assert received["sample_mask"].tolist() == [1, 0] and len(job.forward(model, received).images) == 2


def test_megatrons_workers_get_no_field_of_ours():
    policy = job.policy(config=job.MEGATRON)
    data = sft_data([conversation()])
    policy.train(data, None, gbs=1)
    assert "image_notes" in data and policy.worker_group.received[0].keys() == data.keys() - set(FIELDS)


def through_sft(processor, content):
    datum = {
        "task_name": "",
        "messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "w3"}],
    }
    process = job.rl("data.processors").PROCESSOR_REGISTRY["sft_processor"]
    return process(datum, SimpleNamespace(prompt=None), processor, 2**16, 0)["message_log"][0]


def formatted(messages, processor, *args, **options):
    """`get_formatted_message_log` without a chat template: each part is loaded, and passes the processor."""
    utils, made = job.rl("data.multimodal_utils"), []
    for each in messages:
        parts = each["content"] if isinstance(each["content"], list) else []
        images = [utils.resolve_to_image(part["image"]) for part in parts if "image" in part]
        ids = processor.apply_chat_template([each], tokenize=True)["input_ids"][0] if parts and not images else [3]
        made.append(each | {"token_ids": torch.as_tensor(ids), "pixels": [job.NANO._pixels(image) for image in images]})
    return made


@pytest.mark.parametrize("file", [phone_photo(), logo(), encoded(photo(64, 96))], ids=["turned", "clear", "healthy"])
def test_a_picture_is_trained_on_as_vllm_will_serve_it(file, monkeypatch):
    monkeypatch.setattr(job.rl("data.processors"), "get_formatted_message_log", formatted)
    job.policy()
    content, source = [{"type": "image", "image": data_url(file)}], Image.open(io.BytesIO(file))
    served = Image.alpha_composite(
        Image.new("RGBA", (size := ImageOps.exif_transpose(source)).size, "white"), size.convert("RGBA")
    )
    with stock():
        (before,) = through_sft(job.NANO, content)["pixels"]
    (after,) = through_sft(job.NANO, content)["pixels"]
    assert torch.allclose(after, job.NANO._pixels(served), atol=0.02)
    assert torch.equal(before, after) == (source.size == (96, 64))


def test_so_is_a_picture_behind_a_url(tmp_path, monkeypatch):
    monkeypatch.setattr(
        job.rl("data.processors"),
        "get_formatted_message_log",
        lambda messages, *_, **__: [message([3]) | each for each in messages],
    )
    job.policy()
    with file_server.serving(tmp_path) as server:
        for name, served in awkward_pictures(tmp_path).items():
            url = f"{server.url}/{name}"
            (part,) = through_sft(job.NANO, [{"type": "image", "image": [url]}])["content"]
            assert part["image"] == [url if name == "plain.png" else served]


def test_a_long_sound_gets_vllms_clips_and_their_placeholders(monkeypatch):
    monkeypatch.setattr(job.rl("data.processors"), "get_formatted_message_log", formatted)
    job.policy(processor := nemo_rl_media.processor())
    made = through_sft(processor, [{"type": "audio", "audio": waveform(31 * 16000 + 640)}])
    data = job.train_data([[{key: made[key] for key in made if key != "pixels"}, message([6], "assistant")]])
    assert data["sound_attention_mask"].as_tensor().sum(1).tolist() == [3000, 104]
    assert (made["token_ids"] == 27).sum() == 375 + 13  # the processor counts one more


def test_qwen3_omnis_sound_is_padded_to_a_whole_frame(monkeypatch):
    def heard(messages, processor, *args, **options):
        made = processor(text=["<|audio|>"], audio=[messages[0]["content"][0]["audio"]], return_tensors="pt")
        return [message([3]) | {"frames": made["feature_attention_mask"].sum()}]

    monkeypatch.setattr(job.rl("data.processors"), "get_formatted_message_log", heard)
    job.policy()
    processor = vision_processors.qwen_processor("Qwen3OmniMoeProcessor")
    content = [{"type": "audio", "audio": waveform(16001)}]
    with stock():
        assert through_sft(processor, content)["frames"] == 100
    assert through_sft(processor, content)["frames"] == 101
