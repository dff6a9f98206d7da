"""Inputs for AutoModel's toy Omni model, and its stock behaviour to compare with."""

from contextlib import contextmanager
from unittest import mock

import torch

import nemo_automodel_patch

IMAGE, OPEN, CLOSE = 18, 19, 20
SOUND, SOUND_OPEN, SOUND_CLOSE = 27, 28, 29
WORD = 5


@contextmanager
def stock():
    nemo_automodel_patch.revert()
    try:
        yield
    finally:
        nemo_automodel_patch.apply()


@contextmanager
def sound_as_in_vllm(model):
    """Sets by hand what stock gets wrong about the sound encoder, so that all the rest can be compared with it."""
    with mock.patch.object(model.sound_encoder.eval(), "input_scale", 1.0):
        yield
    model.sound_encoder.train(model.training)


def framed(*lengths, token=IMAGE):
    ids = [WORD]
    for length in lengths:
        ids += [token + 1, *[token] * length, token + 2, WORD]
    return ids


def rows(*lists):
    width = max(map(len, lists))
    return torch.tensor([row + [0] * (width - len(row)) for row in lists])


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def padded(*sizes):
    pixels = noise(len(sizes), 3, max(h for h, _ in sizes), max(w for _, w in sizes))
    for image, (height, width) in zip(pixels, sizes, strict=True):
        image[:, height:] = image[:, :, width:] = 0
    return {"pixel_values": pixels, "imgs_sizes": torch.tensor(sizes)}


def tiles(*flags):
    """Tiles of 4 features each."""
    return {"pixel_values": noise(len(flags), 3, 64, 64), "image_flags": torch.tensor(flags)[:, None]}


def logits_and_gradients(model, **inputs):
    model.zero_grad(set_to_none=True)
    torch.manual_seed(0)  # the sound encoder has dropout
    logits = model(**inputs).logits
    logits.float().square().mean().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert tensor.isfinite().all(), name
        assert torch.equal(found[name].contiguous().view(torch.uint8), tensor.contiguous().view(torch.uint8)), name


def count_calls(module, what=len):
    """A list that gets `what(input)` for each call of `module`. A hook would switch the feature cache off."""
    calls = []

    class Counting(type(module)):
        def forward(self, given, *args, **kwargs):
            calls.append(what(given))
            return super().forward(given, *args, **kwargs)

    Counting.__module__ = type(module).__module__
    module.__class__ = Counting
    return calls


class _Embedded(Exception):
    pass


def embeddings(model, *args, **inputs):
    """What the language model is given, and its other keyword arguments. It is not run."""

    def stop(module, args, kwargs):
        raise _Embedded(kwargs)

    with model.language_model.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            model(*args, **inputs)
        except _Embedded as reached:
            return reached.args[0].pop("inputs_embeds"), reached.args[0]
    raise AssertionError("the language model was not called")
