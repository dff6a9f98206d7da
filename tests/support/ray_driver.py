"""A driver with real Ray actors, each in an interpreter of its own. Prints what happened as JSON.

Its one argument is JSON that maps each worker's name to a `runtime_env`.
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Ray listens on every interface, so this runs only in a network namespace with nothing but loopback.")
# The second keeps Ray on 127.0.0.1. It would otherwise find its address by routing to a public one.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl import liveness
from nemo_automodel_patch.integrations.nemo_rl.actors import run_in
from tests.support import nemo_rl_job as job
from tests.support.omni import framed
from tests.support.vllm_images import photo


def start(folder):
    # Even with the dashboard and usage statistics off, its process starts and asks the clouds' metadata servers.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=1,
            num_gpus=0,
            object_store_memory=80 * 2**20,
            _temp_dir=folder,
            log_to_driver=False,
        )


@ray.remote(num_cpus=0)
class Worker:
    """Imports what NeMo-RL's policy worker and Gym actor import, and nothing of ours."""

    def __init__(self, loggers=job.LOGGERS):
        sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in loggers})
        import nemo_rl.models.automodel.data
        import nemo_rl.models.automodel.train  # noqa: F401

        self._processor = type("NemotronH_Omni_Reasoning_V3Processor", (), {})()

    def _spinup(self):
        pass

    def set_tokenizer(self, tokenizer):
        pass

    def train(self, data):
        from nemo_rl.models.automodel import data as batches
        from nemo_rl.models.automodel import train

        shape = {"img_context_token_id": 18, "patch_size": 16, "downsample_ratio": 0.5, "forward": lambda *_, **__: 0}
        model = type("NemotronOmniForConditionalGeneration", (torch.nn.Module,), shape)()
        torch.Tensor.cuda = lambda tensor: tensor
        config = {"dtensor_cfg": {"sequence_parallel": False}}
        return train.model_forward(model, batches.process_microbatch(data, None, False, config, 1))


def outcome(action):
    try:
        action()
    except UnsupportedUpstreamError as error:
        return str(error)
    return "live"


def generation_worker(environment):
    """NeMo-RL's own actor class, which Ray ships by value, with an engine that uses other ids than it is given."""
    cls, state = job.rl("models.generation.vllm.vllm_worker").VllmGenerationWorker, job.worker_state(False)
    response = SimpleNamespace(token_ids=[5], logprobs=None, finish_reason="stop")
    output = SimpleNamespace(request_id="0", prompt_token_ids=framed(494), outputs=[response])

    def init(self, *args):
        vars(self).update(state, llm=None, _build_sampling_params=lambda **_: None)

    def load(self):
        engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=8192))
        self.llm = SimpleNamespace(generate=lambda *_, **__: [output], llm_engine=engine)

    job.actor_class(cls).__init__ = init
    return cls.options(runtime_env=environment, num_cpus=0).remote(*[None] * job.REAL), load


def first_generation(workers):
    generation = job.vllm_generation([])
    generation.worker_group = job.Group(workers)
    generation.prepare_for_generation()


@ray.remote(num_cpus=0)
class Asynchronous:
    """As NeMo-RL's asynchronous vLLM worker, whose engine's calls must be awaited on the actor's own loop."""

    async def note_loop(self):
        self.loop = asyncio.get_running_loop()

    async def later(self, value):
        await asyncio.sleep(0.1)
        return 1 / value


def awaited(environment):
    actor = Asynchronous.options(runtime_env=environment).remote()
    ray.get(actor.note_loop.remote())
    found = run_in([actor], lambda self: self.later(4))
    found += run_in([actor], lambda self: asyncio.get_running_loop() is self.loop)
    try:
        run_in([actor], lambda self: self.later(0))
    except ZeroDivisionError:
        found.append("raised")
    ray.kill(actor)
    return found


def spin_up_gym(environment):
    gym = job.rl("environments.nemo_gym")
    actor = SimpleNamespace(remote=lambda config: Worker.options(runtime_env=environment).remote())
    options = {"enable_router_replay": False, "routed_experts_dtype": "int16", "use_fastokens": False}
    with mock.patch.dict(vars(gym), NemoGym=SimpleNamespace(options=lambda **_: actor), get_actor_python_env=str):
        gym.spinup_nemo_gym_actor({"nemo_gym": {"uv_cache_dir": ""}}, [], "toy", tokenizer=None, **options)


def start_collector(environment):
    """Through the name that NeMo-RL's asynchronous loops import."""
    module = SimpleNamespace(AsyncTrajectoryCollector=Asynchronous)
    liveness.install_collector(module, Edits())
    ray.kill(module.AsyncTrajectoryCollector.options(runtime_env=environment).remote())


def main(environments):
    found = {}
    workers = {name: Worker.options(runtime_env=environment).remote() for name, environment in environments.items()}
    for name, worker in workers.items():
        found[name] = outcome(lambda worker=worker: job.policy(workers=[worker]))
    found["megatron"] = outcome(lambda: job.policy(config=job.MEGATRON, workers=[workers["rebuilt"]]))
    found["together"] = outcome(lambda: job.policy(workers=list(workers.values())))

    data = job.train_data([[job.message(framed(7), images=[photo(480, 640)]), job.message([6], "assistant")]])
    try:
        ray.get(workers["folder"].train.remote(data))
    except AlignmentError as error:
        found["error"] = [error.code, error.remedy, *((m.turn, m.item, m.placeholders) for m in error.misfits)]
    for worker in workers.values():
        ray.kill(worker)

    found["awaited"] = awaited(environments["locked"])
    found["collectors"] = [outcome(lambda n=n: start_collector(environments[n])) for n in ("locked", "rebuilt")]
    found["gym"] = outcome(lambda: spin_up_gym(environments["rebuilt"]))
    (live, load), (bare, _) = (generation_worker(environments[name]) for name in ("locked", "rebuilt"))
    found["generation"] = outcome(lambda: first_generation([live, bare]))
    for name, worker in (("patched", live), ("bare", bare)):
        ray.get(worker.__ray_call__.remote(load))
        if name == "bare":
            os.environ.pop("_NEMO_AUTOMODEL_PATCH_JOB")  # as in another model's job
        generation = job.generation(job.scripted_engine([]), None)
        generation.worker_group.run_all_workers_sharded_data = lambda method, data, worker=worker, **_: ray.get(
            [worker.generate.remote(data=each) for each in data]
        )
        job.respond(generation, batch := job.plain_prompts([([photo(768, 1024)], "w3")]))
        found[f"{name} placeholders"] = int((batch["message_log"][0][0]["token_ids"] == job.IMAGE).sum())
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        start(folder)
        try:
            print(json.dumps(main(json.loads(sys.argv[1]))))
        finally:
            ray.shutdown()
