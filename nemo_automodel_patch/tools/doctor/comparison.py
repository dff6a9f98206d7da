"""Runs mismatched images through AutoModel's toy Omni model, and reports the outcome for `demo` and `doctor`."""

import importlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ... import rollout, settings
from ...activation.control import apply, revert
from ...errors import AlignmentError
from ...media.pixels import padded
from . import toy

# Two processors that disagree, as a generator with a tight context and a learner do.
SMALL = rollout.ImageSettings(min_num_patches=300, max_num_patches=400)
LARGE = rollout.ImageSettings(min_num_patches=1400, max_num_patches=1600)


@dataclass(frozen=True)
class Comparison:
    name: str
    placeholders: list[int]
    features: list[int]
    stock: str
    patched: str


def compare(first: Path, second: Path) -> Iterator[Comparison]:
    if not settings.enabled():
        raise ValueError(f"{settings.SWITCH}=0 switches the patch off, so there is nothing to compare")
    a, b = ({size: _processed(path, size) for size in (SMALL, LARGE)} for path in (first, second))
    model = toy.build().eval()
    # name, the images that the prompt was made for, the images that the learner has
    for name, prompted, given in (
        ("a match", [a[SMALL]], [a[SMALL]]),
        ("excess features", [a[SMALL]], [a[LARGE]]),
        ("too few features", [a[LARGE]], [a[SMALL]]),
        ("two images", [a[SMALL], b[SMALL]], [a[LARGE], b[LARGE]]),
        ("swapped sizes", [b[SMALL], a[LARGE]], [a[LARGE], b[SMALL]]),
    ):
        placeholders, features = _counts(prompted), _counts(given)
        inputs = {"input_ids": toy.prompt(placeholders), **_batch(given)}
        stock, logits = _run_stock(model, inputs, placeholders, features)
        yield Comparison(name, placeholders, features, stock, _run_patched(model, inputs, logits))


def _processed(path: Path, how: rollout.ImageSettings) -> Tensor:
    try:
        (image,) = rollout.pin([path], how)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    (grid,) = rollout.plan([(image.height, image.width)], how)
    return rollout.reproduce([image], [grid.tokens], how).pixel_values[0]


def _counts(images: Sequence[Tensor]) -> list[int]:
    return [image[0].numel() // (2 * toy.PATCH) ** 2 for image in images]


def _batch(images: Sequence[Tensor]) -> dict[str, Tensor]:
    return {"pixel_values": padded(images), "imgs_sizes": torch.tensor([image.shape[1:] for image in images])}


@torch.no_grad()
def _run_stock(
    model: Any, inputs: dict[str, Tensor], placeholders: list[int], features: list[int]
) -> tuple[str, Tensor | None]:
    seen: dict[str, Tensor] = {}
    revert()
    try:
        with (
            model.vision_projector.register_forward_hook(lambda _, args, out: seen.update(features=out[0])),
            model.language_model.register_forward_pre_hook(lambda _, args, kw: seen.update(kw), with_kwargs=True),
        ):
            logits = model(**inputs).logits
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}", None
    finally:
        apply()
    slots = seen["inputs_embeds"][inputs["input_ids"] == toy.IMAGE]
    if not torch.equal(slots, seen["features"][: len(slots)]):
        return "returns logits", logits
    return "\n".join(["returns logits", *_contents(placeholders, features)]), logits


def _contents(placeholders: list[int], features: list[int]) -> Iterator[str]:
    """Describes which images' features each run holds, given that stock fills the placeholders in order."""
    owners = [image for image, size in enumerate(features) for _ in range(size)]
    for run, (start, stop) in enumerate(pairwise(accumulate(placeholders, initial=0))):
        shares = Counter(owners[start:stop]).items()
        held = (f"{share} of image {image}'s {features[image]} features" for image, share in shares)
        yield f"run {run} holds {' and '.join(held)}"


@torch.no_grad()
def _run_patched(model: Any, inputs: dict[str, Tensor], stock: Tensor | None) -> str:
    try:
        logits = model(**inputs).logits
    except AlignmentError as error:
        return f"AlignmentError: {error}"
    same = stock is not None and torch.equal(logits, stock)
    return "returns the same logits, bit for bit" if same else "returns other logits"


class _Unchecked(Exception):
    """The forward went past the check, and asked the weightless model for its embeddings."""


def run_mismatch() -> tuple[bool, str]:
    """Gives the installed class 16 features for 4 placeholders. Returns whether it refused, and the outcome."""
    model = _model_or_shell()
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, 128, 128), toy.prompt([4]), imgs_sizes=torch.tensor([[128, 128]]))
    except AlignmentError as error:
        return True, f"AlignmentError: {error.misfits[0]}"
    except _Unchecked:
        return False, "16 features for 4 placeholders were accepted without a check"
    return False, "16 features were cut to fit 4 placeholders, and the model returned logits"


def _model_or_shell() -> Any:
    cls = getattr(importlib.import_module(toy.MODULE), toy.CLASS)
    try:
        return toy.build()
    except ImportError:
        # Its constructor needs timm, which users of the composite may lack. The check runs before any weight is used.
        model = cls.__new__(cls)
        torch.nn.Module.__init__(model)
        model.img_context_token_id, model.patch_size, model.downsample_ratio = toy.IMAGE, toy.PATCH, 0.5
        model.language_model = SimpleNamespace(get_input_embeddings=_no_weights)
        return model


def _no_weights() -> NoReturn:
    raise _Unchecked
