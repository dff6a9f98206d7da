"""The learner's way to the generator. Every rank makes each call: rank 0 sends it, and shares the answer."""

import random
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import safetensors.torch
import task
import torch.distributed as dist
from messages import Options, Sample

from nemo_automodel_patch.checkpoint import refit_stream


class Client:
    """Poses random problems to the generator, and refits it."""

    def __init__(self, options: Options, generator: Connection) -> None:
        self._options, self._generator, self._rng = options, generator, random.Random(options.seed)
        self.settings = _from_rank_0(lambda: self._call("settings"))

    def refit(self, model: Any, version: int) -> None:
        weights = {name: tensor.clone() for name, tensor in refit_stream(model)}  # every rank takes part in the gathers
        _from_rank_0(lambda: self._call("refit", safetensors.torch.save(weights), version))

    def prompts(self, pictures: list[int]) -> list[Sample]:
        """For each number of pictures, a new problem with its prompt and no response."""
        return _from_rank_0(lambda: self._call("prompts", self._pose(pictures)))

    def rollouts(self, pictures: list[int], version: int) -> list[list[Sample]]:
        """For each number of pictures, a new problem's group of rollouts, sampled with this version of the weights."""
        groups, theirs = _from_rank_0(lambda: self._call("rollouts", self._pose(pictures)))
        if theirs != version:
            raise RuntimeError(f"these rollouts are from policy {theirs}, and the learner is at {version}")
        return groups

    def _pose(self, pictures: list[int]) -> list[task.Problem]:
        return [task.pose(self._options.task, each, Path(self._options.folder), self._rng) for each in pictures]

    def _call(self, method: str, *arguments: Any) -> Any:
        self._generator.send((method, arguments))
        return self._generator.recv()


def _from_rank_0(compute: Callable[[], Any]) -> Any:
    result = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]
