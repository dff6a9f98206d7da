"""Lets a job resume from a save in which some parameters have no optimiser state, such as an unused encoder's."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...checkpoint import dcp
from ...checkpoint.state import unwrapped
from ...errors import CheckpointError
from ...families.registry import family_of_model

# The parameter's name, or its number where AutoModel saves the optimiser's own state dict.
_STATE_OF = re.compile(r"optim\.state\.(.+)\.[^.]+")


def install(module: ModuleType, edits: Edits) -> None:
    from torch.distributed.checkpoint import state_dict

    create_state = required(state_dict, "_init_optim_state")

    def load(call: Call) -> Any:
        """Gives the optimiser state for exactly the saved parameters, because the loader asks the files for it."""
        (model, *other_stages), optimizers = _listed(call["model"]), _listed(call["optimizer"])
        if other_stages or len(optimizers) != 1 or family_of_model(model) is None:
            return call()
        optimizer, saved = optimizers[0], _with_state(Path(call["weights_path"], "optim"))
        names = {weight: unwrapped(name) for name, weight in model.named_parameters()}
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        unused = [weight for number, weight in enumerate(weights) if not {names.get(weight), str(number)} & saved]
        if len(unused) < len(weights):
            create_state(optimizer)
            for weight in unused:
                optimizer.state.pop(weight, None)  # its first gradient creates it, as in an unbroken run
        return call()

    wrap(edits, required(module, "Checkpointer"), "load_optimizer", load, "optimizer model weights_path")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _with_state(folder: Path) -> set[str]:
    """Returns the parameters that have state in a save. It is empty if the save is remote or cannot be read."""
    try:
        return {match[1] for match in map(_STATE_OF.fullmatch, dcp.saved_names(folder)) if match}
    except (CheckpointError, OSError):
        return set()
