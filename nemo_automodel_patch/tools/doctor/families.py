"""`doctor`'s test of each checked family: the installed class must refuse an image with too few placeholders.

The check comes before `forward`, so the models need a config and no weights, and no GPU package can get in the way.
"""

import copy
import importlib
from typing import Any

import torch
import transformers

from ...activation.table import Patch
from ...errors import AlignmentError
from ...families.registry import family_of_class

_LOADED_CLASS = "Qwen2_5_VLForConditionalGeneration"  # one that AutoModel's loader takes from transformers


def run_mismatch(patch: Patch) -> tuple[bool, str]:
    """Whether the model that a lenient `patch` covers refuses the mismatch, and what happened."""
    family = family_of_class(patch.model or _LOADED_CLASS)
    options, image = copy.deepcopy(family.example)
    module = importlib.import_module(patch.target)
    model = _hollow(module, patch.model, options) if patch.model else _loaded(module)
    placeholder, start, end = family.of_model(model).tokens["image"]
    arguments = {"pixel_values": torch.zeros(1, 3, 64, 64)} | {name: torch.tensor(each) for name, each in image.items()}
    ids = torch.tensor([[1, start, placeholder, placeholder, end, 1]])
    try:
        model(input_ids=ids, **arguments)
    except AlignmentError as error:
        return True, f"AlignmentError: {error.misfits[0]}"
    except Exception as error:  # it went on to the weights
        return False, f"the mismatch was accepted without a check ({type(error).__name__})"
    return False, "the mismatch was accepted"


def _hollow(module: Any, name: str, options: dict[str, Any]) -> Any:
    """An instance of the model class `name` that has a config and nothing else."""
    cls, config = getattr(module, name), name.replace("ForConditionalGeneration", "Config")
    config_class = getattr(cls, "config_class", None) or getattr(module, config, None) or getattr(transformers, config)
    model = cls.__new__(cls)
    torch.nn.Module.__init__(model)
    model.config = config_class(**options)
    return model


def _loaded(loader: Any) -> Any:
    """Builds `_LOADED_CLASS` without weights through AutoModel's loader, whose public entry would need a GPU."""
    config = transformers.Qwen2_5_VLConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1})
    auto = importlib.import_module("nemo_automodel").NeMoAutoModelForImageTextToText
    with torch.device("meta"):
        return loader._init_model(auto, config, "eager", torch.float32, quantization_config=None, force_hf=True)[1]
