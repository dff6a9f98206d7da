"""Qwen and Gemma prompts through NeMo-RL's data processor, against what a real vLLM engine makes of them."""

import io

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from tests.support import nemo_rl_job as job
from tests.support import vllm_engine
from tests.support.media_files import waveform
from tests.support.nemo_rl_checked import IMAGE, KINDS, Checkpoint
from tests.support.omni import stock
from tests.support.vllm_images import awkward_files, data_url, encoded, photo

pytestmark = pytest.mark.vllm

FILES = awkward_files() | {"plain.png": encoded(photo(90, 130)), "plain.jpg": encoded(photo(90, 130), "JPEG")}
FILES["opaque-alpha.png"] = encoded(photo(90, 130).convert("RGBA"))
FILES["palette.png"] = encoded(photo(90, 130).quantize(8), transparency=2)
SAMPLE = ["plain.jpg", "phone.jpg", "turned-3.png", "logo.png"]
HEALTHY = {"plain.png", "plain.jpg", "opaque-alpha.png", "page.png", "gray.jpg"}


@pytest.fixture(scope="module", params=KINDS)
def engine(request, tmp_path_factory):
    checkpoint = Checkpoint(request.param, tmp_path_factory.mktemp("checkpoint"))
    options = {"mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"image": 2, "video": 0}, "max_model_len": 512}
    return checkpoint, *vllm_engine.start(checkpoint.folder, **options)


def generated(engine, datum):
    """The ids and the pixels that vLLM sends to its model."""
    checkpoint, llm, core = engine
    request = {"prompt": datum["vllm_content"], "multi_modal_data": {"image": datum["vllm_images"]}}
    llm.generate([request], vllm_engine.one_token(), use_tqdm=False)
    pixels = torch.cat([feature.data.get_data()["pixel_values"] for feature in core.requests[-1].mm_features])
    if pixels.dtype == torch.uint8:  # from 0.35 on, the model scales them. A patch lists channel by channel.
        images = checkpoint.processor.image_processor
        scaling = images.do_rescale, images.rescale_factor, images.do_normalize, images.image_mean, images.image_std
        pixels = images.rescale_and_normalize(pixels.reshape(len(pixels), 3, 1, -1), *scaling)
    return core.requests[-1].prompt_token_ids, pixels.flatten()


def trained(datum):
    (message,) = datum["message_log"]
    return message["token_ids"].tolist(), message["pixel_values"].as_tensor().flatten()


def same(ours, theirs):
    return ours[0] == theirs[0] and torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize("form", ["opened", "url"])
def test_the_learner_gets_what_vllm_gets_and_what_stock_gets_right_keeps_its_bits(engine, form):
    checkpoint, wrong = engine[0], set()
    policy = checkpoint.policy()
    source = data_url if form == "url" else lambda content: Image.open(io.BytesIO(content))
    names = FILES if checkpoint.config.model_type == "qwen2_5_vl" else SAMPLE  # vLLM decodes alike for every family
    # The processor itself cannot decode these from a string.
    names = [name for name in names if form == "opened" or not name.endswith((".tiff", ".bmp"))]
    with stock():
        befores = [checkpoint.prompt([source(FILES[name])]) for name in names]
    for name, before in zip(names, befores, strict=True):
        on_stock = generated(engine, before)
        right = same(trained(before), on_stock)
        wrong |= set() if right else {name}

        after = checkpoint.prompt([source(FILES[name])])
        assert same(trained(after), generated(engine, after)), name
        keyed = "transparency" in before["vllm_images"][0].info and before["vllm_images"][0].mode == "RGB"
        if right or not keyed:  # the generator keeps its picture
            assert same(trained(after), on_stock), name
            data = job.train_data([[*after["message_log"], job.message([6], "assistant")]])
            assert job.step(policy, data).get("repaired", 0) == (not right), name
    assert not wrong & HEALTHY and {"phone.jpg", "turned-3.png"} <= wrong
    assert ("logo.png" in wrong) == (form == "opened")  # NeMo-RL drops a file's transparency for both sides


def test_each_of_several_images_is_its_own(engine):
    engine[0].policy()
    datum = engine[0].prompt([photo(64, 200), data_url(FILES["phone.jpg"])])
    assert same(trained(datum), generated(engine, datum))


def two_turns(checkpoint, llm):
    """A batch for training after two turns on the plain path, of which the second is sent as ids."""
    batch, generation = (
        job.batch_of([checkpoint.prompt([photo(100, 160)])]),
        job.generation(llm, vllm_engine.one_token()),
    )
    for _ in range(2):
        job.respond(generation, batch)
        batch["message_log"][0].append(job.message([7]))
        batch["vllm_content"] = [None]
    return job.train_data(batch["message_log"])


def test_a_second_turn_has_the_learners_prompt(engine):
    checkpoint, llm, core = engine
    with stock():
        ours = int((two_turns(checkpoint, llm)["input_ids"] == IMAGE).sum())
    assert core.requests[-1].prompt_token_ids.count(IMAGE) == 2 * ours - 1

    policy = checkpoint.policy(job.MEGATRON)
    data = two_turns(checkpoint, llm)
    assert data["input_ids"][0, :-2].tolist() == core.requests[-1].prompt_token_ids
    assert job.step(policy, data) == {"count_matched": 1} and policy.protected


def test_report_mode_lets_vllm_expand_it_again_and_counts_that(engine, report_mode):
    checkpoint, llm, core = engine
    policy = checkpoint.policy(job.MEGATRON)
    data = two_turns(checkpoint, llm)
    assert core.requests[-1].prompt_token_ids.count(IMAGE) > (data["input_ids"] == IMAGE).sum()
    assert job.step(policy, data) == {"would_repair": 1} and report_mode == {("repair", "image", "expanded-twice"): 1}


@pytest.mark.parametrize("engine", ["qwen2.5-vl"], indirect=True)
def test_an_engine_with_other_size_limits_stops_the_job(engine):
    checkpoint, limits = engine[0], {"size": {"shortest_edge": 56**2, "longest_edge": 90**2}}
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "max_model_len": 512, "mm_processor_kwargs": limits}
    policy, (llm, _) = checkpoint.policy(job.MEGATRON), vllm_engine.start(checkpoint.folder, **options)
    with pytest.raises(AlignmentError, match=r"sample 0, turn 0, image 0: 8 placeholders, but 24") as caught:
        job.step(policy, two_turns(checkpoint, llm))
    assert caught.value.code == "sized-differently"


def test_qwen3_omni_hears_a_sound_as_vllm_pads_it(tmp_path, monkeypatch):
    from vllm.config import ModelConfig
    from vllm.multimodal import MULTIMODAL_REGISTRY

    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    checkpoint = Checkpoint("qwen3-omni", tmp_path)
    config = ModelConfig(model=str(tmp_path), max_model_len=1024, dtype="float32", mm_processor_cache_gb=0)
    processor = MULTIMODAL_REGISTRY.create_processor(config)
    checkpoint.policy(job.MEGATRON)

    def agreement(samples):
        """Whether the learner has vLLM's ids, and whether it has its features."""
        datum = checkpoint.prompt([], others=[{"type": "audio", "audio": waveform(samples)}])
        text = checkpoint.processor.tokenizer.encode(datum["vllm_content"])
        sent = processor(text, processor.info.parse_mm_data({"audio": datum["vllm_audios"]}))
        (message,), theirs = datum["message_log"], sent["mm_kwargs"].get_data()["input_audio_features"]
        ours = message["input_features"].as_tensor()[0]
        return message["token_ids"].tolist() == sent["prompt_token_ids"], torch.equal(ours, theirs)

    whole, one_more_frame, one_more_token = 16000, 16000 + 160 + 80, 16001
    with stock():
        found = [agreement(samples) for samples in (whole, one_more_frame, one_more_token)]
    assert found == [(True, True), (True, False), (False, False)]
    for samples in (whole, one_more_frame, one_more_token, 16000 * 7 + 8 * 160 + 159, 16000 * 45 + 1):
        assert agreement(samples) == (True, True), samples
