"""The composite model at toy size, and inputs for it."""

from itertools import chain

import torch
import torch.nn.functional as F

from tests.support import reference
from tests.support.reference import FIRST_WORD, IMAGE, IMAGE_END, IMAGE_START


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
