"""Suggests the opt-in settings that would help a job on the AutoModel learner."""

import math
from collections.abc import Mapping
from typing import Any

from ... import settings
from ...checkpoint.installed import loader_leaves_tower_eager
from ...integrations.nemo_rl.route import Route, learner_config

_PATCH_BYTES, _MOST_PATCHES, _PATCHES_A_TOKEN = 2560, 13312, 4  # of the released tower, in bfloat16
_LARGE_IMAGE_CONTEXT = 4096  # less leaves no room for a screen and its answer, and small images gain nothing


def advice(route: Route, policy: Mapping[str, Any], gpus: int) -> dict[str, str]:
    """Returns each `NAME=VALUE` worth setting, with its reason, for a `policy` config whose learner has `gpus` GPUs."""
    if not route.strict_forward or settings.reporting():
        return {}
    found, learner = {}, learner_config(policy)
    if not settings.prefer_composite():
        if not settings.fsdp_vision():
            found[f"{settings.FSDP_VISION}=1"] = "ranks with unlike numbers of images can otherwise hang"
        if not settings.fast_vision() and loader_leaves_tower_eager():  # against a fused tower it gains nothing
            why = "this AutoModel's vision tower has eager attention, which needs much memory; the last bits change"
            found[f"{settings.FAST_VISION}=1"] = why
    frozen = ((learner.get("automodel_kwargs") or {}).get("freeze_config") or {}).get("freeze_vision_tower")
    roomy = (policy.get("max_total_sequence_length") or 0) >= _LARGE_IMAGE_CONTEXT
    if frozen and roomy and route.generator and not settings.feature_cache_bytes():
        megabytes = math.ceil(_patches_of_a_rank(policy, gpus) * _PATCH_BYTES / 2**20)
        why = "for images as large as screens: a frozen tower then encodes each once, which saved a tenth on a CPU"
        found[f"{settings.FEATURE_CACHE_MB}={megabytes}"] = why
    return found


def _patches_of_a_rank(policy: Mapping[str, Any], gpus: int) -> int:
    """Returns the most image patches that one rank can be given in a step."""
    learner, vllm = learner_config(policy), policy["generation"].get("vllm_kwargs") or {}
    sharing = (learner.get("tensor_parallel_size") or 1) * (learner.get("context_parallel_size") or 1)
    rows = math.ceil((policy.get("train_global_batch_size") or 1) * sharing / max(gpus, 1))
    images = (vllm.get("limit_mm_per_prompt") or {}).get("image")
    patches = _PATCHES_A_TOKEN * (policy.get("max_total_sequence_length") or _MOST_PATCHES)
    return rows * (min(patches, images * _MOST_PATCHES) if isinstance(images, int) and images else patches)
