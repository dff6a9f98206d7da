"""On the driver: starts a job's protection with its policy, and passes each batch through that policy's `Gate`."""

import inspect
from collections.abc import Collection, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from ... import reporting, settings
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import UnsupportedUpstreamError, count, warn_once
from ...families.family import Family, UnknownForm
from ..vllm.video import refuse_pruning
from . import liveness, megatron_workers
from .advice import advice
from .gate import Gate
from .job import Job, Vision, checkpoint_config, family_of, known_family, logger, needs, route_of
from .learners import Learner, StockLearner, StrictLearner, without_our_fields
from .route import AUTOMODEL, PRUNING, Route
from .transport import FIELDS, NOTES, ROUTES, part_of, row_notes, segments
from .verdicts import Verdict

_GATE = "_nemo_automodel_patch_gate"  # on each policy that has a processor: its `Gate`, or None
_CHECKED = ("get_logprobs", "get_reference_policy_logprobs", "get_topk_logits")


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "Policy")
    # First, so that it stops the job if one of the others does not fit.
    wrap(edits, cls, "__init__", _start, "self cluster config processor init_optimizer", report=_start)
    wrap(edits, cls, "train", _train, "self data eval_mode", report=partial(_report, final=True))
    for name in _CHECKED:
        wrap(edits, cls, name, partial(_infer, replays=name == "get_logprobs"), "self data", report=_report)
    _wrap_batch_methods("Policy", module, edits, but=("train", *_CHECKED))


def _wrap_batch_methods(class_name: str, module: ModuleType, edits: Edits, but: Collection[str] = ()) -> None:
    """Sends each public method of a class that takes a batch through `_pass_on`."""
    cls = required(module, class_name)
    for name, method in list(vars(cls).items()):
        public = inspect.isfunction(method) and not name.startswith("_") and name not in but
        if public and "data" in inspect.signature(method).parameters:
            wrap(edits, cls, name, _pass_on, "self data", report=_strip)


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
        gate = _declare(call, family)  # first, so that the workers inherit the job
        call()
    else:
        call()
        if (family := _checked_family(call)) is None:
            return None
        gate = _declare(call, family)
    if not gate.route.obstacle:
        setattr(policy, _GATE, gate)
        _ask_workers(policy, gate.route)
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


def _declare(call: Call, family: Family) -> Gate:
    """Returns the policy's gate. If the policy is the one that trains, declares the job and logs its prediction."""
    settings.validate()
    known, data_plane = Job.current().route, hasattr(call["self"], "train_from_meta")
    route = route_of(call["config"], strict=family.strict, gym=known.gym, carried=known.carried, data_plane=data_plane)
    if not route.obstacle:
        require("nemo_rl", *needs(route))
    if route.strict and route.video:
        with reporting.guard("Policy"):
            refuse_pruning(route.pruning, PRUNING)
    gate = Gate(family, route, trains=call["init_optimizer"])
    if gate.trains:  # a teacher is a policy too
        vision = Vision.of(family, call["processor"]) if route.strict and route.repairs else None
        Job(route, vision, family=None if route.obstacle else family).declare()
        gate.claim.log(advice(route, call["config"], call["cluster"].world_size()))
    return gate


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


def _infer(call: Call, *, replays: bool) -> Any:
    """Wraps a call for log-probs. `replays` is false for a model other than the one whose routes vLLM recorded."""
    gate = gate_of(call["self"])
    if gate is None:
        return _pass_on(call)
    call["data"] = gate.learner.prepare(call["data"], [row.index for row in gate.admit(call["data"]) if row.problem])
    if Job.current().route.replay and gate.route.strict_forward and not (replays and gate.trains):
        call["data"].pop(ROUTES, None)
    return call()


def _train(call: Call) -> Any:
    gate, batch = gate_of(call["self"]), call["data"]
    if gate is None:
        _warn_if_unseen(call["self"], batch)
        return _pass_on(call)
    rows = gate.admit(batch, final=True)
    call["data"] = gate.learner.prepare(batch, [row.index for row in rows if row.problem])
    return end_step(call, gate, rows)


def _strip(call: Call) -> None:
    if any(name in call["data"] for name in FIELDS):
        call["data"] = without_our_fields(call["data"])


def _report(call: Call, *, final: bool = False) -> Any:
    """In report mode: checks a batch, and sends it on as stock made it."""
    batch = call["data"]
    _strip(call)  # first, so that no error of ours can let them through
    if (gate := gate_of(call["self"])) is None:
        return _warn_if_unseen(call["self"], batch) if final else None
    rows = gate.admit(batch, final=final)
    return end_step(call, gate, rows) if final else None


def end_step(train: Call, gate: Gate, rows: Sequence[Verdict]) -> Any:
    """Runs the call that ends a step with these `rows`, readies the weights for a refit, and adds our metrics."""
    results = train()
    metrics = gate.close_step(rows, train["self"])
    if not train.get("eval_mode"):
        if gate.route.gathers_late:  # here, since every kind of refit comes after this call
            megatron_workers.gather_weights(train["self"])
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
    tokens = job.family.tokens if job.family and job.family.strict else {}
    if hasattr(owner, "get_reference_policy_logprobs") and job.route.strict and route_of(owner.cfg).strict_forward:
        return StrictLearner(tokens)
    return StockLearner(tokens)
