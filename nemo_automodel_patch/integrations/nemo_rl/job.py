"""Recognises a job that we protect, and describes it to every actor in an environment variable that they inherit."""

import contextlib
import dataclasses
import functools
import json
import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ... import settings
from ...activation.control import is_gone, require
from ...core.runs import Tokens
from ...errors import UnsupportedUpstreamError
from ...families.family import Family
from ...families.registry import FAMILIES, family_named
from ...media.image.settings import ImageSettings
from ...media.sound.geometry import SoundSettings
from ...media.video.geometry import VideoSettings
from .actors import run_in
from .route import AUTOMODEL, RAN_UNPROTECTED, Route

logger = logging.getLogger("nemo_rl.images")  # NeMo-RL shows its own loggers' INFO lines

_early_actors: list[weakref.ref[Any]] = []


@dataclass(frozen=True)
class Vision:
    """How the generator marks and processes this model's images, and its video and sound where those are known."""

    tokens: Tokens
    settings: ImageSettings
    video: VideoSettings | None = None  # once the engines of a job with video have been observed
    sound_tokens: Tokens | None = None
    sound: SoundSettings | None = None

    @classmethod
    def of(cls, family: Family, processor: Any) -> Self:
        images = ImageSettings.from_processor(processor, resize=settings.resize())
        config, sound = checkpoint_config(_checkpoint_of(processor)), SoundSettings()
        with contextlib.suppress(ValueError):  # the engine's record of a sound carries its own settings, and they win
            sound = SoundSettings.from_config(config)
        return cls(family.tokens["image"], images, None, family.tokens.get("clip"), sound)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        video, tokens, sound = (fields.get(name) for name in ("video", "sound_tokens", "sound"))
        others = video and VideoSettings(**video), tokens and Tokens(*tokens), sound and SoundSettings(**sound)
        return cls(Tokens(*fields["tokens"]), ImageSettings(**fields["settings"]), *others)


@dataclass(frozen=True)
class Job:
    """What the driver has found out about the job. Each hook reads it once, with `current`, and passes it on."""

    route: Route = Route(AUTOMODEL, "vllm", 0)  # noqa: RUF009 (frozen). Until the driver says, images are protected.
    vision: Vision | None = None  # None unless the job's media are repaired and sealed
    engines: tuple[str, ...] = ()  # the names of the actors that hold a vLLM engine
    declared: bool = True  # False in a process that no driver has told of a job

    @staticmethod
    def current() -> "Job":
        """Returns the job as it was last declared. Each declaration is parsed once in a process."""
        return _parsed(settings.job())

    def protected_family(self, processor: Any) -> Family | None:
        """Returns `family_of(processor)` if media are repaired here. Raises if a patch of NeMo-RL does not fit."""
        family = family_of(processor) if self.route.repairs else None
        if family is not None:
            require("nemo_rl")
        return family

    def declare(self) -> None:
        """Tells this process, the actors that it starts from now on, and those given to `keep_informed`."""
        settings.set_job(json.dumps(dataclasses.asdict(self)))
        _inform([actor for each in _early_actors if (actor := each()) is not None])


@functools.lru_cache(maxsize=1)
def _parsed(description: str) -> Job:
    if not description:
        return Job(declared=False)
    fields = json.loads(description)
    vision = fields["vision"] and Vision.from_fields(fields["vision"])
    return Job(Route(**fields["route"]), vision, tuple(fields["engines"]))


def keep_informed(actor: Any) -> None:
    """Sends each declaration to an actor that makes pixels, which may start before the engines have been observed."""
    _early_actors.append(weakref.ref(actor))
    _inform([actor])


def _inform(actors: list[Any]) -> None:
    if actors:
        run_in(actors, functools.partial(_take_job, description=settings.job()))


def _take_job(actor: Any, description: str) -> None:
    settings.set_job(description)


def route_of(policy_config: Mapping[str, Any], **known: bool) -> Route:
    """Returns the route of a policy in the installed NeMo-RL. `known` is as for `Route.of`."""
    first = not is_gone("nemo_rl.models.policy.workers.dtensor_policy_worker")
    route = Route.of(policy_config, has_first_dtensor=first, **known)
    try:
        require("nemo_rl")
    except UnsupportedUpstreamError as error:
        if route.learner in RAN_UNPROTECTED:
            return dataclasses.replace(route, obstacle=str(error).partition("\n")[0])
    return route


def family_of(processor: Any) -> Family | None:
    """Returns the strict family of the processor's model, with its token ids, or None for any other model."""
    config = checkpoint_config(_checkpoint_of(processor))
    return next(filter(None, (each.of_processor(processor, config) for each in FAMILIES if each.strict)), None)


def _checkpoint_of(processor: Any) -> str:
    return getattr(getattr(processor, "tokenizer", None), "name_or_path", "")


def known_family(class_name: str, checkpoint: str) -> type[Family] | None:
    """Returns the family of a class name or of a checkpoint's config, if its NeMo-RL batches are known."""
    family = family_named(class_name, checkpoint_config(checkpoint))
    return family if family and family.in_nemo_rl else None


@functools.cache
def checkpoint_config(name: str) -> Mapping[str, Any]:
    """Returns a checkpoint's config.json, from a folder or the hub's local cache, or {} if there is none."""
    if not name:
        return {}
    from transformers import PretrainedConfig

    try:
        return PretrainedConfig.get_config_dict(name, local_files_only=True)[0]
    except (OSError, ValueError):
        return {}
