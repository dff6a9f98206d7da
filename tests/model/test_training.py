"""What an RL trainer needs: packing, log-probs, replayed routes, a frozen tower, and AutoModel's own machinery."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from tests.support.composite import (
    assert_same_gradients,
    fresh,
    gradients,
    has_replay,
    load,
    padded,
    pictures,
    prompt,
    random_routes,
    slots,
)
from tests.support.omni import count_calls

pytestmark = pytest.mark.each_release

LENGTHS = [37, 1, 1, 20, 20, 45]  # across chunk boundaries; shorter than the convolution; equal neighbours
BOUNDS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
OWNERS = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))[None]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
PACKINGS = {
    "position_ids": {"position_ids": POSITIONS},
    "cu_seqlens": {"cu_seqlens": F.pad(BOUNDS, (0, 2), value=-1000)[None], "qkv_format": "thd"},
    "seq_lens": {"seq_lens": torch.tensor([LENGTHS])},
    "seq_idx": {"seq_idx": OWNERS.int()},
    "numbered mask": {"attention_mask": OWNERS + 1},
    "mask of pairs": {"_packed_seq_ids": OWNERS + 1, "attention_mask": (OWNERS.T == OWNERS).tril()[None, None]},
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return load()


def documents():
    images = [pictures((64, 96)), [], [], pictures((32, 64), (64, 32)), [], pictures((96, 32))]
    return [prompt(slots(own), length)[:length] for own, length in zip(images, LENGTHS, strict=True)], images


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_equals_unpacked(model, packing):
    ids, images = documents()
    alone = [model(input_ids=one[None], labels=one[None], **padded(own)) for one, own in zip(ids, images, strict=True)]
    total = sum(output.loss * (length - 1) for output, length in zip(alone, LENGTHS, strict=True))
    loss = total / (sum(LENGTHS) - len(LENGTHS))

    row = torch.cat(ids)[None]
    packed = model(input_ids=row, labels=row, **padded([image for own in images for image in own]), **PACKINGS[packing])
    torch.testing.assert_close(packed.logits, torch.cat([output.logits for output in alone], 1), atol=2e-5, rtol=0)
    torch.testing.assert_close(packed.loss, loss)
    assert_same_gradients(gradients(model, packed.loss), gradients(model, loss))


def test_stock_attention_lets_packed_documents_leak(model):
    attention = model.language_model.model.layers["2"].mixer
    stock = type(attention).__base__.forward
    hidden = torch.randn(1, sum(LENGTHS), 64)
    alone = stock(attention, hidden[:, -45:])
    torch.testing.assert_close(attention(hidden, cu_seqlens=BOUNDS)[:, -45:], alone)
    assert (stock(attention, hidden, cu_seqlens=BOUNDS)[:, -45:] - alone).abs().max() > 0.1


@pytest.mark.parametrize("packing", ["position_ids", "cu_seqlens"])
def test_packed_rows_take_the_backbones_path_for_transformer_engine(packing):
    def attend(q, k, v, *, cu_seqlens_q, qkv_format, max_seqlen_q, **options):
        """Stands in for Transformer Engine's kernel."""
        assert (qkv_format, max_seqlen_q) == ("thd", max(LENGTHS))
        owners = torch.bucketize(torch.arange(len(q)), cu_seqlens_q, right=True)
        visible = (owners[:, None] == owners).tril()
        heads = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        return F.scaled_dot_product_attention(*heads, visible, enable_gqa=True)[0].transpose(0, 1)

    model, ids = fresh().train(), prompt([], sum(LENGTHS))[None]
    calls = [{"input_ids": ids, "return_logprobs": scored, **PACKINGS[packing]} for scored in (False, True)]
    expected = [model(**call) for call in calls]
    model.backend.attn = "te"
    for module in model.modules():
        if hasattr(module, "attn_func"):
            module.attn_func = attend
    torch.testing.assert_close([model(**call) for call in calls], expected, atol=2e-5, rtol=0)


def test_several_packed_rows_keep_their_shape(model):
    ids = torch.stack([prompt([], 12), prompt([], 12)])
    positions = torch.tensor([[*range(5), *range(7)], [*range(9), *range(3)]])
    output = model(input_ids=ids, position_ids=positions, logits_to_keep=2, output_hidden_states=True)
    assert output.hidden_states[0].shape == (2, 12, 64)
    expected = torch.cat([model(input_ids=ids[:1, 5:]).logits[:, -2:], model(input_ids=ids[1:, 9:]).logits[:, -2:]])
    torch.testing.assert_close(output.logits, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("pad", [(4, 0), (0, 4), (2, 2)])
def test_padding_changes_nothing(model, pad):
    ids = prompt([], 9)[None]
    arguments = {"input_ids": F.pad(ids, pad), "attention_mask": F.pad(torch.ones_like(ids), pad)}
    real = slice(pad[0], pad[0] + 9)
    torch.testing.assert_close(model(**arguments).logits[:, real], model(input_ids=ids).logits, atol=2e-5, rtol=0)
    expected = F.pad(model(input_ids=ids, return_logprobs=True).logprobs, pad)
    torch.testing.assert_close(model(**arguments, return_logprobs=True).logprobs, expected, atol=2e-5, rtol=0)


def test_the_mtp_head_trains_and_stays_within_documents():
    model = fresh().train()
    ids = [prompt([], 11), prompt([], 7)]
    alone = torch.cat([model(input_ids=one[None]).mtp_per_depth_h[0] for one in ids], 1)
    (packed,) = model(input_ids=torch.cat(ids)[None], seq_lens=torch.tensor([[11, 7]])).mtp_per_depth_h
    torch.testing.assert_close(packed, alone, atol=2e-5, rtol=0)
    assert gradients(model, (packed * torch.randn_like(packed)).sum())[
        "language_model.mtp.layers.0.eh_proj.weight"
    ].any()


def test_logprobs_follow_temperature_and_sampling_masks(model, monkeypatch):
    monkeypatch.setattr("nemo_automodel_patch.model.logprobs.ROWS", 7)
    images = pictures((64, 32))
    ids = torch.stack([prompt(slots(images), 20), prompt([], 20)])
    labels = ids.where(torch.arange(20) >= 8, -100)
    temperature = torch.rand(2, 20) + 0.5
    allowed = torch.stack([ids, (ids + 1) % 128, (ids + 5) % 128, torch.full_like(ids, -1)], -1)
    allowed[:, 10] = -1  # empty
    allowed[:, 11, 0] = -1  # lacks the token
    allowed[:, 12, 1:] = -1  # left no choice

    logits = model(input_ids=ids, **padded(images)).logits
    expected = torch.zeros(2, 20)
    for row, at in (labels != -100).nonzero().tolist():
        choices = [token for token in allowed[row, at].tolist() if token >= 0]
        choices = choices if ids[row, at] in choices else list(range(128))
        expected[row, at] = (logits[row, at - 1, choices] / temperature[row, at]).log_softmax(0)[
            choices.index(ids[row, at])
        ]

    sampling = {"temperature": temperature, "sampling_mask": allowed}
    output = model(input_ids=ids, **padded(images), labels=labels, return_logprobs=True, **sampling)
    assert output.logits is None
    torch.testing.assert_close(output.logprobs, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(output.loss, -expected.sum() / 24)
    weights = torch.randn(2, 20)
    assert_same_gradients(*(gradients(model, (scores * weights).sum()) for scores in (output.logprobs, expected)))
    assert torch.equal(model(input_ids=ids, **padded(images)).logits, logits)  # the head is itself again


def test_logprobs_never_hold_the_whole_sequence_of_logits(model, monkeypatch):
    monkeypatch.setattr("nemo_automodel_patch.model.logprobs.ROWS", 16)
    model.set_output_embeddings(torch.nn.Linear(64, 1001, bias=False).requires_grad_(False))  # a width like no other
    rows, kept = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (1001,) and not function.is_view:
                rows.append(result.numel() // 1001)
            return result

    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        model(input_ids=prompt([], 200)[None], return_logprobs=True).loss.backward()
    assert max(rows) == 16
    assert kept
    assert not any(1001 in shape for shape in kept)


def test_a_batch_with_nothing_to_score_still_reaches_every_weight(model):
    ids = prompt([], 9)[None]
    for options in ({}, {"return_logprobs": True}):
        loss = model(input_ids=ids, labels=torch.full_like(ids, -100), **options).loss
        found = gradients(model, loss)
        assert loss == 0
        assert not found["language_model.lm_head.weight"].any()
        assert not found["language_model.model.embed_tokens.weight"].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": 0.7}, "return_logprobs=True"),
        ({"return_logprobs": True, "temperature": 0.0}, "positive"),
        ({"return_logprobs": True, "temperature": torch.ones(3)}, r"\[batch, 1\]"),
        ({"return_logprobs": True, "sampling_mask": torch.ones(1, 6, 128, dtype=torch.bool)}, "token ids shaped"),
        ({"return_logprobs": True, "sampling_mask": torch.full((1, 6, 2), 128)}, "below 128"),
        ({"return_logprobs": True, "labels": torch.full((1, 6), -1)}, "below 128"),
        ({"return_logprobs": True, "logits_to_keep": 1}, "logits_to_keep"),
        ({"labels": torch.ones(1, 5, dtype=torch.long)}, "`labels` is shaped"),
        ({"attention_mask": torch.ones(1, 5)}, "`attention_mask` is shaped"),
        ({"attention_mask": torch.tensor([[0, 1, 0, 1, 1, 1]])}, "hides tokens inside"),
        ({"past_key_values": ()}, "past_key_values"),
        ({"cp_size": 2, "cu_seqlens": torch.tensor([0, 4, 12])}, "only the attention backend 'te'"),
        ({"cp_size": 2, "return_logprobs": True}, "context parallelism"),
    ],
)
def test_bad_arguments_are_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(input_ids=prompt([], 6)[None], **arguments)


def with_routes_seen(model, **arguments):
    seen = []
    gates = [model.language_model.model.layers[index].mixer.gate for index in "13"]
    hooks = [gate.register_forward_hook(lambda gate, args, output: seen.append(output[1])) for gate in gates]
    output = model(**arguments)
    for hook in hooks:
        hook.remove()
    return output, torch.stack(seen, 1)[None]


def test_replay_uses_the_given_experts_or_says_that_it_cannot(model):
    ids, routes = prompt([], 30)[None], random_routes(30)
    if not has_replay():
        with pytest.raises(UnsupportedUpstreamError, match="router replay"):
            model(input_ids=ids, routed_experts=routes)
        return
    own, own_routes = with_routes_seen(model, input_ids=ids)
    replayed, seen = with_routes_seen(model, input_ids=ids, routed_experts=routes.to(torch.uint8))
    assert torch.equal(seen, routes[:, :, [1, 3]])
    assert not torch.allclose(replayed.logits, own.logits, atol=1e-2)
    assert gradients(model, replayed.logits.square().sum())["language_model.model.layers.1.mixer.gate.weight"].any()
    for same in (own_routes, torch.full_like(routes, -1), None):
        assert torch.equal(model(input_ids=ids, routed_experts=same).logits, own.logits)
    for bad, message in ((routes[:, 1:], "must be integers shaped"), (routes + 1, "names expert 4")):
        with pytest.raises(ValueError, match=message):
            model(input_ids=ids, routed_experts=bad)


def test_replay_agrees_with_automodels_own():
    if not has_replay():
        pytest.skip("this release has no router replay")
    from nemo_automodel.components.moe.router_replay import RouterReplay

    ids, routes = prompt([], 30)[None], random_routes(30)
    RouterReplay.clear_registry()
    model = load(moe_overrides={"enable_routing_replay": True})
    ours = model(input_ids=ids, routed_experts=routes).logits
    with RouterReplay.replay([routes[0, :, 1], routes[0, :, 3]]):
        assert torch.equal(model(input_ids=ids).logits, ours)
    RouterReplay.clear_registry()


@pytest.mark.parametrize("wrapped", ["layers", "mixers"])
def test_activation_checkpointing_recomputes_each_pass_with_its_own_routes(model, wrapped):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    ids = prompt([], 30)[None]
    passes = [None, random_routes(30), random_routes(30)] if has_replay() else [None]

    def loss():
        packing = {"seq_lens": torch.tensor([[10, 20]]), "return_logprobs": True}
        return sum(model(input_ids=ids, routed_experts=routes, **packing).loss for routes in passes)

    expected = gradients(model.train(), loss())
    if wrapped == "layers":
        model.gradient_checkpointing_enable()
    else:
        for layer in model.language_model.model.layers.values():
            layer.mixer = checkpoint_wrapper(layer.mixer)
    found = {name.replace("._checkpoint_wrapped_module", ""): value for name, value in gradients(model, loss()).items()}
    assert_same_gradients(found, expected)


def test_a_frozen_tower_leaves_the_projector_trainable():
    model, images = load(freeze_tower=True).train(), pictures((64, 32))
    ids = prompt(slots(images))[None]
    found = gradients(model, model(input_ids=ids, labels=ids, **padded(images)).loss)
    assert not any(name.startswith("vision_model") for name in found)
    assert all(found[f"vision_projector.{name}"].any() for name, _ in model.vision_projector.named_parameters())


def test_the_tower_runs_once_and_every_form_of_pixels_gives_the_same(model):
    images, calls = pictures((64, 32), (32, 96), (64, 64)), []
    ids = prompt(slots(images))[None]
    model.vision_model.register_forward_pre_hook(lambda tower, args: calls.append(len(args[0])))
    logits = model(input_ids=ids, **padded(images)).logits
    assert calls == [3]
    assert torch.equal(model(images, ids).logits, logits)
    assert torch.equal(model(images, ids[0]).logits, logits)


def test_the_feature_cache_encodes_each_image_once(monkeypatch):
    model, images = load(freeze_tower=True), pictures((64, 32), (32, 96))
    images.append(images[0])
    arguments = {"input_ids": prompt(slots(images))[None], **padded(images)}
    expected = model(**arguments).logits
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB", "1")
    calls = count_calls(model.vision_model)
    for training in (False, True):  # a log-prob pass, and then the one that trains
        model.vision_model.train(training)
        torch.testing.assert_close(model(**arguments).logits, expected, atol=1e-5, rtol=0)
    assert calls == [2]


@pytest.mark.parametrize("runs", [[2, 8], [8, 1], [10], []])
def test_media_that_do_not_fit_are_refused_before_the_tower_runs(model, runs):
    model.vision_model.register_forward_pre_hook(lambda *_: pytest.fail("the tower ran"))
    with pytest.raises(AlignmentError):
        model(input_ids=prompt(runs)[None], **padded(pictures((64, 128), (64, 32))))


def test_pixels_that_come_with_ready_embeddings_must_fit(model):
    ids = prompt([2])[None]
    arguments = {"input_ids": ids, "inputs_embeds": model.get_input_embeddings()(ids)}
    expected = model(inputs_embeds=arguments["inputs_embeds"]).logits
    assert torch.equal(model(**arguments, **padded(pictures((64, 32)))).logits, expected)
    with pytest.raises(AlignmentError):
        model(**arguments, **padded(pictures((64, 64))))


def test_lora_reaches_the_backbone_the_tower_and_the_logprobs(model):
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    targets = ["*.q_proj", "*.in_proj", "*.qkv", "*.lm_head"]
    apply_lora_to_linear_modules(model, PeftConfig(target_modules=targets, dim=2, use_triton=False))
    images = pictures((64, 32))
    output = model(input_ids=prompt(slots(images))[None], **padded(images), return_logprobs=True)
    found = gradients(model, output.loss)
    assert all("lora" in name for name in found)
    assert {name.split(".")[-3] for name, gradient in found.items() if gradient.any()} == {t[2:] for t in targets}
