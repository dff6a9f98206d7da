"""On the driver: starts a job's protection with its policy, and passes each batch through that policy's `Gate`."""

import inspect
import logging
from collections.abc import Collection
from functools import partial
from types import ModuleType
from typing import Any

from ... import settings
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import UnsupportedUpstreamError, count, warn_once
from ...families.family import Family, UnknownForm
from ..vllm.video import refuse_pruning
from . import liveness
from .advice import advice
from .gate import Gate
from .job import Job, Vision, checkpoint_config, family_of, known_family, logger, route_of
from .learners import Learner, StockLearner, StrictLearner
from .route import AUTOMODEL, PRUNING, Route
from .transport import FIELDS, NOTES, part_of, row_notes, segments

_GATE = "_nemo_automodel_patch_gate"  # on each policy that has a processor: its `Gate`, or None
_CHECKED = ("get_logprobs", "get_reference_policy_logprobs", "get_topk_logits")


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "Policy")
    # First, so that it stops the job if one of the others does not fit.
    wrap(edits, cls, "__init__", _start, "self cluster config processor init_optimizer")
    wrap(edits, cls, "train", _train, "self data eval_mode")
    for name in _CHECKED:
        wrap(edits, cls, name, _infer, "self data")
    _wrap_batch_methods("Policy", module, edits, but=("train", *_CHECKED))


def _wrap_batch_methods(class_name: str, module: ModuleType, edits: Edits, but: Collection[str] = ()) -> None:
    """Sends each public method of a class that takes a batch through `_pass_on`."""
    cls = required(module, class_name)
    for name, method in list(vars(cls).items()):
        public = inspect.isfunction(method) and not name.startswith("_") and name not in but
        if public and "data" in inspect.signature(method).parameters:
            wrap(edits, cls, name, _pass_on, "self data")


install_teachers = partial(_wrap_batch_methods, "TeacherWorkerGroup")
install_value = partial(_wrap_batch_methods, "Value")


def gate_of(policy: Any) -> Gate | None:
    """Returns the policy's gate, or None if we do not protect it."""
    return getattr(policy, _GATE, None)


def _start(call: Call) -> None:
    """Wraps `Policy.__init__`, which starts the workers and fetches the model's config."""
    policy, processor = call["self"], call["processor"]
    if processor is None:
        return call()
    setattr(policy, _GATE, None)
    if family := family_of(processor):
        route = _declare(call, family)  # first, so that the workers inherit the job
        call()
    else:
        call()
        if (family := _checked_family(call)) is None:
            return None
        route = _declare(call, family)
    if not route.obstacle:
        _ask_workers(policy, route)
        setattr(policy, _GATE, Gate(family, route, trains=call["init_optimizer"]))
    return None


def _checked_family(call: Call) -> Family | None:
    """Returns the policy's family if it is a checked one. Whatever is amiss gets a warning, and stops nothing."""
    checkpoint_config.cache_clear()
    model = call["config"].get("model_name", "")
    family = known_family(type(call["processor"]).__name__, model)
    if family is None or family.strict or family.name in settings.families_off():
        return None
    try:
        require("nemo_rl")
        return family.of_config(checkpoint_config(model))
    except (UnsupportedUpstreamError, UnknownForm) as error:
        why = str(error).partition("\n")[0].rstrip(".")
        warn_once(f"This {family.name} job is NOT PROTECTED, and runs as on stock: {why}.")
        return None


def _declare(call: Call, family: Family) -> Route:
    """Returns the policy's route. If the policy is the one that trains, declares the job and logs its summary."""
    settings.validate()
    data_plane = hasattr(call["self"], "train_from_meta")
    route = route_of(call["config"], strict=family.strict, gym=Job.current().route.gym, data_plane=data_plane)
    if not route.obstacle:
        require("nemo_rl")
    if route.strict and route.video:
        refuse_pruning(route.pruning, PRUNING)
    if call["init_optimizer"]:  # a teacher is a policy too
        Job(route, Vision.of(family, call["processor"]) if route.strict and route.repairs else None).declare()
        summary = route.summary(advice(route, call["config"], call["cluster"].world_size()))
        level = logging.INFO if route.protected else logging.WARNING
        logger.log(level, "nemo-automodel-patch, %s", summary if route.strict else f"{family.name}, {summary}")
    return route


def _ask_workers(policy: Any, route: Route) -> None:
    """Asks AutoModel's workers whether they have this package. Only a strict family's job stops without it."""
    if route.strict_forward:
        workers = policy.worker_group.workers
        liveness.require_in("policy", workers, ["nemo-rl-microbatch", "nemo-rl-forward"])
        logger.info("nemo-automodel-patch is live in the driver and in %s", count(len(workers), "policy worker"))
    elif route.strict:
        logger.info("nemo-automodel-patch is live in the driver; the policy workers do not need it")
    elif route.learner == AUTOMODEL:
        try:
            liveness.require_in("policy", policy.worker_group.workers, [])
        except UnsupportedUpstreamError as error:
            warn_once(f"Only the driver checks this job's images, and AutoModel's model runs as on stock: {error}")


def _infer(call: Call) -> Any:
    gate = gate_of(call["self"])
    if gate is None:
        return _pass_on(call)
    call["data"] = gate.learner.prepare(call["data"], [row.index for row in gate.admit(call["data"]) if row.problem])
    return call()


def _train(call: Call) -> Any:
    gate, batch = gate_of(call["self"]), call["data"]
    if gate is None:
        _warn_if_unseen(call["self"], batch)
        return _pass_on(call)
    rows = gate.admit(batch, final=True)
    call["data"] = gate.learner.prepare(batch, [row.index for row in rows if row.problem])
    results = call()
    metrics = gate.close_step(rows)
    if "generation_logprobs" in batch and gate.route.strict_forward and not gate.refitted:
        warn_once("This job refits by a route that is not wrapped, so vLLM's vision encoder is not compared.")
    if not call["eval_mode"]:
        logger.info(", ".join(f"{name}={value}" for name, value in metrics.items()))
        results["all_mb_metrics"] |= {name: [value] for name, value in metrics.items()}  # summed, then logged
    return results


def _warn_if_unseen(policy: Any, batch: Any) -> None:
    """Warns if a policy without a gate trains on images, and its model is one that we would have protected."""
    if Job.current().declared or not segments(batch.get("pixel_values")):
        return
    family = known_family("", policy.cfg.get("model_name", ""))
    if family and (family.strict or not (hasattr(policy, _GATE) or family.name in settings.families_off())):
        warn_once("This policy was built without a processor, so its images are NOT protected.")


def _pass_on(call: Call) -> Any:
    """Prepares a batch for a teacher, a value model or a calibration. The policy raises for a refused row later."""
    batch = call["data"]
    if any(name in batch for name in FIELDS):
        notes = (part_of(batch, NOTES, row) for row in range(len(batch["input_ids"])))
        refused = [row for row, note in enumerate(notes) if note and row_notes(note[0].numpy()).refusal]
        call["data"] = _learner_of(call["self"], Job.current()).prepare(batch, refused)
    return call()


def _learner_of(owner: Any, job: Job) -> Learner:
    """Returns the learner behind a policy, a teacher or a value model. Only AutoModel's policy takes our fields."""
    if gate := gate_of(owner):
        return gate.learner
    if hasattr(owner, "get_reference_policy_logprobs") and job.route.strict and route_of(owner.cfg).strict_forward:
        return StrictLearner()
    tokens = {"image": job.vision.tokens, "clip": job.vision.sound_tokens} if job.vision else {}
    return StockLearner({unit: each for unit, each in tokens.items() if each})
