"""Recognises a job that we protect, and describes it to every actor in an environment variable that they inherit."""

import contextlib
import dataclasses
import functools
import json
import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ... import settings
from ...activation.control import is_gone, require
from ...checkpoint.hub import cached_folder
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
    family: Family | None = None  # None if the package stands aside
    observed: bool = False  # whether the vLLM workers have been found to have this package, and their settings seen
    declared: bool = True  # False in a process that no driver has told of a job

    @staticmethod
    def current() -> "Job":
        """Returns the job as it was last declared. Each declaration is parsed once in a process."""
        return parsed(settings.job())

    @property
    def follows_engine(self) -> bool:
        """Whether a prompt takes the engine's ids where those differ."""
        return self.vision is not None and not settings.reporting()

    def protected_family(self, processor: Any) -> Family | None:
        """Returns `family_of(processor)` if media are repaired here. Raises if a patch of NeMo-RL does not fit."""
        family = family_of(processor) if self.route.repairs else None
        if family is not None:
            require("nemo_rl")
        return family

    def declare(self) -> None:
        """Tells this process, the actors that it starts from now on, and those given to `keep_informed`."""
        settings.set_job(json.dumps(dataclasses.asdict(self) | {"family_class": type(self.family).__name__}))
        _inform([actor for each in _early_actors if (actor := each()) is not None])


@functools.lru_cache(maxsize=1)
def parsed(description: str) -> Job:
    """Returns the job that `Job.declare` has described so."""
    if not description:
        return Job(declared=False)
    fields = json.loads(description)
    vision = fields["vision"] and Vision.from_fields(fields["vision"])
    family = fields["family"]
    if family is not None:
        cls: Any = next(each for each in FAMILIES if each.__name__ == fields["family_class"])
        family = cls(**family | {"tokens": {unit: Tokens(*ids) for unit, ids in family["tokens"].items()}})
    return Job(Route(**fields["route"]), vision, tuple(fields["engines"]), family, fields["observed"])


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
    own_code = runs_own_code(checkpoint_config(policy_config.get("model_name", "")))
    route = Route.of(policy_config, has_first_dtensor=first, own_code=own_code, **known)
    if not is_gone("nemo_rl.models.automodel.router_replay"):  # later releases replay routes themselves
        route = dataclasses.replace(route, replay=False)
    try:
        require("nemo_rl", *needs(route))
    except UnsupportedUpstreamError as error:
        if route.learner in RAN_UNPROTECTED or settings.reporting() or not route.strict:
            return dataclasses.replace(route, obstacle=str(error).partition("\n")[0])
    return route


def needs(route: Route) -> list[str]:
    """Returns the names of the `niche` patches without which a job on this route cannot be protected."""
    return [f"nemo-rl-plane-{part}" for part in ("rows", "write", "payload", "policy") if route.data_plane]


def runs_own_code(config: Mapping[str, Any]) -> bool:
    """Whether a checkpoint is of a strict family, but under a label for which AutoModel has no class."""
    family, labels = family_named("", config), config.get("architectures")
    return bool(family and family.strict and labels and labels[0] not in family.architectures)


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
    try:
        folder = Path(name) if Path(name).is_dir() else cached_folder(name)
        config = json.loads((folder / "config.json").read_bytes()) if name and folder else {}
    except (ImportError, OSError, ValueError):  # `doctor --config` also runs without the hub's client
        return {}
    return config if isinstance(config, dict) else {}
