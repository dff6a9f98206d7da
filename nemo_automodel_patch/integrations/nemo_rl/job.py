"""What the driver knows about the job. It travels in the environment, which NeMo-RL copies into every actor."""

import dataclasses
import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ... import settings
from ...rollout import ImageSettings


@dataclass(frozen=True)
class Vision:
    """How the generator treats this model's images."""

    token: int  # the placeholder's id
    settings: ImageSettings

    @classmethod
    def of(cls, processor: Any) -> Self:
        token = processor.tokenizer.convert_tokens_to_ids(getattr(processor, "image_token", "<image>"))
        return cls(token, ImageSettings.from_processor(processor, resize=settings.resize()))

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["token"], ImageSettings(**fields["settings"]))


@dataclass(frozen=True)
class Job:
    automodel: bool = True  # whether the learner is AutoModel. Until the driver says, images are protected.
    vision: Vision | None = None

    @classmethod
    def of(cls, policy_config: Mapping[str, Any], processor: Any = None) -> Self:
        megatron, dtensor = (policy_config.get(name) or {} for name in ("megatron_cfg", "dtensor_cfg"))
        automodel = not megatron.get("enabled") and bool(dtensor.get("_v2") or not _has_first_dtensor_worker())
        return cls(automodel, Vision.of(processor) if automodel and is_omni(processor) else None)

    @classmethod
    def current(cls) -> Self:
        if not (text := settings.job()):
            return cls()
        fields = json.loads(text)
        vision = fields["vision"] and Vision.from_fields(fields["vision"])
        return cls(fields["automodel"], vision)

    def declare(self) -> None:
        settings.set_job(json.dumps(dataclasses.asdict(self)))


def _has_first_dtensor_worker() -> bool:
    """While it exists it is the default, and it loads the checkpoint's own code instead of AutoModel."""
    return importlib.util.find_spec("nemo_rl.models.policy.workers.dtensor_policy_worker") is not None


def is_omni(processor: Any) -> bool:
    return is_omni_name(type(processor).__name__)


def is_omni_name(name: str) -> bool:
    """A processor's class is remote code, so its name is all there is to go by. Nano's and Super's both fit."""
    return re.fullmatch(r"NemotronH_\w*Omni\w*Processor", name) is not None


def protects(processor: Any) -> bool:
    return is_omni(processor) and Job.current().automodel
