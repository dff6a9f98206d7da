"""The feature cache never returns what the tower would not: alone, on real towers, and inside AutoModel's class."""

import copy
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nemo_automodel_patch.insertion.cache import FeatureCache, Lookup
from tests.support.omni import assert_same_bits, count_calls, framed, logits_and_gradients, noise, padded, rows, stock
from tests.support.omni import tiles as tiled

SETTING = "NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB"
IMAGE = noise(3, 32, 32).float()


@pytest.fixture(autouse=True, scope="module")
def cache_on():
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv(SETTING, "1")
        yield


def through_cache(tower, image=IMAGE, run=None):
    """The features, and whether the tower ran."""
    run, ran = run or tower, []
    lookup = Lookup(tower, [image])

    def encode(missing):
        ran.append(True)
        return [run(image)]

    return (lookup.features([0], encode) if lookup.is_on else encode([0]))[0], bool(ran)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.options, self.table = {"scale": [1.0]}, torch.ones(32)

    def forward(self, values):
        return values * self.options["scale"][0] * self.table * (2 if self.training else 1)


def small_tower():
    torch.manual_seed(0)
    return nn.ModuleDict({"layers": nn.Sequential(nn.Linear(32, 700), nn.GELU(), nn.Linear(700, 32), Scaled())})


@given(st.integers(0, 3 * 96 * 96 * 4 - 1), st.integers(0, 7))
def test_any_flipped_bit_of_an_image_is_another_image(byte, bit):
    tower, image = nn.Linear(96, 2).requires_grad_(False), noise(3, 96, 96).float()
    other = image.clone()
    other.view(-1).view(torch.uint8)[byte] ^= 1 << bit
    assert [through_cache(tower, each)[1] for each in (image, image.clone(), other)] == [True, False, True]


def test_geometry_and_order_are_part_of_an_image():
    tower, image = nn.Linear(1, 1).requires_grad_(False), noise(3, 128, 256)
    variants = [image, image.view(3, 256, 128), image.flip(0), image.flip(2), image.view(torch.float16)]
    assert all(through_cache(tower, each, run=lambda _: torch.zeros(1))[1] for each in variants)


@given(st.lists(st.lists(st.integers(1, 9), max_size=4), max_size=12), st.integers(0, 60))
def test_it_stays_within_its_bytes_and_keeps_the_latest(calls, capacity):
    cache = FeatureCache()
    for keys in calls:
        cache.keep({key: torch.full([99], key + 0.0)[:key] for key in keys}, capacity)
        assert all(features.tolist() == [key] * key for key, features in cache.entries.items())
        assert sum(entry.untyped_storage().nbytes() for entry in cache.entries.values()) == cache.size <= capacity
        assert 4 * sum(set(keys)) > capacity or set(keys) <= cache.entries.keys()


def shifted(module):
    forward, shift = module.forward, [0.0]
    module.forward = lambda values: forward(values) + shift[0]
    return lambda: shift.__setitem__(0, 1.0)


def dormant_hook(module):
    awake = []
    module.register_forward_hook(lambda module, args, output: output * 2 if awake else None)
    return lambda: awake.append(True)


# Each gets the tower's layers before the first pass, and returns the change to make after it.
CHANGES = {
    "one value": lambda layers: lambda: layers[0].weight[1, 1].add_(1),
    "one value through .data": lambda layers: lambda: layers[0].weight.data[601, 5].add_(1),
    "two rows through .data": lambda layers: lambda: layers[0].weight.data[:2].copy_(layers[0].weight[[1, 0]]),
    "a new .data": lambda layers: lambda: setattr(layers[2].bias, "data", layers[2].bias + 1),
    "a tensor that is no weight": lambda layers: lambda: layers[3].table.data[7].zero_(),
    "a nested attribute": lambda layers: lambda: layers[3].options["scale"].insert(0, 3.0),
    "an activation's option": lambda layers: lambda: setattr(layers[1], "approximate", "tanh"),
    "another layer": lambda layers: lambda: layers.__setitem__(1, nn.ReLU()),
    "the mode": lambda layers: layers.train,
    "a replaced forward": lambda layers: lambda: setattr(layers[1], "forward", torch.relu),
    "the state of a replaced forward": lambda layers: shifted(layers[2]),
    "a new hook": lambda layers: lambda: layers[2].register_forward_hook(lambda module, args, output: -output),
    "a new pre-hook": lambda layers: lambda: layers[2].register_forward_pre_hook(lambda module, args: -args[0]),
    "a hook that wakes up": lambda layers: dormant_hook(layers[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_the_tower_the_result_is_the_towers(change):
    tower = small_tower().requires_grad_(False).eval()
    make_change = CHANGES[change](tower.layers)
    before, _ = through_cache(tower, run=tower.layers)
    assert through_cache(tower, run=tower.layers)[1] == (change == "a hook that wakes up")
    make_change()
    assert not torch.equal(tower.layers(IMAGE), before)
    assert torch.equal(through_cache(tower, run=tower.layers)[0], tower.layers(IMAGE))


@pytest.mark.parametrize("how", ["one value", "a row through .data"])
def test_a_tower_too_large_to_compare_in_each_forward_is_still_followed(how):
    tower = nn.Linear(4096, 2048).requires_grad_(False)
    run = lambda _: tower.weight[5, :16].clone()  # noqa: E731
    assert [through_cache(tower, run=run)[1] for _ in range(2)] == [True, False]
    (tower.weight[5, 3] if how == "one value" else tower.weight.data[5]).add_(1)
    assert torch.equal(through_cache(tower, run=run)[0], run(IMAGE))


def test_a_changed_class_a_global_hook_and_autocast_are_seen(monkeypatch):
    tower = small_tower().requires_grad_(False)
    before, _ = through_cache(tower, run=tower.layers)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        assert torch.equal(through_cache(tower, run=tower.layers)[0], tower.layers(IMAGE))
    assert torch.equal(through_cache(tower, run=tower.layers)[0], before)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(through_cache(tower, run=tower.layers)[0], tower.layers(IMAGE))
    monkeypatch.setattr(Scaled, "forward", lambda self, values: -values)
    assert torch.equal(through_cache(tower, run=tower.layers)[0], tower.layers(IMAGE))


class Counting(nn.Module):
    steps = 0

    def forward(self, values):
        self.steps += 1
        return values * self.steps


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda layers: layers.append(nn.Dropout(0.5)), "draws random numbers"),
        (lambda layers: layers.append(Counting()), "changes as it runs"),
        (lambda layers: layers[0].register_forward_hook(lambda *_: None), "a forward hook on its Linear"),
        (lambda layers: setattr(layers, "lock", threading.Lock()), "cannot be compared"),
        (lambda layers: setattr(layers, "others", [nn.Linear(1, 1)]), "outside itself"),
    ],
)
def test_where_it_cannot_know_it_stays_off_and_says_so_once(spoil, words, warnings):
    tower = small_tower().requires_grad_(False)
    spoil(tower.layers)
    assert all(through_cache(tower, run=tower.layers)[1] for _ in range(3))
    assert warnings().count("The feature cache is off") == warnings().count(words) == 1


def real_tower(kind):
    if kind == "timm":
        from timm.models.vision_transformer import VisionTransformer

        tower = VisionTransformer(32, 16, embed_dim=16, depth=1, num_heads=1)
        return tower, ["qkv"], lambda image: tower.forward_features(image[None])
    radio = pytest.importorskip("transformers.models.radio")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "max_img_size": 64}
    tower = radio.RadioModel(radio.RadioConfig(**sizes))
    return tower, ["q_proj", "v_proj"], lambda image: tower(image[None]).features


@pytest.mark.parametrize("kind", ["timm", "transformers"])
def test_a_real_tower_is_cached_and_follows_pefts_adapters(kind, warnings):
    peft = pytest.importorskip("peft")
    tower, targets, run = real_tower(kind)
    for name in ("first", "second"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), tower, name)
    layers = [module for module in tower.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    seen = []
    for change in (
        lambda layer: layer.set_adapter("first"),
        lambda layer: layer.enable_adapters(False),
        lambda layer: (layer.enable_adapters(True), layer.set_adapter("second")),
        lambda layer: layer.scale_layer(3.0),
    ):
        list(map(change, layers))
        tower.requires_grad_(False).eval()
        seen.append(run(IMAGE))
        found = [through_cache(tower, run=run) for _ in range(2)]
        assert [(torch.equal(features, seen[-1]), ran) for features, ran in found] == [(True, True), (True, False)]
    assert len({features.numpy().tobytes() for features in seen}) == 4 and not warnings()


def test_its_entries_go_where_the_model_goes_and_are_in_no_checkpoint():
    model = nn.ModuleDict({"tower": small_tower().requires_grad_(False)})
    keys = list(model.state_dict())
    features, _ = through_cache(model.tower, run=model.tower.layers)
    assert list(model.state_dict()) == keys and not list(model.buffers())
    assert not copy.deepcopy(model).tower.feature_cache.entries

    weights = copy.deepcopy(model.state_dict())
    model.bfloat16().float().to_empty(device="cpu").load_state_dict(weights)
    model.tower.layers[3].table.fill_(1)
    assert torch.equal(through_cache(model.tower, run=model.tower.layers)[0], features)

    held = list(map(weakref.ref, model.tower.feature_cache.entries.values()))
    model.to("meta")
    assert held and not any(entry() is not None for entry in held)


@pytest.mark.cuda
def test_offloading_frees_the_gpu_and_keeps_the_entries():
    tower, image = nn.Linear(32, 32).requires_grad_(False).cuda(), IMAGE.cuda()
    through_cache(tower, image)
    assert all(entry.is_cpu for entry in tower.cpu().feature_cache.entries.values())
    assert not through_cache(tower.cuda(), image)[1]


@pytest.mark.each_release
class TestInAutoModel:
    INPUTS = {"input_ids": rows(framed(4, 3)), **padded((64, 64), (32, 96))}  # noqa: RUF012

    @pytest.fixture
    def model(self):
        from nemo_automodel_patch.tools.doctor import toy

        model = toy.build()
        model.vision_model.requires_grad_(False)
        model.encoded = count_calls(model.vision_model)
        return model

    @pytest.mark.parametrize("inputs", [INPUTS, {"input_ids": rows(framed(8)), **tiled(1, 1)}], ids=["sizes", "tiles"])
    def test_each_image_is_encoded_once_and_the_bits_are_stocks(self, model, inputs):
        with torch.inference_mode():
            model.eval()(**inputs)
        found = logits_and_gradients(model.train(), **inputs)
        assert sum(model.encoded) == 2
        with stock():
            assert_same_bits(found, logits_and_gradients(model, **inputs))

    def test_other_padding_and_repeats_within_a_batch_are_hits(self, model):
        model(**self.INPUTS)
        first = self.INPUTS["pixel_values"][:1, :, :, :64]
        inputs = {"pixel_values": torch.cat([first, -first, -first]), "input_ids": rows(framed(4, 4, 4))}
        found = [
            model(**inputs, imgs_sizes=[(64, 64)] * 3).logits,
            model(**inputs, image_flags=torch.ones(3, 1)).logits,
        ]
        assert sum(model.encoded) == 3
        with stock():
            assert all(torch.equal(each, model(**inputs, imgs_sizes=[(64, 64)] * 3).logits) for each in found)

    def test_a_swap_to_the_same_weights_costs_no_encoding(self, model):
        model(**self.INPUTS)
        model.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()})
        model(**self.INPUTS)
        assert sum(model.encoded) == 2

    def test_rescaling_automodels_own_lora_is_seen(self, model):
        lora = pytest.importorskip("nemo_automodel.components._peft.lora", exc_type=ImportError)
        layer = lora.patch_linear_module(
            model.vision_model.radio_model.model.blocks[0].attn.qkv, dim=2, use_triton=False
        )
        nn.init.ones_(layer.requires_grad_(False).lora_B.weight)
        before, _ = model(**self.INPUTS).logits, model(**self.INPUTS)
        assert sum(model.encoded) == 2
        layer.scale = 0.0
        found = model(**self.INPUTS).logits
        with stock():
            assert torch.equal(found, model(**self.INPUTS).logits) and not torch.equal(found, before)

    @pytest.mark.parametrize("why", ["not asked for", "trainable"])
    def test_it_stays_off(self, model, monkeypatch, why):
        if why == "trainable":
            model.vision_model.radio_model.model.blocks[0].requires_grad_(True)
        else:
            monkeypatch.delenv(SETTING)
        with torch.no_grad():
            model(**self.INPUTS), model(**self.INPUTS)
        assert sum(model.encoded) == 4
