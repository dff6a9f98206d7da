"""Recognises a job that we protect, and tells every actor. NeMo-RL copies the driver's environment into each."""

import dataclasses
import functools
import importlib.util
import json
import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ... import settings
from ...activation.control import families, require
from ...core.runs import Tokens
from ...families.family import Family
from ...record.image_settings import ImageSettings
from .actors import run_in

logger = logging.getLogger("nemo_rl.images")  # NeMo-RL shows its own loggers' INFO lines

_early_actors: list[weakref.ref[Any]] = []


@dataclass(frozen=True)
class Vision:
    """How the generator marks and processes this model's images."""

    tokens: Tokens
    settings: ImageSettings

    @classmethod
    def of(cls, family: Family, processor: Any) -> Self:
        return cls(family.tokens["image"], ImageSettings.from_processor(processor, resize=settings.resize()))

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(Tokens(*fields["tokens"]), ImageSettings(**fields["settings"]))


@dataclass(frozen=True)
class Job:
    automodel: bool = True  # whether the learner is AutoModel. Until the driver says, images are protected.
    vision: Vision | None = None
    engines: tuple[str, ...] = ()  # the names of the actors that hold a vLLM engine

    @classmethod
    def current(cls) -> Self:
        fields = json.loads(settings.job() or json.dumps(vars(cls())))
        vision = fields["vision"] and Vision.from_fields(fields["vision"])
        return cls(fields["automodel"], vision, tuple(fields["engines"]))

    def declare(self) -> None:
        """Tells this process, the actors that it starts from now on, and those of `keep_informed`."""
        settings.set_job(json.dumps(dataclasses.asdict(self)))
        _inform([actor for each in _early_actors if (actor := each()) is not None])


def keep_informed(actor: Any) -> None:
    """For an actor that makes pixels, and starts while the engines and the policy still do."""
    _early_actors.append(weakref.ref(actor))
    _inform([actor])


def _inform(actors: list[Any]) -> None:
    if actors:
        run_in(actors, functools.partial(_take_job, description=settings.job()))


def _take_job(actor: Any, description: str) -> None:
    settings.set_job(description)


def uses_automodel(policy_config: Mapping[str, Any]) -> bool:
    """True unless the config positively chooses another learner, so that a renamed key cannot switch us off."""
    megatron, dtensor = (policy_config.get(name) or {} for name in ("megatron_cfg", "dtensor_cfg"))
    # While the first DTensor worker exists it is the default, and it loads the checkpoint's own code.
    first = importlib.util.find_spec("nemo_rl.models.policy.workers.dtensor_policy_worker") is not None
    return not megatron.get("enabled") and not (first and dtensor and not dtensor.get("_v2"))


def family_of(processor: Any) -> Family | None:
    """The family of the processor's model, if we know it."""
    config = checkpoint_config(getattr(getattr(processor, "tokenizer", None), "name_or_path", ""))
    return next(filter(None, (family.of_processor(processor, config) for family in families().values())), None)


def family_of_model(model: Any) -> Any:
    """The family of a model whose `forward` is strict, or None."""
    classes = {cls.__name__ for cls in type(model).__mro__}
    return next((each.of_model(model) for each in families().values() if classes & set(each.model_classes)), None)


def protected_family(processor: Any) -> Family | None:
    """`family_of`, unless another learner trains. Stops the job if NeMo-RL has changed under any of our patches."""
    family = family_of(processor) if Job.current().automodel else None
    if family is not None:
        require("nemo_rl")
    return family


@functools.cache
def checkpoint_config(name: str) -> Mapping[str, Any]:
    """The config.json beside a tokenizer, from a folder or the hub's local cache. Empty if there is none."""
    if not name:
        return {}
    from transformers import PretrainedConfig

    try:
        return PretrainedConfig.get_config_dict(name, local_files_only=True)[0]
    except (OSError, ValueError):
        return {}
