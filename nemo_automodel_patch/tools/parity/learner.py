"""The learner's half of `parity`: scores a trace's samples, and measures each stage's gap and its rounding noise."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...activation.control import apply
from ...checkpoint import companions, hub
from . import families
from .gaps import CEILING, UNLIKE, Gap, between_logprobs
from .halves import Progress, serve
from .prompts import Prompter
from .samples import Sample, Scoring
from .trace import Trace


def main(job: Mapping[str, Any], progress: Progress) -> dict[str, Any] | None:
    apply()
    if job.get("rehearsal"):
        rehearse(job, progress)
        return None
    return score(job, progress)


def rehearse(job: Mapping[str, Any], progress: Progress) -> None:
    """Raises what would stop `score`, as far as that shows without a trace. An engine takes minutes to start."""
    dtype = getattr(torch, job["engine_args"]["dtype"], torch.bfloat16)  # vLLM also takes "auto"
    scoring = _scoring(job, [], dtype, progress)
    with torch.no_grad():
        _comparer(scoring).rehearse(scoring)


def score(job: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    """Returns the gaps between `job["model"]` and the trace, and each token's log-prob difference, as plain data."""
    trace = Trace(job["trace"])
    engine, rows = trace.engine(), trace.rows()
    samples = [Sample(trace, each, rows[each["row"]]) for each in engine["samples"]]
    scoring = _scoring(job, samples, getattr(torch, engine["dtype"]), progress)
    families.require_same(engine["family"], scoring.prompter.family.name)
    scoring.gaps += [Gap("encoder", "item", UNLIKE, row=each["row"], detail=each["why"]) for each in engine["refused"]]
    with torch.no_grad():
        name = _comparer(scoring).compare(scoring, engine)
    if samples and not any(each.own for each in samples) and not any(gap.differs for gap in scoring.gaps):
        raise ValueError(f"the learner can score none of the rows. {scoring.notes[-1]}")
    return {
        "learner": {"model": job["model"], "class": name, "device": str(scoring.device)},
        "gaps": [*scoring.gaps, *_logprob_gaps([each for each in samples if each.own])],
        "differences": [_differences(each) for each in samples if each.own],
        "notes": scoring.notes,
    }


def _scoring(job: Mapping[str, Any], samples: Sequence[Sample], dtype: torch.dtype, progress: Progress) -> Scoring:
    folder, trust = Path(job["model"]), job["trust_remote_code"]
    if not folder.is_dir():
        folder = hub.download(job["model"], ["*.safetensors", *companions.PATTERNS], local_files_only=job["offline"])
    prompter = Prompter(str(folder), families.of_folder(folder), trust)
    dtypes = list(dict.fromkeys([dtype, torch.float32]))
    device = torch.device(job["device"] or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Scoring(folder, prompter, samples, dtypes, device, trust, progress)


def _comparer(scoring: Scoring) -> ModuleType:
    """The module with this family's `rehearse` and `compare`. Only Omni's needs AutoModel."""
    return importlib.import_module(".omni" if scoring.prompter.family.strict else ".checked", __package__)


def _logprob_gaps(samples: Sequence[Sample]) -> Iterator[Gap]:
    """The stages that compare log-probs. They pool the rows, because one row's noise is known too poorly."""
    if not samples:
        return
    own = [torch.cat(runs) for runs in zip(*(each.own for each in samples), strict=True)]
    generated, prefill = (torch.cat([getattr(each, name) for each in samples]) for name in ("generated", "prefill"))
    if rollouts := [each.row.rollout for each in samples if each.row.rollout]:
        for side, fresh in (("generator", prefill), ("learner", own[0])):
            dumped = torch.tensor([value for rollout in rollouts for value in getattr(rollout, side)])
            yield Gap(f"run-{side}", "", *between_logprobs(dumped, fresh, own))
    else:
        yield Gap("decode", "", *between_logprobs(generated, prefill, own))
    yield Gap("logprobs", "", *between_logprobs(generated, own[0], own))


def _differences(sample: Sample) -> dict[str, Any]:
    def of(logprobs: torch.Tensor | None) -> list[float] | None:
        difference = None if logprobs is None else (logprobs - sample.generated).nan_to_num(CEILING)
        return None if difference is None else difference.clamp(-CEILING, CEILING).tolist()

    return {"row": sample.number, "with_package": of(sample.own[0]), "without_package": of(sample.stock)}


if __name__ == "__main__":
    serve(main)
