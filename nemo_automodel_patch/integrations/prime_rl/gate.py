"""Judges a step's images before its first `forward`, so that all ranks stop, or mask a sample, together.

Prime-RL makes each micro-batch's pixels only when it trains on it, to save memory. So no pixels are made here.
"""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import reporting, settings
from ...activation.control import is_gone, require
from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call, required, wrap
from ...errors import AlignmentError, UnsupportedUpstreamError, listed, log, restated, to_be_masked
from ...logprobs.watch import never_stopping
from . import pixels, tally
from .logprobs import Logprobs, Place
from .tally import Image, Step, key_of, trainer

_WEIGHTS = ("ce_weights", "ref_kl_weights")  # a token with one of these trains whatever the loss mask says
_ANY_TEXT = 0  # a token id


@dataclass
class Sample:
    """One rollout in a packed micro-batch. `span` is its place there."""

    name: str
    number: int  # its micro-batch's
    micro_batch: dict[str, Any]
    span: slice
    images: list[Image]

    @property
    def trains(self) -> bool:
        """False for the copies with which Prime-RL fills up a rank."""
        return any(stream.any() for stream in self._streams("loss_mask", *_WEIGHTS))

    def place(self) -> Place:
        first_media = min((image.offset - self.span.start for image in self.images), default=None)
        return Place(self.name, self.number, self.span, first_media, list(map(key_of, self.images)))

    def mask(self) -> None:
        """Takes it out of the loss, and makes text of its placeholders so that it needs no pixels."""
        for stream in self._streams("loss_mask", "rl_weights", *_WEIGHTS, "mm_token_type_ids"):
            stream.zero_()
        for image in self.images:
            self.micro_batch["input_ids"][0, image.offset : image.offset + image.length] = _ANY_TEXT
        refs = self.micro_batch["mm_refs"]
        refs.images = [image for image in refs.images if not self.span.start <= image.offset < self.span.stop]
        if not refs.images:
            self.micro_batch["mm_refs"] = None

    def _streams(self, *names: str) -> list[Tensor]:
        return [self.micro_batch[name][0, self.span] for name in names if self.micro_batch.get(name) is not None]


class Verdict(NamedTuple):
    """What one rank tells the others."""

    samples: int
    problems: dict[str, AlignmentError]  # by the sample's name
    refusal: str = ""  # why it cannot go on at all


def install(module: ModuleType, edits: Edits) -> None:
    def get_batch(call: Call) -> Any:
        micro_batches = call()
        if trainer.takes_images:
            with reporting.guard("a step's images"):
                require("prime_rl")
            trainer.step = Step(call["self"].receiver.data_rank, logprobs=Logprobs(list(micro_batches)))
            admit(micro_batches, trainer.step)
        return micro_batches

    def compute_loss(call: Call) -> Any:
        if trainer.step is not None:
            with never_stopping():  # they stay on the device, since a copy would make the host wait before `backward`
                trainer.step.logprobs.learner.append(torch.cat(call["trainer_logprobs"]).detach())
        return call()

    def compute_stats(call: Call) -> Any:
        return call() if trainer.step is None else call() | tally.close(trainer.step)

    if is_gone("prime_rl.trainer.multimodal"):
        raise NotNeeded("this is Prime-RL's later layout, where prime-rl-pictures and prime-rl-slots stand alone")
    wrap(edits, required(module, "DataLoader"), "get_batch", get_batch, "self", report=get_batch)
    statistics = required(importlib.import_module("prime_rl.trainer.utils"), "Tensors")
    wrap(edits, statistics, "compute_stats", compute_stats, report=compute_stats)
    with never_stopping():
        loss = importlib.import_module("prime_rl.trainer.rl.loss")
        wrap(edits, loss, "compute_loss", compute_loss, "trainer_logprobs", report=compute_loss)


def admit(micro_batches: Sequence[dict[str, Any]], step: Step) -> None:
    """Masks this rank's samples that cannot be repaired. All ranks must call it, and all raise if one does."""
    if settings.reporting():
        _judge(micro_batches, step)
        return
    try:
        own = _judge(micro_batches, step)
    except UnsupportedUpstreamError as error:
        own = Verdict(0, {}, str(error))
    except Exception as error:  # the other ranks would wait for this one
        own = Verdict(0, {}, f"nemo-automodel-patch could not check a step's images: {error!r}")
    _decide(list(tally.of_each_data_rank(step, own).values()))
    for name, problem in own.problems.items():
        log(f"Masked out of the loss: {name}: {problem}")


def _judge(micro_batches: Sequence[dict[str, Any]], step: Step) -> Verdict:
    samples, problems = 0, {}
    known: dict[int, AlignmentError | None] = {}
    for sample in list(_samples(micro_batches, step.data_rank)):
        problem, trains = _problem_of(sample, known), sample.trains
        samples += trains
        step.logprobs.places.append(sample.place())
        if trains and problem is None:
            step.trained.update(map(key_of, sample.images))
        elif trains and problem is not None:
            problems[sample.name] = problem
            step.refused_samples += 1
            step.refused_images += len(sample.images)
            if settings.reporting():
                reporting.would(
                    "refuse", "image", problem.code or "other", f"{sample.name}: {problem}", len(sample.images)
                )
        if problem is not None and not settings.reporting():
            sample.mask()
    return Verdict(samples, problems)


def _samples(micro_batches: Sequence[dict[str, Any]], rank: int) -> Iterator[Sample]:
    for number, micro_batch in enumerate(micro_batches):
        images = micro_batch["mm_refs"].images if micro_batch["mm_refs"] else []
        start = 0
        for index, length in enumerate(micro_batch["sequence_lengths"]):
            own = [image for image in images if start <= image.offset < start + length]
            source = micro_batch["env_names"][start] if length else ""
            name = f"sample {index} of micro-batch {number} on data rank {rank}, from {source!r}"
            yield Sample(name, number, micro_batch, slice(start, start + length), own)
            start += length


def _problem_of(sample: Sample, known: dict[int, AlignmentError | None]) -> AlignmentError | None:
    """The error of the sample's first image that cannot be repaired. `known` spares a group's rollouts the work."""
    for index, image in enumerate(sample.images):
        key = key_of(image)
        if key not in known:
            known[key] = pixels.problem_of(image)
        if (problem := known[key]) is not None:
            return restated(problem, listed(problem, item=index))
    return None


def _decide(verdicts: Sequence[Verdict]) -> None:
    """Raises unless the samples with problems, of all ranks, are few enough to be masked."""
    for verdict in verdicts:
        if verdict.refusal:
            raise UnsupportedUpstreamError(verdict.refusal)
    problems = [each for verdict in verdicts for each in verdict.problems.items()]
    if not problems:
        return
    samples = sum(verdict.samples for verdict in verdicts)
    summary, allowed = to_be_masked(len(problems), samples, "what the generator saw")
    if not allowed:
        name, first = problems[0]
        raise restated(first, first.misfits, f"{summary}. The first is {name}: {first.summary}")
