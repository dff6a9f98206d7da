"""Stops an AutoModel that builds Nemotron Omni from a class that strict insertion never sees."""

from types import ModuleType

from ...activation.edits import Edits
from ...errors import refusal, unbuildable
from .shape import CLASS, MODULE

ARCHITECTURES = ("NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Omni_Reasoning_V3")


def install(registry: ModuleType, edits: Edits) -> None:
    for architecture in ARCHITECTURES:
        home = tuple(registry.MODEL_ARCH_MAPPING.get(architecture, (MODULE, CLASS))[:2])
        if home != (MODULE, CLASS):
            stand_in = unbuildable(
                architecture, refusal(architecture, f"AutoModel now builds it from {'.'.join(home)}")
            )
            edits.set_item(registry.ModelRegistry.model_arch_name_to_cls._extra, architecture, stand_in)
