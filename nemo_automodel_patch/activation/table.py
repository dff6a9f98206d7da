"""Every patch that we apply. The hook, `status()`, `doctor` and the docs all draw from this table."""


class Patch:
    """A change to an outside module, made right after that module is imported.

    Attributes:
        target: the module whose import triggers the patch.
        installer: "module:function" under `integrations`, called with the target module and an `Edits`.
            Its module must not import the target at the top, because the two may be imported in either order.
        reason, retire: why the patch exists, and when it can go.
        announced: whether going live is the process's one visible log line.
        guards_models: whether a failure makes every model class of the target refuse to run.
    """

    # Not a dataclass: this file is imported at start-up, and `dataclasses` alone takes longer than the budget.
    def __init__(
        self,
        name: str,
        *,
        target: str,
        installer: str,
        reason: str,
        retire: str,
        announced: bool = False,
        guards_models: bool = False,
    ) -> None:
        self.name = name
        self.target = target
        self.installer = installer
        self.reason = reason
        self.retire = retire
        self.announced = announced
        self.guards_models = guards_models


PATCHES = (
    Patch(
        "strict-insertion",
        target="nemo_automodel.components.models.nemotron_omni.model",
        installer="automodel.forward:install",
        reason="AutoModel cuts image and sound features to fit the placeholders, and trains on the wrong picture.",
        retire="AutoModel checks each item against its own placeholders and raises.",
        announced=True,
        guards_models=True,
    ),
    Patch(
        "composite-model",
        target="nemo_automodel._transformers.registry",
        installer="automodel.registry:install",
        reason="AutoModel before 0.7 cannot load Nemotron 3.5 Super.",
        retire="The pinned AutoModel has its own class for that architecture.",
    ),
    Patch(
        "radio-state-dict",
        target="nemo_automodel.components.models.nemotron_omni.state_dict_adapter",
        installer="automodel.adapter:install",
        reason="AutoModel 0.7 exports RADIO's q, k and v unfused, and leaves transformers' RADIO attention unloaded.",
        retire="AutoModel's adapter fuses them on export and knows transformers' names.",
    ),
    Patch(
        "fsdp-vision",
        target="torch.distributed.fsdp",
        installer="torch_fsdp:install",
        reason="An encoder that is its own FSDP unit is gathered on every call, so ranks with unlike media diverge.",
        retire="AutoModel's parallelizers give every rank the same collectives whatever its media.",
    ),
    Patch(
        "vllm-capture",
        target="vllm.model_executor.models.nano_nemotron_vl",
        installer="vllm.capture:install",
        reason="vLLM does not say which sizes and pixels it used for a request's images.",
        retire="vLLM returns them with each output.",
        announced=True,
    ),
)
