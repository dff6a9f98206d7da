"""Compares the learner's vision encoder with every vLLM engine's on one picture, around each refit."""

from functools import partial
from types import ModuleType
from typing import Any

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
from .actors import run_in
from .driver import gate_of
from .engines import engines_of
from .job import Job, logger
from .route import MEGATRON

_FIRST = "_nemo_automodel_patch_first_probe"  # on the policy: the learner's first `Probe`, or None if it has none


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, module, "refit_policy_generation", _refit, "policy policy_generation", report=_refit)


def _refit(call: Call) -> Any:
    """Wraps `refit_policy_generation`. A frozen encoder is compared at the first refit only."""
    policy, generation = call["policy"], call["policy_generation"]
    gate = gate_of(policy)
    if gate is None or not gate.route.strict:
        return call()
    if not any(cls.__name__ == "VllmGeneration" for cls in type(generation).__mro__):
        warn_once(
            f"{type(generation).__name__} is not vLLM, so neither its image settings nor its encoder are checked."
        )
        return call()
    engines, vision = engines_of(generation), Job.current().vision
    first, is_first = getattr(policy, _FIRST, None), not hasattr(policy, _FIRST)
    if not (gate.route.compares_encoders and engines and vision and (is_first or (first and first.trains))):
        return call()

    # The learner goes first: once it has sent its weights, it may leave its GPUs to the engines.
    encode = megatron_workers.encode_probe if gate.route.learner == MEGATRON else _encode_on_automodel
    probe = encode(policy, vision.settings, with_noise=is_first)
    setattr(policy, _FIRST, first := first or probe)
    result = call()
    if probe is None or first is None:
        return result
    answers = run_in(engines, partial(_engine_features, settings=vision.settings))
    found = (torch.frombuffer(bytearray(rank), dtype=torch.float32) for engine in answers for rank in engine)
    gaps = [gap(features, probe.features) for features in found]
    gate.encoder_gap = max(gaps)
    require_same_encoder(gaps, first.noise)
    logger.info("vLLM's vision encoder is the learner's: a gap of %.4f, of %.4f allowed", max(gaps), limit(first.noise))
    return result


def _encode_on_automodel(policy: Any, settings: ImageSettings, *, with_noise: bool) -> Probe | None:
    learner = partial(_learner_features, settings=settings, with_noise=with_noise)
    probe = run_in(policy.worker_group.workers, learner)[0]
    if probe is None:
        warn_once("The learner's model is not one whose vision encoder can be run here, so vLLM's is not compared.")
    return probe


def _learner_features(worker: Any, settings: ImageSettings, with_noise: bool) -> Probe | None:
    model = getattr(worker, "model", None)
    family = family_of_model(model)
    if family is None:
        return None
    probe = encode_probe(model, family, settings, with_noise=with_noise)
    return probe if getattr(worker, "rank", 0) == 0 else None


def _engine_features(worker: Any, settings: ImageSettings) -> Any:
    return probe_features(worker.llm, settings)
