"""On the driver, with the whole batch in hand and no collective begun: raise or mask, and count."""

import copy
import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ... import settings
from ...activation.edits import Edits
from ...errors import AlignmentError, count
from ...insertion.media import Spec
from ...insertion.runs import Tokens
from ...rollout import Level
from ...rollout.settings import MERGE
from . import liveness, notes
from .job import Job, Vision, is_omni
from .rows import Row, check_rows
from .wrapping import Call, around, required

_GATE = "_nemo_automodel_patch_gate"

logger = logging.getLogger("nemo_rl.images")  # NeMo-RL shows its own loggers' INFO lines


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "Policy")
    around(edits, cls, "__init__", "self config processor init_optimizer", _start)
    around(edits, cls, "train", "self data eval_mode", _train)
    for name in ("get_logprobs", "get_reference_policy_logprobs", "get_topk_logits"):
        around(edits, cls, name, "self data", _infer)


def _start(call: Call) -> None:
    if not is_omni(call["processor"]):
        return call()
    job = Job.of(call["config"], call["processor"])
    if call["init_optimizer"]:  # a teacher is a policy too, and has no say
        job.declare()
    if job.vision is None:
        return call()
    gate = Gate(job.vision, settings.max_masked())
    liveness.require_here()
    call()
    workers = call["self"].worker_group.workers
    liveness.require("policy", workers, ["nemo-rl-microbatch", "nemo-rl-forward"])
    logger.info("nemo-automodel-patch is live in the driver and in %s", count(len(workers), "policy worker"))
    setattr(call["self"], _GATE, gate)
    return None


def _admit(call: Call) -> tuple["Gate | None", list[Row]]:
    policy, data = call["self"], call["data"]
    if (gate := getattr(policy, _GATE, None)) is not None:
        return gate, gate.admit(data)
    if notes.KEY in data and not Job.of(policy.cfg).automodel:  # another backend would pass them to its model
        call["data"] = copy.copy(data)
        del call["data"][notes.KEY]
    return None, []


def _infer(call: Call) -> Any:
    _admit(call)
    return call()


def _train(call: Call) -> Any:
    gate, rows = _admit(call)
    results = call()
    if gate is not None:
        metrics = gate.close_step(rows)
        if not call["eval_mode"]:
            logger.info(", ".join(f"{name}={value}" for name, value in metrics.items()))
            results["all_mb_metrics"] |= {name: [value] for name, value in metrics.items()}  # summed, then logged
    return results


class Gate:
    """One policy's decisions. A step shows it the same rows several times: for log-probs, and then to train."""

    def __init__(self, vision: Vision, max_masked: float) -> None:
        self._spec = Spec(Tokens.framing(vision.token), None, MERGE * vision.settings.patch_size)
        self._max_masked = max_masked
        self._masked: dict[int, int] = {}  # the images of each row that this step has masked

    def admit(self, data: Any) -> list[Row]:
        rows = check_rows(data, self._spec, pixels=False)
        if "generation_logprobs" in data and any(row.images and not row.notes for row in rows):
            _warn_of_unseen_rollouts()
        if not (broken := [row for row in rows if row.problem is not None and not row.masked]):
            return rows
        masked = self._masked | {row.index: max(len(row.runs), 1) for row in broken}
        error = self._error(broken, len(masked), len(rows))
        if len(masked) / len(rows) > self._max_masked or "sample_mask" not in data:
            self._masked = {}
            raise error
        logger.warning("Masked out of the loss: %s", error)
        self._masked = masked
        for row in broken:
            # In place: the algorithm holds the same tensor, and weighs its advantages and metrics by it.
            data["sample_mask"][row.index] = 0
            row.masked = True
        return rows

    def close_step(self, rows: Sequence[Row]) -> dict[str, int]:
        images = [image for row in rows if not row.masked for image in row.images]
        levels = Counter(image.level for image in images)
        masked, self._masked = self._masked, {}
        return {
            **{f"images/{str(level).replace(' ', '_')}": levels[level] for level in reversed(Level)},
            "images/repaired": sum(image.repaired for image in images),
            "images/masked": sum(masked.values()),
            "images/masked_samples": len(masked),
        }

    def _error(self, broken: Sequence[Row], masked: int, samples: int) -> AlignmentError:
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [replace(misfit, sample=index) for index, problem in problems for misfit in problem.misfits]
        summary = f"{masked} of {count(samples, 'sample')} cannot be trained on what the generator saw"
        if 0 < self._max_masked < masked / samples:
            summary += f", more than {settings.MAX_MASKED}={self._max_masked:g} allows"
        return notes.restated(problems[0][1], misfits, f"{summary}. Sample {problems[0][0]}: {problems[0][1].summary}")


@functools.cache
def _warn_of_unseen_rollouts() -> None:
    logger.warning(
        "Some rollouts did not pass through nemo-automodel-patch, so their images are only counted, and neither "
        "repaired nor verified. See docs/nemo-rl.md#levels."
    )
