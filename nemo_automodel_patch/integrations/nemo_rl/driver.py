"""On the driver: starts the protection with the policy, and passes each batch through it on its way to any workers."""

import copy
import inspect
import logging
from collections.abc import Collection
from types import ModuleType
from typing import Any

import torch

from ... import settings
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core.runs import Tokens
from ...errors import count, warn_once
from ..vllm.video_and_sound import refuse_pruning
from . import liveness
from .advice import advice
from .checked import start as checked
from .checked.gate import CheckedGate
from .checked.rows import harmless
from .gate import Gate
from .job import Job, Vision, family_of, is_ours, logger, route_of
from .learners import megatron
from .route import AUTOMODEL, PRUNING
from .rows import HOST, host_copies
from .transport import FIELDS, NOTES, part_of, row_refusal, segments

_GATE = "_nemo_automodel_patch_gate"
_CHECKED = ("get_logprobs", "get_reference_policy_logprobs", "get_topk_logits")


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "Policy")
    # First, so that it stops the job if one of the others does not fit.
    wrap(edits, cls, "__init__", _start, "self cluster config processor init_optimizer")
    wrap(edits, cls, "train", _train, "self data eval_mode")
    for name in _CHECKED:
        wrap(edits, cls, name, _infer, "self data")
    _wrap_batch_methods(edits, cls, but=("train", *_CHECKED))


def install_teachers(module: ModuleType, edits: Edits) -> None:
    _wrap_batch_methods(edits, required(module, "TeacherWorkerGroup"))


def install_value(module: ModuleType, edits: Edits) -> None:
    _wrap_batch_methods(edits, required(module, "Value"))


def _wrap_batch_methods(edits: Edits, cls: type, but: Collection[str] = ()) -> None:
    for name, method in list(vars(cls).items()):
        public = inspect.isfunction(method) and not name.startswith("_") and name not in but
        if public and "data" in inspect.signature(method).parameters:
            wrap(edits, cls, name, _pass_on, "self data")


def _start(call: Call) -> None:
    policy, processor = call["self"], call["processor"]
    family = family_of(processor)
    if family is None:
        call()
        if processor is not None:
            setattr(policy, _GATE, checked.start(call))
        return None
    settings.validate()
    route = route_of(call["config"], gym=Job.current().route.gym, data_plane=hasattr(policy, "train_from_meta"))
    if not route.obstacle:
        require("nemo_rl")
    if route.video:
        refuse_pruning(route.pruning, PRUNING)
    if call["init_optimizer"]:  # a teacher is a policy too, and has no say
        Job(route, Vision.of(family, processor) if route.repairs else None).declare()
        summary = route.summary(advice(route, call["config"], call["cluster"].world_size()))
        logger.log(logging.INFO if route.protected else logging.WARNING, "nemo-automodel-patch, %s", summary)
    call()
    if route.obstacle:
        return None
    if route.learner == AUTOMODEL:
        workers = policy.worker_group.workers
        liveness.require_in("policy", workers, ["nemo-rl-microbatch", "nemo-rl-forward"])
        logger.info("nemo-automodel-patch is live in the driver and in %s", count(len(workers), "policy worker"))
    else:
        logger.info("nemo-automodel-patch is live in the driver; the policy workers do not need it")
    setattr(policy, _GATE, Gate(family, route, trains=call["init_optimizer"]))
    return None


def gate_of(policy: Any) -> Gate | None:
    """None for a policy that we do not protect."""
    return getattr(policy, _GATE, None)


def _infer(call: Call) -> Any:
    gate = gate_of(call["self"])
    if gate is None:
        return _pass_on(call)
    _hand_over(call, [row.index for row in gate.admit(call["data"]) if row.problem])
    return call()


def _train(call: Call) -> Any:
    gate, data = gate_of(call["self"]), call["data"]
    if gate is None:
        unseen = not settings.job() and segments(data.get("pixel_values"))
        model = call["self"].cfg.get("model_name", "") if unseen else ""
        if unseen and (is_ours("", model) or (not hasattr(call["self"], _GATE) and checked.knows(model))):
            warn_once("This policy was built without a processor, so its images are NOT protected.")
        return _pass_on(call)
    rows = gate.admit(data, final=True)
    _hand_over(call, [row.index for row in rows if row.problem])
    results = call()
    metrics = gate.close_step(rows)
    compares = gate.route.learner == AUTOMODEL and not isinstance(gate, CheckedGate)
    if "generation_logprobs" in data and compares and not gate.refitted:
        warn_once("This job refits by a route that is not wrapped, so vLLM's vision encoder is not compared.")
    if not call["eval_mode"]:
        logger.info(", ".join(f"{name}={value}" for name, value in metrics.items()))
        results["all_mb_metrics"] |= {name: [value] for name, value in metrics.items()}  # summed, then logged
    return results


def _pass_on(call: Call) -> Any:
    """For a teacher, a value model or a calibration. The policy will raise for each refused row, or mask it."""
    data = call["data"]
    if any(name in data for name in FIELDS):
        notes = (part_of(data, NOTES, row) for row in range(len(data["input_ids"])))
        _hand_over(call, [row for row, note in enumerate(notes) if note and row_refusal(note[0].numpy())])
    return call()


def _hand_over(call: Call, broken: list[int]) -> None:
    """Gives the workers a batch in which the `broken` rows do no harm. Only AutoModel's policy gets our fields."""
    owner, data, vision = call["self"], call["data"], Job.current().vision
    gate, is_policy = gate_of(owner), hasattr(owner, "get_reference_policy_logprobs")
    if isinstance(gate, CheckedGate):
        call["data"] = harmless(data, broken, gate.family)
        return
    reads_our_fields = is_policy and (gate is not None or not Job.current().checked)
    if not reads_our_fields or (gate.route if gate else route_of(owner.cfg)).learner != AUTOMODEL:
        call["data"] = megatron.stock_batch(data, broken, gate.frames if gate else _frames(vision))
        return
    call["data"] = data = copy.copy(data)
    if broken:
        data["sample_mask"] = data.get("sample_mask", torch.ones(len(data["input_ids"]))).clone()
        data["sample_mask"][broken] = 0
    data[HOST] = host_copies(data)


def _frames(vision: Vision | None) -> list[Tokens]:
    return [tokens for tokens in (vision.tokens, vision.sound_tokens) if tokens] if vision else []
