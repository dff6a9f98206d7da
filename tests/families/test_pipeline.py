"""Qwen and Gemma 4 under AutoModel's real pipeline on two ranks, fed as its fine-tuning recipe feeds it."""

import copy
import os
from unittest import mock

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from tests.support import vision_models
from tests.support.omni import stock
from tests.support.ranks import on_ranks
from tests.support.vision_processors import ID

pytestmark = [pytest.mark.each_release, pytest.mark.ranks]

LAYERS = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
CONFIGS = {
    "qwen3.5": lambda: vision_models.qwen35("Qwen3_5Config", **LAYERS),
    "qwen3.5-moe": lambda: vision_models.qwen35_moe(**LAYERS),
    "qwen3-vl-moe": lambda: vision_models.qwen(  # its forward knows only the released placeholder
        "Qwen3VLMoeConfig",
        vision_models.EXPERTS | {"num_hidden_layers": 2, "vocab_size": 151656},
        image_token_id=151655,
    ),
}
IMAGES = [[(24, 60)], [(50, 20), (32, 32)]]


def collated(name, rows, model):
    batch = vision_models.batch_of(name, *rows)
    batch["input_ids"][batch["input_ids"] == ID["<|image_pad|>"]] = model.config.image_token_id
    return batch


def gap(pipeline, batch, rows, expected, seen):
    """Runs one step. Returns how far the last stage's logits lie from the `expected` ones."""
    from nemo_automodel.components.datasets.vlm import pp_media

    real, counts = batch["attention_mask"] == 1, {"n_images_per_sample": torch.tensor(list(map(len, rows)))}
    batch = pp_media.wrap_vlm_collate_for_pp(dict, n_microbatches=2)(batch | counts if any(rows) else batch)
    ids = batch.pop("input_ids")
    if hasattr(pipeline, "step"):  # 0.5's would need an older PyTorch, so all batches have one length
        pipeline.update_seq_len(ids.shape[1])
    with pp_media.stage_vlm_media_for_pp(pipeline, pipeline.parts, batch):
        if pipeline.info.has_first_stage:
            pipeline.info.schedule.step(ids, **batch)
            return None
        pipeline.info.schedule.step(target=ids, losses=[], **batch)
    return (torch.cat(seen[-2:]) - expected)[real].abs().max().item()


def gaps_of(name, mesh):
    from nemo_automodel.components.distributed.pipelining import AutoPipeline

    model, seen = vision_models.build(name, CONFIGS[name]()), []
    whole = copy.deepcopy(model)

    def loss(output, target):
        logits = getattr(output, "logits", output)
        seen.append(logits.detach())
        return logits[..., :8].sum()

    images = collated(name, IMAGES, whole)
    ones = torch.ones_like(images["input_ids"])
    text = {"input_ids": 4 + ones.cumsum(1) % 6, "attention_mask": ones, "mm_token_type_ids": 0 * ones}
    axes = whole.model.get_rope_index(**{key: value for key, value in images.items() if "pixel" not in key})[0]
    with stock(), torch.no_grad():
        of_text = vision_models.run(whole, text | {"use_cache": False})
        of_images = vision_models.run(whole, images | {"position_ids": axes, "use_cache": False})
    options = {"patch_inner_model": False, "patch_causal_lm_model": False, "device": torch.device("cpu")}
    pipeline = AutoPipeline(world_mesh=mesh, pp_batch_size=2, dtype=torch.float32, **options).build(model, loss_fn=loss)
    as_text = torch.arange(axes.shape[-1]).repeat(2, 1)
    found = {"text": gap(pipeline, text, [[], []], of_text, seen)}
    for case, given in {"none": {}, "as text": {"position_ids": as_text}, "axes": {"position_ids": axes}}.items():
        found[case] = gap(pipeline, images | given, IMAGES, of_images, seen)
    with mock.patch.dict(os.environ, NEMO_AUTOMODEL_PATCH_MODE="report"):
        found["report"] = gap(pipeline, images, IMAGES, of_images, seen)
    with stock():
        found["stock"] = gap(pipeline, images, IMAGES, of_images, seen)
    return found


def gaps(device):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    return {name: gaps_of(name, mesh) for name in CONFIGS}


def test_the_stages_compute_what_the_unsplit_model_does_and_stocks_do_not():
    for name, found in on_ranks(gaps)[1].items():
        assert max(found[case] for case in ("text", "none", "as text", "axes")) < 1e-5, (name, found)
        assert found["report"] == found["stock"] > 0.01, (name, found)


def gemmas_gaps(device):
    from nemo_automodel.components.distributed.pipelining import AutoPipeline

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    found, seen, rows = {}, [], [[(48, 48)], [(48, 48)]]

    def loss(logits, target):
        seen.append(logits.detach())
        return logits.sum()

    for attention in (None, "vision"):
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        model = vision_models.build("gemma4", vision_models.gemma(**layers, use_bidirectional_attention=attention))
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # a pipeline takes no tie
        images = dict(vision_models.batch_of("gemma4", *rows))
        dummy = images | {"attention_mask": 1 - images["mm_token_type_ids"]}
        with torch.no_grad():
            of_images, of_dummy = (vision_models.run(model, each | {"use_cache": False}) for each in (images, dummy))
        options = {"pp_batch_size": 2, "dtype": torch.float32, "device": device}
        pipeline = AutoPipeline(world_mesh=mesh, **options).build(model, loss_fn=loss)
        gap(pipeline, dummy, rows, of_dummy, seen)  # 0.5 finds the shapes in a first step, which uses up a picture
        if attention is None:
            found["causal config"] = gap(pipeline, images, rows, of_images, seen)
            continue
        with pytest.raises(AlignmentError, match="pp_size"):
            gap(pipeline, images, rows, of_images, seen)
        found["dummy"] = gap(pipeline, dummy, rows, of_dummy, seen)
        with mock.patch.dict(os.environ, NEMO_AUTOMODEL_PATCH_MODE="report"):
            found["report"] = gap(pipeline, images, rows, of_images, seen)
        with stock():
            found["stock"] = gap(pipeline, images, rows, of_images, seen)
    return found


def test_gemmas_images_stop_every_stage_where_stock_would_attend_causally_within_them():
    found = on_ranks(gemmas_gaps)[1]
    assert max(found["causal config"], found["dummy"]) < 1e-5, found
    assert found["report"] == found["stock"] > 0.01, found
