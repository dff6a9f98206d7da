"""A driver with real Ray actors, each in an interpreter of its own. Prints what happened as JSON.

Its one argument is JSON that maps each worker's name to a `runtime_env`.
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Ray listens on every interface, so this runs only in a network namespace with nothing but loopback.")
# The second keeps Ray on 127.0.0.1. It would otherwise find its address by routing to a public one.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl import megatron_workers
from nemo_automodel_patch.integrations.nemo_rl.actors import run_in
from nemo_automodel_patch.rollout import ImageSettings
from nemo_automodel_patch.rollout.probe import probe_pixels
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
class Initializer:
    """Starts an actor from inside the actor's environment, as NeMo-RL does. The actor lasts as long as this one."""

    def start(self, name, args):
        import only_in_workers

        self.actor = getattr(only_in_workers, name).remote(*args)
        return self.actor


_initializers = []


def start_actor(name, environment, *args):
    """Returns a handle to an actor of a class in ray_workers/only_in_workers.py."""
    _initializers.append(Initializer.options(runtime_env=environment).remote())
    return ray.get(_initializers[-1].start.remote(name, args))


def takes_positional_arguments(actor):
    try:
        actor.__ray_call__.remote(print)
    except TypeError:
        return False
    return True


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


def awaited(environment):
    actor = start_actor("Asynchronous", environment)
    ray.get(actor.note_loop.remote())
    found = run_in([actor], lambda self: self.later(4))
    found += run_in([actor], lambda self: asyncio.get_running_loop() is self.loop)
    try:
        run_in([actor], lambda self: self.later(0))
    except ZeroDivisionError:
        found.append("raised")
    ray.kill(actor)
    return found


def on_megatron(environment):
    """What the probe and the gather do in a worker."""
    actor, settings = start_actor("Megatron", environment), ImageSettings()
    probe = megatron_workers.encode_probe([actor], settings, with_noise=True)
    megatron_workers.gather_weights([actor])
    exact = torch.equal(probe.features.flatten(), 2 * probe_pixels(settings).float().flatten())
    calls = ray.get(actor.calls_after_a_forward_pass.remote())
    ray.kill(actor)
    return {"exact": exact, "noise": probe.noise, "trains": probe.trains, "calls": calls}


def main(environments):
    found = {}
    workers = {name: start_actor("Worker", environment, job.LOGGERS) for name, environment in environments.items()}
    found["positional"] = [takes_positional_arguments(worker) for worker in workers.values()]
    for name, worker in workers.items():
        found[name] = outcome(lambda worker=worker: job.policy(workers=[worker]))
    found["megatron"] = outcome(lambda: job.policy(config=job.MEGATRON, workers=[workers["rebuilt"]]))
    found["together"] = outcome(lambda: job.policy(workers=list(workers.values())))

    try:
        ray.get(workers["folder"].refuse.remote(placeholders=7))
    except AlignmentError as error:
        found["error"] = [error.code, error.remedy, *((m.item, m.placeholders) for m in error.misfits)]
    for worker in workers.values():
        ray.kill(worker)

    found["on megatron"] = on_megatron(environments["rebuilt"])
    found["awaited"] = awaited(environments["locked"])
    job.policy(config=job.MEGATRON | {"generation": {"backend": "vllm"}})
    (live, load), (bare, _) = (generation_worker(environments[name]) for name in ("locked", "rebuilt"))
    found["generation"] = outcome(lambda: first_generation([live, bare]))
    for name, worker in (("patched", live), ("bare", bare)):
        ray.get(worker.__ray_call__.remote(fn=load))
        if name == "bare":
            os.environ.pop("_NEMO_AUTOMODEL_PATCH_JOB")  # as in another model's job
        generation = job.generation(job.scripted_engine([]), None)
        generation.worker_group.run_all_workers_sharded_data = lambda method, data, worker=worker, **_: ray.get(
            [worker.generate.remote(data=each) for each in data]
        )
        job.respond(generation, batch := job.plain_prompts([([photo(768, 1024)], "w3")]))
        found[name] = batch["message_log"][0][0].get("media_sources", {}).get("refusal", {}).get("summary")
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        start(folder)
        try:
            print(json.dumps(main(json.loads(sys.argv[1]))))
        finally:
            ray.shutdown()
