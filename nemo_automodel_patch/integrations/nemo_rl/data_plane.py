"""Gives jobs on NeMo-RL's data plane, the single controller's among them, the row check, masking and the metrics.

Their batches go from the rollouts straight to the workers. So each row is checked where it is flattened for training,
and its verdict travels in its tags, from which the policy's `Gate` raises, masks and counts.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core import causes
from ...errors import AlignmentError
from ...families.family import Family
from .driver import end_step, gate_of
from .job import Job
from .learners import learner_for, without_our_fields
from .route import ROWS
from .rows import check_rows
from .transport import FIELDS
from .verdicts import Verdict

TAG = "nemo_automodel_patch_verdict"
_UNCHECKED = {ROWS: "Some rows reached the data plane by a way that this package does not wrap, and were not checked"}

# The verdicts on a flattened batch, and whether each row has media, by the tensor of lengths that goes on with it.
_verdicts = WeakIdKeyDictionary()


def install_rows(module: ModuleType, edits: Edits) -> None:
    wrap(edits, module, "batched_message_log_to_flat_message", _flatten, report=_flatten)


def install_write(module: ModuleType, edits: Edits) -> None:
    def write(call: Call) -> None:
        call["final_batch_cpu"], tags = _tagged(call["final_batch_cpu"])
        if tags:
            call["tags"] = [own | ours for own, ours in zip(call["tags"] or [{}] * len(tags), tags, strict=True)]
        return call()

    wrap(edits, module, "kv_first_write", write, "final_batch_cpu tags", report=write)


def install_payload(module: ModuleType, edits: Edits) -> None:
    def pack(call: Call) -> Any:
        call["train_batch"], tags = _tagged(call["train_batch"])
        packed = call()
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


def _flatten(call: Call) -> Any:
    flat, lengths = call()
    job = Job.current()
    if job.route.data_plane and job.family and "token_loss_mask" in flat:
        batch = type(flat)(
            input_ids=flat["token_ids"], token_mask=flat["token_loss_mask"], **flat.get_multimodal_dict()
        )
        for name in FIELDS:  # first, so that in report mode no error of ours can let them through
            flat.pop(name, None)
        batch, _verdicts[lengths] = _checked(batch, job, job.family)
        flat["token_ids"], _ = batch.pop("input_ids"), batch.pop("token_mask")
        flat.update(batch)
    return flat, lengths


def _checked(batch: Any, job: Job, family: Family) -> tuple[Any, list[tuple[Verdict, bool]]]:
    """Returns the batch with its broken rows made harmless, and each row's verdict with whether it has media."""
    rows, learner = check_rows(batch, family), learner_for(family, job.route)
    learner.check(rows, batch)
    verdicts = [(Verdict.of(row, job, sampled=True), bool(row.parts or row.refused)) for row in rows]
    if settings.reporting():
        return without_our_fields(batch), verdicts
    return learner.prepare_in_place(batch, [row.index for row in rows if row.problem]), verdicts


def _tagged(batch: Any) -> tuple[Any, Sequence[dict[str, str]]]:
    """Returns a batch that is about to enter the data plane, and the tag that each of its rows must carry."""
    job = Job.current()
    if not (job.route.data_plane and job.family):
        return batch, ()
    found = _verdicts.get(batch["input_lengths"])
    if found is None:  # rows of captured tokens are put together without messages
        batch, found = _checked(batch, job, job.family)
    masked = batch["sample_mask"] == 0
    masked = masked | batch["mask_sample"].bool() if "mask_sample" in batch else masked
    verdicts = [replace(verdict, masked=bool(off)) for (verdict, _), off in zip(found, masked, strict=True)]
    for verdict, (_, has_media) in zip(verdicts, found, strict=True):
        if has_media and not verdict.problem and job.family.media_arguments[0] not in batch:
            verdict.problem, verdict.levels = AlignmentError("Its images were not sent.", cause=causes.NOT_SENT), []
    # The workers compute log-probs before the driver decides. A row without media is text by now, and needs no mask.
    broken = [row.index for row, (_, has_media) in zip(verdicts, found, strict=True) if row.problem and has_media]
    if broken and not settings.reporting():
        batch = copy.copy(batch)
        batch["sample_mask"] = batch["sample_mask"].clone()
        batch["sample_mask"][broken] = 0
    return batch, [{TAG: verdict.to_json(), f"{TAG}_zeroed": verdict.index in broken} for verdict in verdicts]


def _train(call: Call, *, whole: bool) -> Any:
    """Judges a batch that is the `whole` step, or a part of it that `finish_train_step` will close."""
    policy, meta = call["self"], call["meta"]
    if (gate := gate_of(policy)) is None:
        return call()
    with reporting.guard("train_from_meta"):
        mask = policy.read_from_dataplane(meta, select_fields=["sample_mask"])["sample_mask"].clone()
        first, rows = len(gate.pending), []
        for index, (tags, weight) in enumerate(zip(meta.tags or [{}] * len(mask), mask, strict=True), first):
            row = Verdict.from_json(tags[TAG], index) if TAG in tags else Verdict(index, False, lacks=_UNCHECKED)
            row.masked |= not weight and not tags.get(f"{TAG}_zeroed")
            rows.append(row)
        samples = len(rows) if whole else max(first + len(rows), policy.cfg["train_global_batch_size"])
        if broken := gate.judge(rows, samples):
            mask[[row.index - first for row in broken]] = 0
            policy.write_to_dataplane(meta, {"sample_mask": mask})
        gate.pending += rows
    return _finish(call) if whole else call()


def _finish(call: Call) -> Any:
    if (gate := gate_of(call["self"])) is None:
        return call()
    rows, gate.pending = gate.pending, []
    return end_step(call, gate, rows)
