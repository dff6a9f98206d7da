"""Recognises a job of a `Family` when its policy starts. Whatever is amiss gets a warning, and stops nothing."""

import logging
from collections.abc import Mapping
from typing import Any

from .... import settings
from ....activation.control import require
from ....activation.wrapping import Call
from ....errors import UnsupportedUpstreamError, warn_once
from ....families.family import Family, UnknownForm, value_at
from ....families.registry import FAMILIES
from .. import liveness
from ..job import Job, checkpoint_config, logger, route_of
from ..route import AUTOMODEL
from .gate import CheckedGate
from .route import CheckedRoute


def family_named(name: str, config: Mapping[str, Any]) -> type[Family] | None:
    """The family of a processor's class name, or of its checkpoint's config."""
    return next(
        (each for each in FAMILIES if each.in_nemo_rl and not each.strict and each.is_named(name, config)), None
    )


def knows(model: str) -> bool:
    """Whether a job with this checkpoint would be checked."""
    kind = family_named("", checkpoint_config(model))
    return kind is not None and kind.name not in settings.families_off()


def start(call: Call) -> CheckedGate | None:
    """After `Policy.__init__`, which has fetched the model's config. None for a job that runs as on stock."""
    policy, config = call["self"], call["config"]
    checkpoint_config.cache_clear()
    checkpoint = checkpoint_config(config.get("model_name", ""))
    kind = family_named(type(call["processor"]).__name__, checkpoint)
    if kind is None or kind.name in settings.families_off():
        return None
    try:
        require("nemo_rl")
        family = kind.of_config(checkpoint)
    except (UnsupportedUpstreamError, UnknownForm) as error:
        why = str(error).partition("\n")[0].rstrip(".")
        warn_once(f"This {kind.name} job is NOT PROTECTED, and runs as on stock: {why}.")
        return None
    settings.validate()
    route = route_of(config, gym=Job.current().route.gym, data_plane=hasattr(policy, "train_from_meta"))
    checked = CheckedRoute.beside(route, config)
    if call["init_optimizer"]:  # a teacher is a policy too, and has no say
        Job(route, checked=True).declare()
        level = logging.INFO if checked.protected else logging.WARNING
        logger.log(level, "nemo-automodel-patch, %s, %s", kind.name, checked.summary({}))
    if route.learner == AUTOMODEL:
        _ask_workers(policy.worker_group.workers)
    by_type = route.learner == AUTOMODEL and bool(value_at(checkpoint, "text_config.enable_moe_block"))
    return CheckedGate(family, checked, trains=call["init_optimizer"], by_type=by_type)


def _ask_workers(workers: list[Any]) -> None:
    try:
        liveness.require_in("policy", workers, [])
    except UnsupportedUpstreamError as error:
        warn_once(f"Only the driver checks this job's images, and AutoModel's model runs as on stock: {error}")
