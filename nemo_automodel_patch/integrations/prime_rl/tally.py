"""What a trainer's rank did with a step's images, and the metrics of all ranks."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch.distributed as dist

from ... import settings
from ...errors import log
from ...logprobs.watch import Sample, Watch, never_stopping
from ...media.entry import Level
from .logprobs import Logprobs

_Value = TypeVar("_Value")
_PROTECTED = (
    "nemo-automodel-patch, Prime-RL: PROTECTED. Every image of this step was trained on as vLLM saw it. "
    "Not compared: the outputs of the two vision encoders."
)


class Image(Protocol):
    """Prime-RL's reference to an image, and to its run of placeholders in a micro-batch."""

    url: str
    offset: int
    length: int


def key_of(image: Image) -> int:
    """Names an image without holding on to its file, which Prime-RL frees after each micro-batch."""
    return hash((image.url, image.length))


@dataclass
class Step:
    """One rank's part of a step. Images are named by `key_of`."""

    data_rank: int = 0  # context-parallel ranks share one, and its samples
    trained: Counter[int] = field(default_factory=Counter)
    made: dict[int, bool] = field(default_factory=dict)  # those that we have made, and whether that was a repair
    refused_images: int = 0
    refused_samples: int = 0
    logprobs: Logprobs = field(default_factory=Logprobs)


@dataclass
class Trainer:
    """What this process knows of its job. The first two fields are the same on every rank."""

    takes_images: bool = False
    is_omni: bool = False
    step: Step | None = None  # None in fine-tuning
    has_claimed: bool = False
    watch: Watch = field(default_factory=Watch)


trainer = Trainer()


def of_each_data_rank(step: Step, value: _Value) -> dict[int, _Value]:
    """Exchanges a value among the ranks, all of which must call this."""
    found = [(step.data_rank, value)] * dist.get_world_size()
    dist.all_gather_object(found, (step.data_rank, value))
    return dict(found)


def close(step: Step) -> dict[str, float]:
    """Returns the step's metrics. All ranks must call this."""
    level = Level.GEOMETRY if trainer.is_omni else Level.COUNT
    own = Counter[object]({"images": step.refused_images, "samples": step.refused_samples})
    for key, number in step.trained.items():
        own[level if key in step.made else "unseen"] += number
        own["repairs"] += number if step.made.get(key) else 0
    samples, watched = list[Sample](), dict[str, float]()
    with never_stopping():
        samples = list(step.logprobs.samples({} if settings.reporting() else step.made))
    step.logprobs = Logprobs()  # frees the micro-batches
    ranks = of_each_data_rank(step, (own, samples)).values()
    total = sum((counts for counts, _ in ranks), Counter[object]())
    with never_stopping():
        watched = trainer.watch.step([sample for _, part in ranks for sample in part], speaks=dist.get_rank() == 0)

    metrics = {str(each).replace(" ", "_"): total[each] for each in reversed(Level)}
    if settings.reporting():
        metrics |= dict.fromkeys(("repaired", "masked", "masked_samples", "protected"), 0)
        metrics |= {"would_repair": total["repairs"], "would_refuse": total["images"]}
    else:
        if total[level] and not total["unseen"] and not trainer.has_claimed:
            trainer.has_claimed = True
            log(_PROTECTED, logging.INFO)
        metrics |= {"repaired": total["repairs"], "masked": total["images"], "masked_samples": total["samples"]}
        metrics["protected"] = int(trainer.has_claimed and not total["unseen"])
    return {f"images/{name}": value for name, value in metrics.items()} | watched
