"""The stages that compare log-probs: the engine's with its own and the learner's, and a dump's with both."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .asked import Asked
from .gaps import UNLIKE, Gap, between_logprobs
from .samples import TEMPERATURES, Sample


def gaps(samples: Sequence[Sample], asked: Asked) -> list[Gap]:
    """Raises `ValueError` if a dump was made at another temperature than the samples were scored at."""
    prefill, own = [sample.prefill for sample in samples], [sample.own[0] for sample in samples]
    generated = [sample.generated for sample in samples]
    found = [_judged("logprobs", samples, generated, own)]
    temperatures = {"generator": asked.generator_temperature, "learner": asked.temperature}

    if rollouts := [sample.row.rollout for sample in samples if sample.row.rollout]:
        dumped = {side: [torch.tensor(getattr(rollout, side)) for rollout in rollouts] for side in temperatures}
        sides = [_judged("run-generator", samples, dumped["generator"], prefill)]
        sides.append(_judged("run-learner", samples, dumped["learner"], own))
        if not any(gap.differs for gap in found + sides):
            # Each side may be within its limit while the run's own error is not. That is then the further side's.
            further = max(sides, key=lambda gap: gap.excess)
            found.append(_judged(further.code, samples, dumped["generator"], dumped["learner"]))
        found += sides
        fitted = {side: _temperature(samples, dumped[side], given) for side, given in temperatures.items()}
        if fitted != temperatures and fitted["generator"] == fitted["learner"]:
            raise ValueError(
                f"both sides' log-probs in the dump fit a temperature of {fitted['learner']:g}.\nFix: give the run's "
                f"own --config, or in its place --temperature {fitted['learner']:g}."
            )
        temperatures = fitted
    else:
        found.append(_judged("decode", samples, generated, prefill))

    if temperatures["generator"] != temperatures["learner"]:
        detail = "The generator's log-probs are at a temperature of {generator:g}, and the learner's at {learner:g}."
        found.append(Gap("temperature", "", UNLIKE, detail=detail.format(**temperatures)))
    return found


def _judged(code: str, samples: Sequence[Sample], one: Sequence[Tensor], other: Sequence[Tensor]) -> Gap:
    """The gap over all rows, or that of one row if the others would hide it."""
    differences = [first - second for first, second in zip(one, other, strict=True)]
    rounding = [sample.own[0] - sample.own[-1] for sample in samples]
    pooled = between_logprobs(code, torch.cat(differences), torch.cat(rounding))
    found = [pooled]
    for sample, difference, own in zip(samples, differences, rounding, strict=True):
        alone = between_logprobs(code, difference, own, least_noise=pooled.noise)  # its own is known too poorly
        if alone.differs:
            found.append(alone._replace(row=sample.number))
    return max(found, key=lambda gap: gap.excess)


def _temperature(samples: Sequence[Sample], dumped: Sequence[Tensor], given: float) -> float:
    """The temperature that explains one side's dumped log-probs: `given`, unless only another does."""
    tried = [sample.by_temperature.shape[1] for sample in samples]
    values = torch.cat([logprobs[:tokens] for logprobs, tokens in zip(dumped, tried, strict=True)])
    rounding = torch.cat([(s.own[0] - s.own[-1])[:tokens] for s, tokens in zip(samples, tried, strict=True)])
    differences = torch.cat([sample.by_temperature for sample in samples], dim=1) - values

    def fits(index: int) -> bool:
        scale = samples[0].asked.temperature / TEMPERATURES[index]  # which scales the logits' rounding too
        return not between_logprobs("", differences[index], rounding * scale).differs

    best = int(differences.abs().mean(dim=1).argmin())
    nearest = min(range(len(TEMPERATURES)), key=lambda index: abs(TEMPERATURES[index] - given))
    return TEMPERATURES[best] if fits(best) and not fits(nearest) else given
