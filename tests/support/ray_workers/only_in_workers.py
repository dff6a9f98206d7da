"""Actor classes that the driver cannot import, as in NVIDIA's container. They load without this package.

Ray ships an actor's class by value and its base by name. That name leads nowhere in the driver, whose handle then
takes keyword arguments only.
"""

import asyncio
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import ray
import torch


class WorkerImpl:
    """Imports what NeMo-RL's policy worker imports."""

    def __init__(self, loggers):
        sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in loggers})
        import nemo_rl.models.automodel.data
        import nemo_rl.models.automodel.train  # noqa: F401

    def refuse(self, placeholders):
        from PIL import Image

        from nemo_automodel_patch import rollout

        rollout.reproduce([Image.new("RGB", (640, 480))], [placeholders], rollout.ImageSettings())


class AsynchronousImpl:
    """As NeMo-RL's asynchronous vLLM worker, whose engine's calls must be awaited on the actor's own loop."""

    async def note_loop(self):
        self.loop = asyncio.get_running_loop()

    async def later(self, value):
        await asyncio.sleep(0.1)
        return 1 / value


class MegatronImpl:
    """As NeMo-RL's Megatron worker with `overlap_param_gather`. It too is an asynchronous actor."""

    rank, should_disable_forward_pre_hook = 0, True

    def __init__(self):
        omni = torch.nn.Module()
        omni.vision_model, omni.vision_projection = torch.nn.Dropout(0.5), torch.nn.Linear(1, 1, bias=False)
        omni.vision_model.register_parameter("scale", torch.nn.Parameter(torch.ones(1)))
        torch.nn.init.constant_(omni.vision_projection.weight, 2.0)
        omni.vision_model.register_forward_pre_hook(lambda *_: self.calls.append("gathered in forward"))
        omni._encode_images = lambda pixels, *_: omni.vision_projection(omni.vision_model(pixels)[..., None])[..., 0]
        self.model, self.calls = torch.nn.Module(), []
        self.model.module = omni

    def disable_forward_pre_hook(self):
        self.calls.append("gathered")

    def enable_forward_pre_hook(self):
        self.calls.append("hooked")

    async def calls_after_a_forward_pass(self):
        self.model.module.vision_model(torch.ones(1))
        return [*self.calls, self.model.module.vision_model.training]


@ray.remote(num_cpus=0)
class Worker(WorkerImpl):
    pass


@ray.remote(num_cpus=0)
class Asynchronous(AsynchronousImpl):
    pass


@ray.remote(num_cpus=0)
class Megatron(MegatronImpl):
    pass
