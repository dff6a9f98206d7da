"""Makes AutoModel save a LoRA under the checkpoint's module names, in its weights and in its config alike."""

from functools import partial
from types import ModuleType
from typing import Any

from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call, required, wrap
from ...checkpoint import layouts, plan
from ...checkpoint.catalogue import PEFT_PREFIX, is_lora
from ...checkpoint.layouts import HF, Layout
from ...checkpoint.lora import modules_of
from ...checkpoint.state import rearrange, unwrapped
from ...families.registry import family_of_model

_OWN = layouts.automodel(tower="legacy", fp32_holder=True)  # the only tower of the releases that need this
_HAS_ITS_OWN = "map_peft_target_module_to_hf"


def install_weights(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "NemotronOmniStateDictAdapter")
    if hasattr(cls, _HAS_ITS_OWN):
        raise NotNeeded("this AutoModel's adapter renames a LoRA itself")
    wrap(edits, cls, "to_hf", partial(_convert, "state_dict", _OWN, HF), "state_dict")
    wrap(edits, cls, "from_hf", partial(_convert, "hf_state_dict", HF, _OWN), "hf_state_dict")


def install_config(addons: ModuleType, edits: Edits) -> None:
    if hasattr(getattr(addons, "StateDictAdapter", None), _HAS_ITS_OWN):
        raise NotNeeded("this AutoModel asks the model's adapter for these names")
    wrap(edits, addons, "_get_hf_peft_config", _list_modules, "model_state")


def _convert(argument: str, source: Layout, target: Layout, call: Call) -> dict[str, Any]:
    """Renames a LoRA's weights from `source` to `target`, and leaves all other weights to AutoModel's adapter."""
    given = call[argument]
    loras = {name: given.pop(name) for name in list(given) if _is_saved_lora(name) and source.parse(name)}
    converted = rearrange(loras, plan.group(loras, source), target)[0]
    return call() | converted if given or not loras else converted


def _is_saved_lora(name: str) -> bool:
    return name.startswith(PEFT_PREFIX) and is_lora(name)


def _list_modules(call: Call) -> dict[str, Any]:
    """Returns AutoModel's PEFT config, with `target_modules` under the checkpoint's names."""
    config, (model, *other_stages) = call(), call["model_state"].model
    if other_stages or family_of_model(model) is None or not hasattr(model, "state_dict_adapter"):
        return config
    weights = {unwrapped(name): weight for name, weight in model.named_parameters() if is_lora(name)}
    known = {name: weight for name, weight in weights.items() if _OWN.parse(name)}
    saved = [output.name for output in plan.outputs(plan.group(known, _OWN), HF)]
    return config | {"target_modules": modules_of([*saved, *weights.keys() - known.keys()])}
