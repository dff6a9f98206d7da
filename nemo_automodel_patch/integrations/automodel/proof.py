"""Proves the protection by its effect: a mismatch goes through the installed class."""

import importlib
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from ...errors import AlignmentError
from . import toy
from .shape import CLASS, MODULE


class _Unchecked(Exception):
    """A model without weights was asked for them."""


def run_mismatch() -> tuple[bool, str]:
    """Whether the installed class refuses 16 features for 4 placeholders, and what it did."""
    model = _model()
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, 128, 128), toy.prompt([4]), imgs_sizes=torch.tensor([[128, 128]]))
    except AlignmentError as error:
        return True, f"AlignmentError: {error.misfits[0]}"
    except _Unchecked:
        return False, "16 features for 4 placeholders were accepted without a check"
    return False, "16 features were cut to fit 4 placeholders, and the model returned logits"


def _model() -> Any:
    cls = getattr(importlib.import_module(MODULE), CLASS)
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
