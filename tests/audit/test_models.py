"""Qwen and Gemma, against transformers' own configs and image processors."""

import functools
import json
import random

import pytest
import transformers
from PIL import Image

from nemo_automodel_patch.tools.audit import models
from tests.support.audit import chat, codes, lines

CHECKPOINTS = {
    "qwen2_vl": ("Qwen2VLConfig", "Qwen2VLImageProcessor", {}),
    "qwen2_5_vl": ("Qwen2_5_VLConfig", "Qwen2VLImageProcessor", {"min_pixels": 3136, "max_pixels": 602112}),
    "qwen3_5": (
        "Qwen3_5Config",
        "Qwen2VLImageProcessor",
        {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 1048576}},
    ),
    "gemma3": ("Gemma3Config", "Gemma3ImageProcessor", {}),
    "gemma4": ("Gemma4Config", "Gemma4ImageProcessor", {"max_soft_tokens": 140}),
}


def save(name, folder):
    config, processor, options = CHECKPOINTS[name]
    getattr(transformers, config)(**{"vision_config": {}} if name == "gemma4" else {}).save_pretrained(folder)
    processor = getattr(transformers, processor)(**options)
    processor.save_pretrained(folder)
    return processor


def tokens(processor, size, /, **options):
    made = processor(images=[Image.new("RGB", size[::-1])], return_tensors="pt", **options)
    if "image_grid_thw" in made:
        return int(made["image_grid_thw"].prod()) // processor.merge_size**2
    return int(made["num_soft_tokens_per_image"][0])


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "gemma3"])
def test_counts_are_the_processors(name, tmp_path):
    processor, side = save(name, tmp_path), functools.partial(random.Random(0).randint, 10, 1600)
    sizes = [(5, 5), (14, 42), (42, 70), (10, 1999), (1999, 10), (48, 48), *((side(), side()) for _ in range(20))]
    model = models.of_checkpoint(tmp_path, 8192, {})
    expected = [tokens(processor, size) for size in sizes]
    assert [grid.tokens for grid in model.learner(sizes)] == expected
    assert model.generator(sizes) == model.learner(sizes)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_images_share_no_budget_but_are_turned_and_laid_over_white(audit, folder, name):
    save(name, folder)
    content = lines(chat(*["big.jpg"] * 3), chat("phone.jpg", "logo.png"), chat(*["big.jpg"] * 70))
    assert codes(audit(content, "--json")[1]) == [(2, 0, "rotated"), (2, 1, "transparent"), (3, None, "refused")]


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen2_5_vl", {"size": {"shortest_edge": 3136, "longest_edge": 200704}}), ("gemma4", {"max_soft_tokens": 70})],
)
def test_arguments_that_only_vllm_gets(audit, folder, name, options):
    processor = save(name, folder)
    (folder / "data.jsonl").write_text(lines(chat("big.jpg")))
    generation = {"vllm_kwargs": {"mm_processor_kwargs": options}}
    policy = {"model_name": str(folder), "max_total_sequence_length": 4096, "generation": generation}
    (folder / "recipe.yaml").write_text(json.dumps({"policy": policy}))
    (finding,) = audit(None, folder / "data.jsonl", "--config", folder / "recipe.yaml", "--json")[1]["findings"]
    expected = tokens(processor, (1536, 2048), **options), tokens(processor, (1536, 2048))
    assert (finding["generator_tokens"], finding["learner_tokens"]) == expected


def test_a_dumps_ids_are_read_with_the_models_own_tokens(audit, folder):
    count = tokens(save("qwen2_5_vl", folder), (1536, 2048))
    config = transformers.AutoConfig.from_pretrained(folder)

    def dump(length):
        ids = [1, config.vision_start_token_id, *[config.image_token_id] * length, config.vision_end_token_id]
        return chat("big.jpg") | {"prompt_token_ids": ids}

    assert codes(audit(lines(dump(count), dump(count - 4)), "--json")[1]) == [(2, 0, "resized")]


def test_an_image_that_qwens_processor_refuses(audit, folder):
    with pytest.raises(ValueError, match="aspect ratio"):
        tokens(save("qwen2_5_vl", folder), (4, 900))
    Image.new("RGB", (900, 4)).save(folder / "rule.png")
    assert codes(audit(lines(chat("rule.png")), "--json")[1]) == [(1, None, "refused")]


def test_another_model_is_refused(audit, folder):
    transformers.LlavaConfig().save_pretrained(folder)
    status, message = audit(lines(chat("big.jpg")))
    assert status == 2 and "'llava'" in message and "Gemma 4" in message
