"""The composite model at toy size, and inputs for it."""

import importlib.util
from itertools import chain
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.support import reference
from tests.support.reference import FIRST_WORD, IMAGE, IMAGE_END, IMAGE_START


class TorchOnCpu:
    """`torch` for the loader's own module, which asks for the current GPU even where there is none."""

    cuda = SimpleNamespace(current_device=lambda: torch.device("cpu"))

    def device(self, *place):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def load(kind="super", **options):
    from nemo_automodel_patch import NemotronHOmniForCausalLM

    return NemotronHOmniForCausalLM.from_pretrained(reference.toy_checkpoint(kind), **options)


def fresh(kind="super", **options):
    """With random weights of its own, and so, for "super", with an MTP head."""
    from nemo_automodel_patch import NemotronHOmniForCausalLM
    from nemo_automodel_patch.model.config import NemotronHOmniConfig

    torch.manual_seed(0)
    backend = {"attn": "sdpa", "linear": "torch", "experts": "torch", "dispatcher": "torch"}
    config = NemotronHOmniConfig(**reference.toy_config(kind), dtype="float32")
    model = NemotronHOmniForCausalLM(config, backend, **options)
    model.initialize_weights()
    return model


def words(count):
    return torch.randint(FIRST_WORD, 128, (count,)).tolist()


def prompt(runs, length=0, tokens=(IMAGE_START, IMAGE, IMAGE_END)):
    """Ids with one framed run of each length between words, filled up with words to `length`."""
    start, slot, end = tokens
    ids = [*words(3), *chain.from_iterable([start, *[slot] * run, end, *words(2)] for run in runs)]
    return torch.tensor(ids + words(max(length - len(ids), 0)))


def pictures(*sizes):
    return [torch.randn(3, *size) for size in sizes]


def slots(images):
    return [image[0].numel() // 32**2 for image in images]


def padded(images):
    """The forward's arguments for `images`, as NeMo-RL gives them."""
    if not images:
        return {}
    sizes = torch.tensor([image.shape[1:] for image in images])
    height, width = sizes.amax(0).tolist()
    pixels = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
    return {"pixel_values": torch.stack(pixels), "imgs_sizes": sizes}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def backbone_input(model, **arguments):
    """The keyword arguments that the backbone would get. It is not run."""

    def stop(module, args, kwargs):
        raise StopIteration(kwargs)

    with model.language_model.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            model(**arguments)
        except StopIteration as stopped:
            return stopped.value
    raise AssertionError("the backbone was not called")


def has_replay():
    return importlib.util.find_spec("nemo_automodel.components.moe.router_replay") is not None


def random_routes(length):
    return torch.rand(1, length, 5, 4).argsort(-1)[..., :2]


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for name, expected in theirs.items():
        tolerance = 1e-6 + 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(
            ours[name], expected, atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )
