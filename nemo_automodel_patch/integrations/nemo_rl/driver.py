"""On the driver, with the whole batch in hand and no collective begun: raise or mask, and count."""

import copy
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ... import settings
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import AlignmentError, count, listed, restated, warn_once
from ...families.family import Family
from ...record.record import Level
from . import liveness
from .job import Job, Vision, family_of, logger, uses_automodel
from .rows import Row, check_rows
from .transport import FIELDS

_GATE = "_nemo_automodel_patch_gate"


def install(module: ModuleType, edits: Edits) -> None:
    cls = required(module, "Policy")
    # First, so that it stops the job if one of the others does not fit.
    wrap(edits, cls, "__init__", _start, "self config processor init_optimizer")
    wrap(edits, cls, "train", _train, "self data eval_mode")
    for name in ("get_logprobs", "get_reference_policy_logprobs", "get_topk_logits"):
        wrap(edits, cls, name, _infer, "self data")


def _start(call: Call) -> None:
    family = family_of(call["processor"])
    if family is None:
        return call()
    automodel = uses_automodel(call["config"])
    if automodel:
        settings.validate()
        require("nemo_rl")
    if call["init_optimizer"]:  # a teacher is a policy too, and has no say
        Job(automodel, Vision.of(family, call["processor"]) if automodel else None).declare()
    if not automodel:
        warn_once("This policy does not run on AutoModel (`dtensor_cfg._v2`), so its images are NOT protected.")
        return call()
    call()
    workers = call["self"].worker_group.workers
    liveness.require_in("policy", workers, ["nemo-rl-microbatch", "nemo-rl-forward"])
    logger.info("nemo-automodel-patch is live in the driver and in %s", count(len(workers), "policy worker"))
    setattr(call["self"], _GATE, Gate(family, settings.max_masked()))
    return None


def gate_of(policy: Any) -> "Gate | None":
    """None for a policy that we do not protect."""
    return getattr(policy, _GATE, None)


def _admit(call: Call) -> tuple["Gate | None", list[Row]]:
    gate, data = gate_of(call["self"]), call["data"]
    if gate is not None:
        return gate, gate.admit(data)
    ours = [name for name in FIELDS if name in data]
    if ours and not uses_automodel(call["self"].cfg):  # another backend would pass them to its model
        call["data"] = copy.copy(data)
        for name in ours:
            del call["data"][name]
    return None, []


def _infer(call: Call) -> Any:
    _admit(call)
    return call()


def _train(call: Call) -> Any:
    gate, rows = _admit(call)
    results = call()
    if gate is not None:
        metrics = gate.close_step(rows)
        if "generation_logprobs" in call["data"] and not gate.refitted:
            warn_once("This job refits by a route that is not wrapped, so vLLM's vision encoder is not compared.")
        if not call["eval_mode"]:
            logger.info(", ".join(f"{name}={value}" for name, value in metrics.items()))
            results["all_mb_metrics"] |= {name: [value] for name, value in metrics.items()}  # summed, then logged
    return results


class Gate:
    """One policy's decisions. A step shows it the same rows several times: for log-probs, and then to train."""

    def __init__(self, family: Family, max_masked: float) -> None:
        self._family, self._max_masked = family, max_masked
        self._masked: dict[int, int] = {}  # the images of each row that this step has masked
        self.refitted = False
        self.encoder_gap: float | None = None  # between the generator's encoder and the learner's, when last compared

    def admit(self, data: Any) -> list[Row]:
        """Masks the rows whose images do not fit, or raises `AlignmentError` if that is not allowed."""
        rows = check_rows(data, self._family)
        if "generation_logprobs" in data and any(row.items and not row.record for row in rows):
            warn_once(
                "Some rollouts were made without this package, or by code that it does not wrap, so their images are "
                "only counted, and neither repaired nor verified."
            )
        broken = [row for row in rows if row.problem is not None and not row.masked]
        if not broken:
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

    def close_step(self, rows: Sequence[Row]) -> dict[str, float]:
        """The step's metrics."""
        images = [image for row in rows if not row.masked for image in row.record or ()]
        levels = Counter(image.level for image in images)
        levels[Level.COUNT] += sum(len(row.items) for row in rows if not row.masked and not row.record)
        masked, self._masked = self._masked, {}
        return {
            **{f"images/{str(level).replace(' ', '_')}": levels[level] for level in reversed(Level)},
            "images/repaired": sum(image.repaired for image in images),
            "images/masked": sum(masked.values()),
            "images/masked_samples": len(masked),
            **({} if self.encoder_gap is None else {"images/encoder_gap": self.encoder_gap}),
        }

    def _error(self, broken: Sequence[Row], masked: int, samples: int) -> AlignmentError:
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [misfit for index, problem in problems for misfit in listed(problem, sample=index)]
        summary = f"{masked} of {count(samples, 'sample')} cannot be trained on what the generator saw"
        if 0 < self._max_masked < masked / samples:
            summary += f", more than {settings.MAX_MASKED}={self._max_masked:g} allows"
        return restated(problems[0][1], misfits, f"{summary}. Sample {problems[0][0]}: {problems[0][1].summary}")
