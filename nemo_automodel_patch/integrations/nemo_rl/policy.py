"""On the driver: starts a job's protection with its policy, and passes each batch through that policy's `Gate`."""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from ... import reporting, settings
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.table import DATA_PLANE
from ...activation.wrapping import Call, required, wrap
from ...checkpoint.hub import checkpoint_config
from ...core import causes
from ...errors import AlignmentError, UnsupportedUpstreamError, count, refusal, warn_once
from ...families.family import Family, UnknownForm
from ...media.image.settings import ImageSettings
from ...media.sound.geometry import SoundSettings
from ..vllm.video import refuse_pruning
from . import liveness, megatron_workers, policy_worker
from .actors import run_in
from .batches import FIELDS, NOTES, SAMPLED, Batch, json_in, part_of, segments, without_our_fields
from .gate import Gate
from .job import Job, Processor, checkpoint_of, family_of, known_family, load_processor, logger, route_of
from .learners import as_text, with_routes
from .route import AUTOMODEL, PRUNING
from .rows import Row
from .sources import NO_PIXELS

_GATE = "_nemo_automodel_patch_gate"  # on each policy that has a processor: its `Gate`, or None


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "Policy")
    # First, so that it stops the job if one of the others does not fit.
    wrap(edits, cls, "__init__", _start, "self config processor init_optimizer", report=_start)
    # The others are known by their argument, so that none is missed whatever it is called.
    public = {name: value for name, value in vars(cls).items() if inspect.isfunction(value) and name[0] != "_"}
    for name in {"train", *(name for name in public if "data" in inspect.signature(public[name]).parameters)}:
        wrap(edits, cls, name, send := partial(_send, method=name), "self data", report=send)


def install_shards(module: ModuleType, edits: Edits) -> None:
    """Every batch is sharded on its way to any workers. This is where teachers and value models get theirs."""

    def shard(call: Call) -> object:
        batch = call["self"]
        if not batch.keys().isdisjoint(FIELDS):  # first, so that in report mode no error of ours can let them through
            call["self"] = without_our_fields(batch)
        family = Job.current().family
        if family is None and "imgs_sizes" in batch:  # a strict family's field: the policy's own patch may have failed
            require("nemo_rl")
        if any(part.shape == NO_PIXELS for part in segments(batch.get("pixel_values"))):
            summary = "A batch was flattened by a way that this package does not wrap, so its pixels were never made."
            raise AlignmentError(summary, cause=causes.NOT_REPORTED)
        if NOTES in batch and family and not settings.reporting():  # the policy raises for a refused row later
            notes = [part_of(batch, NOTES, row) for row in range(len(batch["input_ids"]))]
            refused = [row for row, parts in enumerate(notes) if parts and "refusals" in json_in(parts[0])]
            call["self"] = as_text(call["self"], refused, family)
        return call()

    wrap(edits, required(module, "BatchedDataDict"), "shard_by_batch_size", shard, "self", report=shard)


def gate_of(policy: object) -> Gate | None:
    """Returns the policy's gate, or None if we do not protect it."""
    return getattr(policy, _GATE, None)


def _start(call: Call) -> None:
    """Wraps `Policy.__init__`, which starts the workers and fetches the model's config."""
    policy, processor = call["self"], call["processor"]
    if processor is None and call["init_optimizer"] and Job.current().route.gym:  # Gym sends sources all the same
        processor = load_processor(call["config"]["tokenizer"])
    if processor is None:
        return call()
    setattr(policy, _GATE, None)
    if family := family_of(processor):
        gate = _declare(call, family, processor)  # first, so that the workers inherit the job
        call()
    else:
        call()
        if (family := _checked_family(call["config"].get("model_name", ""), processor)) is None:
            return None
        gate = _declare(call, family, processor)
    gate.workers = policy.worker_group.workers
    setattr(policy, _GATE, gate)
    return _ask_workers(gate)


def _checked_family(model: str, processor: Processor) -> Family | None:
    """Returns the policy's family if it is a checked one. Whatever is amiss gets a warning, and stops nothing."""
    checkpoint_config.cache_clear()
    family = known_family(type(processor).__name__, model)
    if family is None or family.strict or family.name in settings.families_off():
        return None
    try:
        require("nemo_rl")
        return family.of_config(checkpoint_config(model))
    except (UnsupportedUpstreamError, UnknownForm) as error:
        why = str(error).partition("\n")[0].rstrip(".")
        warn_once(f"This {family.name} job is NOT PROTECTED, and runs as on stock: {why}.")
        return None


def _declare(call: Call, family: Family, processor: Processor) -> Gate:
    """Returns the policy's gate. If the policy is the one that trains, declares the job and logs its prediction."""
    settings.validate()
    known, data_plane = Job.current().route, hasattr(call["self"], "train_from_meta")
    route = route_of(call["config"], strict=family.strict, gym=known.gym, carried=known.carried, data_plane=data_plane)
    gate = Gate(family, route, trains=call["init_optimizer"])
    with reporting.guard("Policy"):
        if route.strict_forward or data_plane:  # any other job stops at its first image, in `Gate`
            require("nemo_rl", *(DATA_PLANE if data_plane else ()))
        if route.strict and route.video:
            refuse_pruning(route.pruning, PRUNING)
        if gate.trains and route.replay and route.replay_obstacle:
            raise _cannot_replay(route.replay_obstacle)
    if not gate.trains:  # a teacher is a policy too
        return gate
    job = Job(route, family, checkpoint_of(processor))
    if route.strict and route.repairs:
        images, sound = ImageSettings.from_processor(processor, resize=settings.resize()), SoundSettings()
        with contextlib.suppress(ValueError):  # the model has no sound encoder
            sound = SoundSettings.from_config(checkpoint_config(job.checkpoint))
        job = replace(job, images=images, sound=sound)
    job.declare(processor)
    gate.claim.log()
    return gate


def _ask_workers(gate: Gate) -> None:
    """Stops the job unless AutoModel's workers have this package, where its model would be wrong without it."""
    route, workers = gate.route, gate.workers
    if route.learner == AUTOMODEL and (route.strict or gate.family.has_axes):
        liveness.require_in("policy", workers, ["nemo-rl-forward"])
        logger.info("nemo-automodel-patch is live in the driver and in %s", count(len(workers), "policy worker"))
    else:
        logger.info("nemo-automodel-patch is live in the driver; the policy workers do not need it")
    if gate.trains and route.replay and not settings.reporting() and not all(run_in(workers, policy_worker.replays)):
        raise _cannot_replay("this AutoModel's routers cannot replay them, which came with 0.6.0")


def _cannot_replay(why: str) -> UnsupportedUpstreamError:
    summary = f"The job asks for vLLM's routes to be replayed. NeMo-RL would ignore that, and {why}."
    return UnsupportedUpstreamError(f"{summary}\nFix: set `policy.router_replay.enabled=false`, or train on Megatron.")


def _send(call: Call, *, method: str) -> Any:
    """Wraps a method of the policy that takes a batch."""
    gate, batch = gate_of(call["self"]), call["data"]
    if gate is None and method == "train":
        _warn_if_unseen(call["self"], batch)
    if gate and method == "train" and "sample_mask" not in batch:
        raise refusal("`train`", "its batch has no `sample_mask`")
    if gate is None or not {"token_mask", "sample_mask", SAMPLED} & batch.keys():  # prompts, as for a calibration
        return call()
    sent, rows = gate.admit(batch)
    if not settings.reporting():
        replays = gate.trains and gate.route.replay and method in ("train", "get_logprobs")  # not the reference policy
        call["data"] = with_routes(sent) if replays else sent
    if method != "train":
        return call()
    gate.observe(batch, rows)
    return end_step(call, gate, rows)


def end_step(train: Call, gate: Gate, rows: Sequence[Row]) -> dict[str, Any]:
    """Runs the call that ends a step with these `rows`, readies the weights for a refit, and adds our metrics."""
    results = train()
    metrics = gate.close_step(rows)
    if not train.get("eval_mode"):
        # Here, since every kind of refit comes after this call. Later releases gather before each refit themselves.
        if gate.route.gathers_late and not hasattr(train["self"], "sync_params_before_refit"):
            megatron_workers.gather_weights(gate.workers)
        logger.info(", ".join(f"{name}={value}" for name, value in metrics.items()))
        results["all_mb_metrics"] |= {name: [value] for name, value in metrics.items()}  # summed, then logged
    return results


def _warn_if_unseen(policy: Any, batch: Batch) -> None:
    """Warns if a policy without a processor trains on images, and its model is one that we would have protected."""
    if hasattr(policy, _GATE) or Job.current().family or not segments(batch.get("pixel_values")):
        return
    family = known_family("", policy.cfg.get("model_name", ""))
    if family and family.name not in settings.families_off():
        warn_once("This policy was built without a processor, so its images are NOT protected.")
