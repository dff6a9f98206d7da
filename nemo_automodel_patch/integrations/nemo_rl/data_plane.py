"""Gives jobs on NeMo-RL's data plane, the single controller's among them, the row check, masking and the metrics.

Their batches go from the rollouts straight to the workers. So each row is checked as it enters the data plane, and the
result travels in its tags, from which the policy's `Gate` raises, masks and counts.
"""

import json
from functools import partial
from types import ModuleType
from typing import Any

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core import causes
from ...errors import AlignmentError
from ...logprobs.watch import never_stopping, not_watched
from . import logprobs
from .batches import Batch, without_our_fields
from .job import Job
from .learners import for_workers
from .policy import end_step, gate_of
from .rows import Row, check_rows
from .sources import from_refusal, to_refusal

TAG = "nemo_automodel_patch_verdict"


def install_write(module: ModuleType, edits: Edits) -> None:
    def write(call: Call) -> object:
        if tags := _check(call, "final_batch_cpu"):
            call["tags"] = [own | ours for own, ours in zip(call["tags"] or [{}] * len(tags), tags, strict=True)]
        return call()

    wrap(edits, module, "kv_first_write", write, "final_batch_cpu tags", report=write)


def install_payload(module: ModuleType, edits: Edits) -> None:
    def pack(call: Call) -> object:
        tags, packed = _check(call, "train_batch"), call()
        for own, ours in zip(packed[-1], tags, strict=False):
            own.update(ours)
        return packed

    wrap(edits, module, "pack_payload", pack, "train_batch", report=pack)


def install_policy(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "TQPolicy")
    for name in ("read_from_dataplane", "write_to_dataplane"):
        required(cls, name)
    for name, whole in (("train_from_meta", True), ("train_microbatches_from_meta", False)):
        wrap(edits, cls, name, train := partial(_train, whole=whole), "self meta", report=train)
    wrap(edits, cls, "finish_train_step", _finish, "self", report=_finish)


def _check(call: Call, argument: str) -> list[dict[str, str]]:
    """Prepares the batch under `argument` for the workers, and returns the tag that each of its rows must carry."""
    job, batch = Job.current(), call[argument]
    call[argument] = without_our_fields(batch)  # first, so that in report mode no error of ours can let them through
    if not (job.route.data_plane and job.family):
        return []
    rows, slots = check_rows(batch, job.family, job.route)
    if not settings.reporting():
        call[argument] = for_workers(batch, rows, slots, job.family, job.route)
    tags = []
    for row in rows:
        if row.problem and row.problem.code == causes.MEDIA_MISSING.code and "pixel_values" not in batch:
            row.problem = AlignmentError("Its images were not sent.", cause=causes.NOT_SENT)
        problem = to_refusal(row.problem) if row.problem else None
        tags.append({TAG: json.dumps(vars(row) | {"problem": problem, "masked": _is_masked(batch, row.index)})})
    return tags


def _is_masked(batch: Batch, row: int) -> bool:
    return not batch["sample_mask"][row] or ("mask_sample" in batch and bool(batch["mask_sample"][row]))


def _row(tags: dict[str, Any], index: int) -> Row:
    if TAG not in tags:
        summary = "It has entered the data plane by a way that this package does not wrap, and was not checked."
        return Row(index, problem=AlignmentError(summary, cause=causes.NOT_REPORTED))
    fields = json.loads(tags[TAG])
    problem = from_refusal(fields["problem"]) if fields["problem"] else None
    return Row(**fields | {"index": index, "problem": problem})  # rows are regrouped on their way


def _train(call: Call, *, whole: bool) -> object:
    """Judges a batch that is the `whole` step, or a part of it that `finish_train_step` will close."""
    policy, meta = call["self"], call["meta"]
    if (gate := gate_of(policy)) is None:
        return call()
    with reporting.guard("train_from_meta"):
        mask = policy.read_from_dataplane(meta, select_fields=["sample_mask"])["sample_mask"].clone()
        first, rows = len(gate.pending), []
        for index, (tags, weight) in enumerate(zip(meta.tags or [{}] * len(mask), mask, strict=True), first):
            rows.append(_row(tags, index))
            rows[-1].masked |= not weight
        samples = len(rows) if whole else max(first + len(rows), policy.cfg["train_global_batch_size"])
        if broken := gate.judge(rows, samples):
            mask[[row.index - first for row in broken]] = 0
            policy.write_to_dataplane(meta, {"sample_mask": mask})
        gate.pending += rows
        with never_stopping():
            if "train_fields" in call.parameters and not set(logprobs.FIELDS) <= set(call["train_fields"]):
                not_watched(logprobs.SKIPPED)
            else:
                gate.observe(policy.read_from_dataplane(meta, select_fields=list(logprobs.FIELDS)), rows)
    return _finish(call) if whole else call()


def _finish(call: Call) -> object:
    if (gate := gate_of(call["self"])) is None:
        return call()
    rows, gate.pending = gate.pending, []
    return end_step(call, gate, rows)
