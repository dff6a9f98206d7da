"""Calls of kernels and waits for the device, counted: none may grow with the images, documents or layers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_automodel_patch.insertion.cache import Lookup
from nemo_automodel_patch.model.config import TowerConfig
from nemo_automodel_patch.model.tower import RadioTower
from tests.support.composite import has_replay, load, padded, pictures, random_routes, slots
from tests.support.device_reads import DeviceReads
from tests.support.flash import flash_on_the_cpu
from tests.support.omni import framed

pytestmark = pytest.mark.automodel

CACHE = "NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB"


def packed(count):
    """One row of `count` documents, each with an image of its own size."""
    images = pictures(*[(32 * (1 + index % 5), 32 * (1 + index // 5)) for index in range(count)])
    documents = [torch.tensor(framed(run)) for run in slots(images)]
    positions = torch.cat([torch.arange(len(ids)) for ids in documents])
    return {"input_ids": torch.cat(documents)[None], "position_ids": positions[None], **padded(images)}


def automodels_own():
    from nemo_automodel_patch.tools.doctor import toy
    from tests.support import timm_tower

    return toy.build(tower=timm_tower.TimmTower)


@pytest.mark.parametrize("count", [2, 40])
def test_attention_is_one_call_a_layer(count):
    inputs = packed(count)
    with flash_on_the_cpu() as calls:
        load(dtype=torch.bfloat16)(**inputs)
        assert [call["window_size_right"] == 0 for call in calls] == [False, False, True]  # the tower's, the backbone's


@pytest.mark.parametrize("cache", ["0", "64"])
@pytest.mark.parametrize("count", [1, 7])
def test_the_composite_waits_once_whatever_it_is_asked(count, cache, monkeypatch):
    monkeypatch.setenv(CACHE, cache)
    model, inputs = load(), packed(count)
    model.vision_model.requires_grad_(False)
    ids = inputs["input_ids"]
    inputs |= {"return_logprobs": True, "temperature": torch.ones(ids.shape), "sampling_mask": ids[..., None]}
    inputs |= {"routed_experts": random_routes(ids.shape[1])} if has_replay() else {}
    for _ in ("a miss", "a hit"):
        with DeviceReads(only="nemo_automodel_patch") as reads:
            model(**inputs).logprobs.sum().backward()
        assert reads.calls == ["cpu"]


def test_automodels_class_waits_once_with_the_cache(monkeypatch):
    monkeypatch.setenv(CACHE, "64")
    model, inputs = automodels_own(), packed(7)
    model.vision_model.requires_grad_(False)
    for _ in ("a miss", "a hit"):
        with DeviceReads(only="nemo_automodel_patch") as reads:
            model(**inputs)
        assert reads.calls == ["cpu"]
    assert len(model.vision_model.feature_cache.entries) == 7


class Operations(TorchDispatchMode):
    """Counts operations, and the values that they write."""

    count = values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += 1
        self.values += result.numel() if isinstance(result, torch.Tensor) and not function.is_view else 0
        return result


def test_a_cache_hit_costs_the_device_no_more_for_a_larger_tower(monkeypatch):
    monkeypatch.setenv(CACHE, "64")
    images, costs = pictures((32, 32)), []
    for layers in (4, 32):
        tower = RadioTower(TowerConfig(hidden_size=256, num_hidden_layers=layers, max_img_size=64)).requires_grad_(
            False
        )
        Lookup(tower, images).features([0], lambda _, tower=tower: [tower(images)])
        with Operations() as operations:
            Lookup(tower, images).features([0], pytest.fail)
        costs.append(operations)
    assert costs[1].count <= costs[0].count + 2 and costs[1].values <= 1.1 * costs[0].values
