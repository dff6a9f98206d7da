"""What a recipe asks of the two sides beyond its rows and vLLM's arguments, and what of that `parity` cannot run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..prime_config import PrimeConfig, is_prime_config
from ..recipe_file import opened_recipe, selected

BACKEND = {"attn": "sdpa", "linear": "torch", "experts": "torch", "dispatcher": "torch"}  # the learner's, here
_SIZES = ("tensor_parallel_size", "expert_parallel_size", "context_parallel_size", "pipeline_parallel_size")
_AUTOMODEL: dict[str, object] = dict.fromkeys(_SIZES, 1)
_AUTOMODEL |= {"_v2": True, "lora_cfg.enabled": False, "automodel_kwargs.force_hf": False}
_AUTOMODEL |= {f"automodel_kwargs.backend.{name}": value for name, value in BACKEND.items()}
# Settings below `policy`, each with the only value that `parity` runs.
_RUN = {
    "generation.backend": "vllm",
    "generation.top_p": 1,
    "generation.top_k": -1,
    "generation.quant_cfg": None,
    "generation.vllm_cfg.expert_parallel_size": 1,
    "generation.vllm_cfg.pipeline_parallel_size": 1,
    "generation.vllm_cfg.enforce_eager": True,
    "generation.vllm_cfg.enable_prefix_caching": False,
    "sequence_packing.enabled": False,
    "router_replay.enabled": False,
    "quant_cfg": None,
    "hf_config_overrides": {},
}


@dataclass(frozen=True)
class Asked:
    """How the rows are run. The trace keeps it for the learner's half.

    Attributes:
        raw_logprobs: whether vLLM reports its log-probs from before the temperature. A learner always applies it.
        template: more arguments for `apply_chat_template`.
    """

    temperature: float = 1.0
    raw_logprobs: bool = False
    template: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    not_compared: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, int | float) or not self.temperature > 0:
            raise ValueError(f"the recipe's temperature must be a positive number, not {self.temperature!r}")

    @property
    def generator_temperature(self) -> float:
        return 1.0 if self.raw_logprobs else self.temperature


def of_recipe(path: Path, overrides: Sequence[str]) -> tuple[Asked, dict[str, str]]:
    """Returns what the recipe asks, and the arguments for vLLM that it implies. Raises `ValueError`."""
    if is_prime_config(path):
        keys = "orchestrator.train.sampling.temperature", "orchestrator.sampling.temperature"
        temperature = PrimeConfig(path, overrides).first(float, *keys)
        return Asked(temperature or 1.0, not_compared=["Prime-RL's trainer and its server's settings"]), {}
    with opened_recipe(path, overrides) as config:

        def value(key: str) -> Any:
            return selected(config, f"policy.{key}")

        template, unrun = value("tokenizer.chat_template_kwargs") or {}, list(_unrun(value))
        own = value("tokenizer.chat_template") or "default"
        if own.endswith(".jinja") and not Path(own).is_file():
            unrun.append(f"the template {own}, which is not here")
        elif own.lower() != "default":
            template["chat_template"] = Path(own).read_text(encoding="utf-8") if own.endswith(".jinja") else own
        engine = {"logprobs_mode": value("generation.vllm_cfg.logprobs_mode") or "raw_logprobs"}  # vLLM's default
        engine |= {"dtype": value("precision")} if value("precision") else {}
        temperature = value("generation.temperature")
        return Asked(1.0 if temperature is None else temperature, False, template, (), unrun), engine


def _unrun(value: Callable[[str], Any]) -> Iterator[str]:
    run: dict[str, object] = dict(_RUN)
    if value("megatron_cfg.enabled"):
        yield "Megatron as the learner"
    else:
        run |= {f"{name}.{key}": only for name in ("dtensor_cfg", "automodel_cfg") for key, only in _AUTOMODEL.items()}
    precision = value("generation.vllm_cfg.precision")
    if precision and "float" not in precision:
        yield f"{precision} in vLLM"
    elif precision:
        run["precision"] = precision  # both sides run in one dtype
    run["tokenizer.name"] = value("model_name")
    for key, only in run.items():
        if value(key) not in (None, only):
            yield f"`{key}: {value(key)}`"
