"""Gives Prime-RL a Nemotron Omni where it has none, and guards the way into whichever one it builds."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from ... import settings
from ...activation.control import is_gone, is_live
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core.fit import Item, fit
from ...core.runs import find_runs
from ...errors import refusal, warn_once
from ...families.nemotron_omni import NemotronOmni
from ...fsdp import forward as fsdp
from ...fsdp.opt_in import MODEL_MARK, register
from ...insertion.check import COUNTS, MASK, RECORD
from ...media.image.settings import config_settings, learner_settings
from ...readback import read
from .adapter import MODEL_TYPES, is_omni
from .tally import trainer

TYPES, IMAGE = "mm_token_type_ids", 1  # Prime-RL's mask of slots, and its value for an image's
_OURS = f"{__package__}.omni"


def install(module: ModuleType, edits: Edits) -> None:
    def get_model(call: Call) -> Any:
        model = call()
        trainer.takes_images = getattr(call["config"], "vlm", None) is not None
        trainer.is_omni = is_omni(model.config.model_type)
        if trainer.takes_images:
            settings.validate()
        if trainer.is_omni and trainer.takes_images and not settings.reporting():
            register(model.model, opted_in=True)  # Prime-RL's own class calls its tower once for each image
        return model

    wrap(edits, module, "get_model", get_model, "config", report=get_model)
    # Our class is built from the parts of one layout. On a later one, Prime-RL says itself that it has no such model.
    if not is_gone("prime_rl.multimodal.registry"):
        classes = required(sys.modules["prime_rl.trainer.models"], "_CUSTOM_VLM_MAPPING")
        if not is_omni(list(classes)):
            _register_ours(module, classes, edits)


def _register_ours(module: ModuleType, classes: dict[str, type], edits: Edits) -> None:
    from prime_rl.utils import vlm
    from transformers import AutoConfig

    from ...model.config import NanoOmniConfig, NemotronHOmniConfig
    from .omni import NemotronHOmniForPrimeRL

    def setup_processor(call: Call) -> Any:
        """Prime-RL allows its own classes no checkpoint's code, and so no processor. Its settings are enough."""
        if not trainer.is_omni or "prime_rl.trainer.rl.data" not in sys.modules:  # fine-tuning would call it
            return call()
        config = NemotronHOmniConfig.of(AutoConfig.from_pretrained(call["config"].name))
        folder = config.local_folder()
        known = learner_settings(folder) if folder else config_settings(config.to_dict())
        return SimpleNamespace(image_processor=known)

    wrap(edits, module, "setup_processor", setup_processor, "config", report=setup_processor)
    for config_class in (NemotronHOmniConfig, NanoOmniConfig):
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    for model_type in MODEL_TYPES:
        edits.set_item(classes, model_type, NemotronHOmniForPrimeRL)
        edits.set_item(vlm.VLM_REGISTRY, model_type, vlm.VLMModelInfo("model.vision_model", "model.language_model"))


def install_slots(module: ModuleType, edits: Edits) -> None:
    """Lets into an Omni model only the pixels that we have made, each image for a run of its own."""

    def forward(call: Call) -> Any:
        model, media = call["model"], call["mm_kwargs"]
        if not is_omni(model.config.model_type):
            if media and not (is_live("prime-rl-sources") or is_live("prime-rl-pictures")):
                warn_once("Prime-RL has loaded images in a way that we do not know, so they are NOT checked.")
            return call()
        if media and RECORD not in media:
            why = "its pixels were not made by this package. Only RL with `prime_rl.trainer.multimodal` is supported"
            raise refusal("this batch for Nemotron Omni", why)
        if type(model.model).__module__ == _OURS:  # it checks the record and the runs itself
            return call()
        if media:
            _check_runs(call)
            call["mm_kwargs"] = {name: value for name, value in media.items() if name != RECORD}
        root = fsdp.root_of(model.model) if MODEL_MARK in vars(model.model) else None
        with fsdp.as_if_gathered(model.model, root, call["input_ids"].device):
            return call()

    def report(call: Call) -> None:
        if is_omni(call["model"].config.model_type) and call["mm_kwargs"]:
            _check_runs(call)

    wrap(edits, module, "forward", forward, f"model input_ids mm_kwargs {TYPES}", report=report)


def _check_runs(call: Call) -> None:
    """Holds each image to its own run in the mask of slots. Prime-RL's class compares the totals."""
    host = read({"ids": call["input_ids"], MASK: call[TYPES] == IMAGE, COUNTS: call["mm_kwargs"][COUNTS]})
    tokens = NemotronOmni.of_config(vars(call["model"].config)).tokens["image"]
    runs = find_runs(host["ids"], tokens, has_media=True, valid=host[MASK])
    fit(runs, [Item(features) for features in host[COUNTS].reshape(-1).tolist()])
