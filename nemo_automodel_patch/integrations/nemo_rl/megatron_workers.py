"""What the driver has Megatron's policy workers do. They need not have this package, so each task is nested."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch

from ... import reporting, settings
from ...errors import warn_once
from ...media.image.settings import ImageSettings
from ...rollout.probe import Probe, gap, nudged, probe_pixels
from .actors import Actor, run_in


def gather_weights(workers: Sequence[Actor]) -> None:
    """Gives every rank the weights of the step that has just ended, so that a refit sends those.

    With `overlap_param_gather`, each rank updates its own shard and gets the others' only in the next forward pass.
    """
    if settings.reporting():
        if len(workers) > 1:
            where = "with `overlap_param_gather`, a refit sends vLLM the other ranks' shards from before the step"
            reporting.would("repair", "refit", "stale-weights", where)
        return

    def gather(worker: Actor) -> None:
        if worker.should_disable_forward_pre_hook:
            worker.disable_forward_pre_hook()  # this gathers, which is how NeMo-RL does it before a save
            worker.enable_forward_pre_hook()

    run_in(workers, gather)


def encode_probe(workers: Sequence[Actor], image_settings: ImageSettings, *, with_noise: bool) -> Probe | None:
    """Encodes the probe picture with the policy's vision encoder. None, with a warning, if that cannot be done."""
    picture = probe_pixels(image_settings)
    # This model has no float32 path, so its noise is how far the features move when the pixels round otherwise.
    pictures = [picture, nudged(picture)] if with_noise else [picture]
    arrays = [pixels.float().numpy() for pixels in pictures]

    # Every rank runs it, since tensor parallelism splits the tower.
    def encode(worker: Actor) -> tuple[list[np.ndarray], bool] | None:
        model = worker.model
        while hasattr(model, "module"):  # Megatron wraps it for data parallelism, and for half precision
            model = model.module
        if model.vision_model is None:  # a later stage of the pipeline
            return None
        modules = [*model.vision_model.modules(), *model.vision_projection.modules()]
        before = [(module.training, module._forward_pre_hooks) for module in modules]
        try:
            for module in modules:  # the hooks would gather weights, and so change what the refit sends
                module.training, module._forward_pre_hooks = False, OrderedDict()
            features, device = [], next(model.vision_model.parameters()).device
            for array in arrays:
                pixels, sizes = torch.tensor(array, device=device), torch.tensor([array.shape[2:]], device=device)
                frames = torch.ones(1, dtype=torch.int32, device=device)
                with torch.no_grad():
                    encoded = model._encode_images(pixels, sizes, None, frames)
                features.append(encoded.float().flatten(end_dim=-2).cpu().numpy())
        finally:
            for module, (training, hooks) in zip(modules, before, strict=True):
                module.training, module._forward_pre_hooks = training, hooks
        trains = any(weight.requires_grad for module in modules for weight in module.parameters(recurse=False))
        return (features, trains) if worker.rank == 0 else None

    try:
        answer = run_in(workers, encode)[0]
    except (AttributeError, TypeError) as error:  # a model of Megatron-Bridge that encodes in another way
        cause = str(error).strip().rpartition("\n")[2]
        warn_once(f"Megatron's vision encoder cannot be run alone ({cause}), so vLLM's is not compared.")
        return None
    if answer is None:
        return None
    features = [torch.tensor(array) for array in answer[0]]
    return Probe(features[0], gap(features[-1], features[0]), trains=answer[1])
