"""Faults for `trained_job`. Each function takes a strength and a seed, and returns a `Fault`."""

import contextlib

import torch
import torch.nn.functional as F

from tests.support import trained_tower
from tests.support.trained_job import WITH_PICTURES, Fault


def _moved(part, strength, seed):
    def weights(healthy):
        noise = torch.Generator().manual_seed(seed)
        return {
            name: (tensor * (1 + strength * torch.randn(tensor.shape, generator=noise))).to(tensor.dtype)
            for name, tensor in healthy.items()
            if name.startswith(part) and tensor.dim() == 2
        }

    return Fault(weights=weights)


def stale_language_model(strength, seed):
    return _moved("language_model.", strength, seed)


def stale_layer(strength, seed):
    return _moved(f"language_model.backbone.layers.{seed % 6}.", strength, seed)


def stale_projector(strength, seed):
    return _moved("mlp1.", strength, seed)


def tower_in_fp8(share, seed):
    """This share of the tower's matrices, from the first on."""

    def weights(healthy):
        rounded = list(trained_tower.in_fp8(healthy).items())
        return dict(rounded[: round(share * len(rounded))])

    return Fault(weights=weights)


def dropped_bias(depth, seed):
    """The MLP's second bias, in the block at this share of the tower's depth."""
    name = f"{trained_tower.PREFIX}blocks.{round(depth * (trained_tower.LAYERS - 1))}.mlp.fc2.bias"
    return Fault(weights=lambda healthy: {name: torch.zeros_like(healthy[name])})


def _some_tokens_changed(share, seed, change):
    noise = torch.Generator().manual_seed(seed)

    def hook(norm, args, output):
        wrong = torch.rand(len(output[0]), 1, generator=noise) < share
        return torch.where(wrong, change(output[0]), output[0]), output[1]

    return Fault(hooks=lambda model: model.language_model.model.norm_f.register_forward_hook(hook))


def rare_outliers(share, seed):
    """This share of the engine's tokens come from a hidden state of the wrong sign, and are tens of nats off."""
    return _some_tokens_changed(share, seed, torch.neg)


def mild_outliers(share, seed):
    """This share come from a hidden state with some channels mixed up, and are a few nats off."""
    return _some_tokens_changed(share, seed, lambda hidden: hidden + 0.3 * hidden.roll(1, -1))


def late_positions(strength, seed):
    """From position 60 on, which is about the second half of most answers, each channel has a wrong scale."""
    scales = 1 + strength * torch.randn(64, generator=torch.Generator().manual_seed(seed))

    def hook(layer, args, kwargs, output):
        late = kwargs["positions"][:, None] >= 60
        return tuple(torch.where(late, part * scales.to(part), part) for part in output)

    def hooks(model):
        return model.language_model.model.layers[-1].register_forward_hook(hook, with_kwargs=True)

    return Fault(hooks=hooks)


def fading_mamba_state(loss, seed):
    """Each Mamba layer's cached state loses this share before each pass, so only decoding is wrong."""

    def hook(mixer, args):
        mixer.kv_cache[1].mul_(1 - loss)

    @contextlib.contextmanager
    def hooks(model):
        first, second = (model.language_model.model.layers[number].mixer for number in (0, 4))
        with first.register_forward_pre_hook(hook), second.register_forward_pre_hook(hook):
            yield

    return Fault(hooks=hooks)


def wrong_picture(share, seed):
    """The learner gets this share of the pictures upside down and with red for blue."""
    wrong = max(round(share * WITH_PICTURES), 1)
    return Fault(pixels=lambda pixels, number: pixels.flip(-3, -2, -1) if number < wrong else pixels)


def other_resize(loss, seed):
    """The learner's pictures were smaller by this share on the way."""

    def pixels(given, number):
        small = F.interpolate(given.float(), scale_factor=1 - loss, mode="bilinear")
        return F.interpolate(small, size=given.shape[-2:], mode="bilinear").to(given)

    return Fault(pixels=pixels)


def other_normalisation(shift, seed):
    return Fault(pixels=lambda pixels, number: pixels * (1 + shift) + shift)


def raw_logprobs(cooling, seed):
    """The job samples at a temperature this far below 1, and vLLM's log-probs do not include it."""
    return Fault(temperature=1 - cooling)


# The least and the greatest strength of each. Most ranges reach from a fault that is lost in the noise to a gross one.
STRENGTHS = {
    stale_language_model: (0.004, 0.03),
    stale_layer: (0.02, 0.2),
    stale_projector: (0.1, 0.6),
    tower_in_fp8: (0.25, 1),
    dropped_bias: (0.25, 1),
    rare_outliers: (0.0005, 0.01),
    mild_outliers: (0.003, 0.06),
    late_positions: (0.03, 0.2),
    fading_mamba_state: (0.1, 1),
    wrong_picture: (0.125, 1),
    other_resize: (0.1, 0.8),
    other_normalisation: (0.15, 1),
    raw_logprobs: (0.03, 0.3),
}
