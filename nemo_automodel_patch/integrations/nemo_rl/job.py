"""Recognises a job that we protect, and describes it to every actor in an environment variable that they inherit."""

import dataclasses
import functools
import importlib
import json
import logging
from dataclasses import dataclass
from typing import Any, Protocol

from ... import settings
from ...activation.control import is_gone, require
from ...checkpoint.hub import checkpoint_config
from ...core.runs import Tokens
from ...families.family import Family
from ...families.registry import FAMILIES, family_named
from ...media.image.settings import ImageSettings
from ...media.sound.geometry import SoundSettings
from ...media.video.geometry import VideoSettings
from .route import AUTOMODEL, Config, Route

logger = logging.getLogger("nemo_rl.images")  # NeMo-RL shows its own loggers' INFO lines


class Processor(Protocol):
    """A checkpoint's processor."""

    image_processor: Any

    def __hash__(self) -> int: ...
    def __call__(self, **inputs: object) -> dict[str, Any]: ...
    def apply_chat_template(self, messages: object, **options: object) -> object: ...


_processors: dict[str, Processor] = {}  # by checkpoint


@dataclass(frozen=True)
class Job:
    """What the driver has found out about the job. Each hook reads it with `current`."""

    route: Route = Route(AUTOMODEL, None, obstacle="no driver has declared a job")  # noqa: RUF009 (it is frozen)
    family: Family | None = None  # None until the policy is built, and if the package stands aside
    checkpoint: str = ""
    # How the generator processes each modality. None where the learner's media are not made by this package.
    images: ImageSettings | None = None
    video: VideoSettings | None = None
    sound: SoundSettings | None = None
    observed: bool = False  # whether those settings are the engines', and not only the checkpoint's

    @staticmethod
    def current() -> "Job":
        return parsed(settings.job())

    def declare(self, processor: Processor | None = None) -> None:
        """Tells this process, and the actors that it starts from now on."""
        if processor is not None:
            _processors[self.checkpoint] = processor
        settings.set_job(json.dumps(dataclasses.asdict(self) | {"family_class": type(self.family).__name__}))

    def processor(self) -> Processor:
        """Returns the policy's processor. An actor that needs it loads its own."""
        if self.checkpoint not in _processors:
            _processors[self.checkpoint] = load_processor({"name": self.checkpoint})
        return _processors[self.checkpoint]

    def protected_family(self, processor: object) -> Family | None:
        """Returns `family_of(processor)` if media are repaired here. Raises if a patch of NeMo-RL does not fit."""
        family = family_of(processor) if self.route.repairs else None
        if family is not None:
            require("nemo_rl")
        return family


@functools.lru_cache(maxsize=1)
def parsed(description: str) -> Job:
    """Returns the job that `Job.declare` has described so."""
    if not description:
        return Job()
    fields = json.loads(description)
    family_class = fields.pop("family_class")
    if fields["family"]:
        tokens = {unit: Tokens(*ids) for unit, ids in fields["family"]["tokens"].items()}
        cls = next(family for family in FAMILIES if family.__name__ == family_class)
        fields["family"] = cls(**fields["family"] | {"tokens": tokens})
    for name, kind in (("route", Route), ("images", ImageSettings), ("video", VideoSettings), ("sound", SoundSettings)):
        if fields[name]:
            fields[name] = kind(**fields[name])
    return Job(**fields)


def load_processor(tokenizer_config: Config) -> Processor:
    """Loads a checkpoint's processor as NeMo-RL's Gym actor does."""
    return importlib.import_module("nemo_rl.algorithms.utils").get_tokenizer(tokenizer_config, get_processor=True)


def route_of(policy: Config, **known: bool) -> Route:
    """Returns the route of a policy's config in the installed NeMo-RL. `known` is as for `Route.of`."""
    return Route.of(
        policy,
        has_first_dtensor=not is_gone("nemo_rl.models.policy.workers.dtensor_policy_worker"),
        replays_itself=not is_gone("nemo_rl.models.automodel.router_replay"),
        own_code=runs_own_code(checkpoint_config(policy.get("model_name", ""))),
        **known,
    )


def runs_own_code(config: Config) -> bool:
    """Returns whether a checkpoint is of a strict family, but under a label for which AutoModel has no class."""
    family, labels = family_named("", config), config.get("architectures")
    return bool(family and family.strict and labels and labels[0] not in family.architectures)


def checkpoint_of(processor: object) -> str:
    return getattr(getattr(processor, "tokenizer", None), "name_or_path", "")


def family_of(processor: object) -> Family | None:
    """Returns the strict family of the processor's model, with its token ids, or None for any other model."""
    config = checkpoint_config(checkpoint_of(processor))
    for family in FAMILIES:
        if family.strict and (found := family.of_processor(processor, config)):
            return found
    return None


def known_family(class_name: str, checkpoint: str) -> type[Family] | None:
    """Returns the family of a class name or of a checkpoint's config, if its NeMo-RL batches are known."""
    family = family_named(class_name, checkpoint_config(checkpoint))
    return family if family and family.in_nemo_rl else None
