"""The learner's half of `parity`: scores a trace's samples, and measures each stage's gap and its rounding noise."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...activation.control import apply
from ...checkpoint import companions, hub
from ...parity import families
from ...parity.gaps import CEILING, UNLIKE, Gap, between_logprobs
from ...parity.halves import Progress, serve
from ...parity.trace import Trace
from .prompts import Prompter
from .samples import Sample, Scoring


def score(job: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    """Returns the gaps between `job["model"]` and the trace, and each token's log-prob difference, as plain data."""
    apply()
    trace, trust = Trace(job["trace"]), job["trust_remote_code"]
    engine, rows, folder = trace.engine(), trace.rows(), Path(job["model"])
    if not folder.is_dir():
        folder = hub.download(job["model"], ["*.safetensors", *companions.PATTERNS], local_files_only=job["offline"])
    family = families.of_folder(folder)
    if family.name != engine["family"]:
        raise ValueError(f"the generator is a model of the family {engine['family']}, and the learner of {family.name}")

    samples = [Sample(trace, each, rows[each["row"]]) for each in engine["samples"]]
    dtypes = list(dict.fromkeys([getattr(torch, engine["dtype"]), torch.float32]))
    device = torch.device(job["device"] or ("cuda" if torch.cuda.is_available() else "cpu"))
    scoring = Scoring(folder, Prompter(str(folder), family, trust), samples, dtypes, device, trust, progress)
    scoring.gaps += [Gap("encoder", "item", UNLIKE, row=each["row"], detail=each["why"]) for each in engine["refused"]]
    if family.strict:
        from .omni import compare
    else:
        from .checked import compare
    with torch.no_grad():
        name = compare(scoring, engine)
    return {
        "learner": {"model": job["model"], "class": name, "device": str(device)},
        "gaps": [*scoring.gaps, *_logprob_gaps([each for each in samples if each.own])],
        "differences": [_differences(each) for each in samples if each.own],
        "notes": scoring.notes,
    }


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
    serve(score)
