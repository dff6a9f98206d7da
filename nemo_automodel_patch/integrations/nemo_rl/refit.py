"""Compares the learner's vision encoder with every vLLM engine's on one picture, around each refit."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch

from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...errors import warn_once
from ...families.registry import family_of_model
from ...media.image.settings import ImageSettings
from ...rollout.probe import Probe, gap, limit, require_same_encoder
from ..automodel.probe import encode_probe
from ..vllm.encoder import probe_features
from . import megatron_workers
from .actors import Actor, run_in
from .engines import engines_of
from .job import Job, logger
from .policy import gate_of
from .route import MEGATRON

_FIRST = "_nemo_automodel_patch_first_probe"  # on the policy: the learner's first `Probe`, or None if it has none


def install(module: ModuleType, edits: Edits) -> None:
    def observe_first(call: Call) -> object:
        """The actor that collects rollouts inherits the job when it starts, which is before the first refit."""
        if Job.current().route.generator == "vllm":
            engines_of(call["policy_generation"])
        return call()

    wrap(edits, module, "refit_policy_generation", _refit, "policy policy_generation", report=_refit)
    if hasattr(module, "async_grpo_train"):
        wrap(edits, module, "async_grpo_train", observe_first, "policy_generation", report=observe_first)


def _refit(call: Call) -> object:
    """Wraps `refit_policy_generation`. A frozen encoder is compared at the first refit only."""
    policy, gate = call["policy"], gate_of(call["policy"])
    if gate is None or not gate.route.compares_encoders:
        return call()
    engines, images = engines_of(call["policy_generation"]), Job.current().images
    first, is_first = getattr(policy, _FIRST, None), not hasattr(policy, _FIRST)
    if not (engines and images and (is_first or (first and first.trains))):
        return call()

    # The learner goes first: once it has sent its weights, it may leave its GPUs to the engines.
    encode = megatron_workers.encode_probe if gate.route.learner == MEGATRON else _encode_on_automodel
    probe = encode(gate.workers, images, with_noise=is_first)
    setattr(policy, _FIRST, first := first or probe)
    result = call()
    if probe is None or first is None:
        return result
    gaps = []
    for engine in run_in(engines, partial(_engine_features, settings=images)):
        gaps += [gap(torch.frombuffer(bytearray(rank), dtype=torch.float32), probe.features) for rank in engine]
    gate.encoder_gap = max(gaps)
    require_same_encoder(gaps, first.noise)
    logger.info("vLLM's vision encoder is the learner's: a gap of %.4f, of %.4f allowed", max(gaps), limit(first.noise))
    return result


def _encode_on_automodel(workers: Sequence[Actor], settings: ImageSettings, *, with_noise: bool) -> Probe | None:
    probe = run_in(workers, partial(_learner_features, settings=settings, with_noise=with_noise))[0]
    if probe is None:
        warn_once("The learner's model is not one whose vision encoder can be run here, so vLLM's is not compared.")
    return probe


def _learner_features(worker: Actor, settings: ImageSettings, with_noise: bool) -> Probe | None:
    model = getattr(worker, "model", None)
    family = family_of_model(model)
    if family is None:
        return None
    probe = encode_probe(model, family, settings, with_noise=with_noise)
    return probe if getattr(worker, "rank", 0) == 0 else None


def _engine_features(worker: Actor, settings: ImageSettings) -> list[bytes]:
    return probe_features(worker.llm, settings)
