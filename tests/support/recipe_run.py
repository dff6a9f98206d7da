"""One step of the real NeMo-RL's `setup` and training loop, from one of its recipe files, in this process.

The worker groups and the refit are replaced, and Ray's actors are plain objects. Gym's servers are not in NeMo-RL's
tree, so its agent is one chat request to a real vLLM engine.
"""

import asyncio
import contextlib
import copy
import inspect
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support import nemo_rl_job as job
from tests.support import vllm_engine
from tests.support.nemo_rl_job import rl

PROMPTS, COPIES, LENGTH = 4, 2, 2048
ENGINE = threading.Lock()  # an asynchronous job's threads share an `LLM`, which takes one call at a time
SMALL = [
    *(f"grpo.num_prompts_per_step={PROMPTS}", f"grpo.num_generations_per_prompt={COPIES}", "grpo.max_num_steps=1"),
    *(f"policy.train_global_batch_size={PROMPTS * COPIES}", f"policy.max_total_sequence_length={LENGTH}"),
    f"policy.generation.vllm_cfg.max_model_len={LENGTH}",
    *("grpo.val_period=0", "grpo.val_at_start=false", "grpo.val_at_end=false", "checkpointing.enabled=false"),
    *("data.shuffle=false", "data.num_workers=0", "data.validation=null", "grpo.overlong_filtering=false"),
    *(f"++logger.{name}_enabled=false" for name in ("wandb", "tensorboard", "mlflow", "swanlab")),
    *("logger.monitor_gpus=false", "++policy.generation.vllm_cfg.enable_vllm_metrics_logger=false"),
]


def recipes():
    """The folder of NeMo-RL's recipes for vision models, or None."""
    folder = job.REAL and Path(rl("utils.config").__file__).resolve().parents[2] / "examples/configs/recipes/vlm"
    return folder if folder and folder.is_dir() else None


class Result:
    """What a call to an actor returns."""

    def __init__(self, value):
        self.value = value

    def __await__(self):
        return asyncio.sleep(0, self.value).__await__()


def get(result, timeout=None):
    return list(map(get, result)) if isinstance(result, list) else result.value if type(result) is Result else result


class Actor:
    def __init__(self, instance):
        self.instance, self.__ray_call__ = instance, SimpleNamespace(remote=lambda *, fn: fn(instance))

    def __getattr__(self, name):
        method = getattr(self.instance, name)

        async def stream(*args):
            async for each in method(*copy.deepcopy(args)):
                yield Result(each)

        remote = stream if inspect.isasyncgenfunction(method) else lambda *a, **k: Result(method(*a, **k))
        return SimpleNamespace(remote=remote, options=lambda **_: SimpleNamespace(remote=remote))


def kill(actor, **options):
    """Ends an asynchronous job's collector, whose threads would otherwise go on into the next run."""
    held = vars(getattr(actor, "instance", actor))
    if held.get("running"):
        held["running"] = False
        for event in (each for each in held.values() if isinstance(each, threading.Event)):
            event.set()


class Workers(mock.MagicMock):
    """A worker group. vLLM's runs NeMo-RL's own worker around `llm`, and the others keep what they are sent."""

    @classmethod
    def start(cls, run, builder, sharding):
        group, kind = cls(), builder.ray_actor_class_fqn.rpartition(".")[2]
        group.dp_size, group.workers = (
            sharding.get_axis_size("data_parallel"),
            [job.LocalWorker(__ray_ready__=mock.Mock())],
        )
        group.get_all_worker_results = lambda results: results
        answers = {"report_node_ip_and_gpu_id": ("127.0.0.1", 0), "_get_raw_spec_counters": {}}
        group.run_all_workers_single_data = lambda method, **_: [Result(answers.get(method, True))]
        if kind.startswith("Vllm"):
            worker = job.vllm_worker(run.llm, run.one_token)
            worker.cfg = builder.args[0]
            group.workers = [job.LocalWorker(llm=run.llm)]
            group.run_all_workers_sharded_data = lambda method, data, **_: [worker.generate(data=each) for each in data]
            return group

        def receive(method, data, **_):
            run.received += [(method, shard) for shard in data]
            for shard in data if run.model and kind.startswith("DTensor") else ():
                with torch.no_grad():
                    run.logits += [
                        job.model_forward(run.model, shard.slice(n, n + 1)).logits for n in range(shard.size)
                    ]
            tokens = {name: [1] for name in ("global_valid_toks", "gen_kl_error", "token_mult_prob_error")}
            trained = {"global_loss": torch.zeros(1), "grad_norm": torch.zeros(1), "all_mb_metrics": tokens}
            scores = ("logprobs", "reference_logprobs")
            return [trained if method == "train" else dict.fromkeys(scores, each["input_ids"] * 0.0) for each in data]

        group.run_all_workers_sharded_data = receive
        return group


class Run:
    """`prompts` are lists of data URLs. Afterwards `received` has each (method, shard) that a learner was sent.

    With a `model`, AutoModel's workers run each row through it, and `logits` has the results.
    """

    def __init__(self, recipe, prompts, engine, folder, model=None):
        from omegaconf import OmegaConf

        self.received, self.metrics, self.prompts, self.folder = [], {}, prompts, folder
        self.model, self.logits = model, []
        files = rl("utils.config")
        files.register_omegaconf_resolvers()
        paths = [f"logger.log_dir={folder}", f"checkpointing.checkpoint_dir={folder}"]
        config = files.parse_hydra_overrides(files.load_config(recipe), [*SMALL, *paths])
        if config.policy.generation.colocated.enabled:
            config.cluster.num_nodes = 1
        self.config = rl("algorithms.grpo").MasterConfig(**OmegaConf.to_container(config, resolve=True))
        (self.llm, self.core), threads = engine, set(threading.enumerate())
        self.core.requests.clear()
        self.one_token = vllm_engine.one_token()
        with contextlib.ExitStack() as stack:
            for change in self._replacements():
                stack.enter_context(change)
            self._train()
            while any(map(_is_collecting, set(threading.enumerate()) - threads)):
                time.sleep(0.1)

    def trained_rows(self):
        """Each row that was trained on, as a worker takes it. Sorted, since asynchronous rollouts come in any order."""
        shards = [shard for method, shard in self.received if method == "train"]
        rows = [job.as_tensors(shard.select_indices([row])) for shard in shards for row in range(shard.size)]
        rows = [{name: value for name, value in row.items() if isinstance(value, torch.Tensor)} for row in rows]
        return sorted(rows, key=lambda row: [row[name].double().sum().item() for name in sorted(row)])

    def _replacements(self):
        import ray

        def cluster(bundle_ct_per_node_list, num_gpus_per_node, **_):
            size = sum(bundle_ct_per_node_list)
            made = mock.MagicMock(num_gpus_per_node=num_gpus_per_node, _sorted_bundle_indices=None)
            made.world_size.return_value, made.get_master_address_and_port.return_value = size, ("127.0.0.1", 0)
            return made

        def group(cluster, builder, sharding_annotations, **_):
            return Workers.start(self, builder, sharding_annotations)

        def start_actor(actor_class, args=(), kwargs=None, **_):
            return Actor(job.actor_class(actor_class)(*args, **kwargs or {}))

        def spin_up(actor):
            actor.rh, actor.rch = (
                object(),
                SimpleNamespace(run_examples=lambda examples, **_: map(self._agent, examples)),
            )

        grpo, gym, generation = rl("algorithms.grpo"), rl("environments.nemo_gym"), rl("models.generation.vllm")
        context = SimpleNamespace(get_actor_name=lambda: job.LocalWorker.running, get_node_id=str)
        yield mock.patch.dict(vars(ray), get=get, get_actor=job.LocalWorker.named.__getitem__, kill=kill)
        yield mock.patch.object(ray, "get_runtime_context", lambda: context)
        yield mock.patch.object(ray.actor.ActorClass, "_remote", start_actor)
        for module in (grpo, rl("algorithms.opd")):
            yield mock.patch.object(module, "RayVirtualCluster", cluster, create=True)
        for name in ("models.policy.lm_policy", "models.generation.vllm.vllm_generation", "distributed.worker_groups"):
            yield mock.patch.dict(vars(rl(name)), RayWorkerGroup=group, RayQueue=list)
        for module in (grpo, gym):
            yield mock.patch.object(module, "get_actor_python_env", lambda name: "/bin/python")
        yield mock.patch("ray.util.queue.Queue", list)
        yield mock.patch.object(rl("models.policy.lm_policy"), "get_default_hf_config", side_effect=ValueError("toy"))
        for name in ("_get_tied_worker_bundle_indices", "init_collective"):
            yield mock.patch.object(generation.VllmGeneration, name, return_value=[])
        yield mock.patch.object(job.actor_class(gym.NemoGym), "_spinup", spin_up)
        yield mock.patch.object(rl("algorithms.utils"), "get_tokenizer", lambda *_, **__: job.NANO)
        yield mock.patch.object(grpo.Logger, "log_metrics", lambda _, metrics, *a, **k: self.metrics.update(metrics))
        yield mock.patch.object(grpo, "MemoryTracker")  # it asks Ray's cluster

    async def _agent(self, row):
        parts = row["responses_create_params"]["input"][0]["content"]
        with ENGINE:
            output = vllm_engine.chat(self.llm, [part["image_url"] for part in parts])
        tokens = {"prompt_token_ids": list(output.prompt_token_ids), "generation_token_ids": [5]}
        response = {"output": [{"role": "assistant", "generation_log_probs": [0.0], **tokens}]}
        return row, {"responses_create_params": row["responses_create_params"], "response": response, "reward": 1.0}

    def _train(self):
        grpo, config, tokenizer = rl("algorithms.grpo"), self.config, job.NANO.tokenizer
        rl("models.automodel.train"), rl("models.automodel.data"), rl("algorithms.async_utils")
        generation = rl("models.generation").configure_generation_config(config.policy["generation"], tokenizer)
        config.policy["generation"] = generation
        on_gym = config.env.get("should_use_nemo_gym")
        if on_gym:
            rl("environments.nemo_gym").setup_nemo_gym_config(config, tokenizer)
        dataset = self._gym_dataset() if on_gym else self._plain_dataset()
        policy, generation, gym, _, loader, _, loss, logger, saver, state, config, teachers, aliases = grpo.setup(
            config, tokenizer, dataset, None, processor=job.NANO
        )
        generation.weight_synchronizer = mock.Mock(sync_weights=lambda **_: None, is_stale=True)
        tasks = {"nemo_gym": gym, "avqa": Actor(SimpleNamespace(step=_score))}
        arguments = (policy, generation, loader, None, tokenizer, loss, tasks, None, logger, saver, state, config)
        if config.grpo.async_grpo.enabled:
            others = {"teacher_worker_groups": teachers, "alias_to_group_alias": aliases}
            grpo.async_grpo_train(*arguments, max_trajectory_age_steps=1, processor=job.NANO, **others)
        else:
            grpo.grpo_train(*arguments, processor=job.NANO)

    def _gym_dataset(self):
        agent = {"agent_ref": {"type": "responses_api_agents", "name": "circle_count_simple_agent"}}
        path = self.folder / "train.jsonl"
        path.write_text("\n".join(json.dumps(job.gym_request(urls) | agent) for urls in [*self.prompts] * 4))
        self.config.data["train"] = {"data_path": str(path)}
        return rl("data.utils").setup_response_data(job.NANO, self.config.data, env_configs=None)[0]

    def _plain_dataset(self):
        """The recipes' datasets are downloads. These rows have the form that their loaders give."""
        from nemo_automodel_patch.media.image.sources import opened

        def row(urls):
            content = [{"type": "text", "text": "w3"}]
            for url in urls:
                with opened(url) as image:
                    content.insert(-1, {"type": "image", "image": image.copy()})
            return {"task_name": "avqa", "messages": [{"content": content}, {"content": ""}]}

        processor = rl("data.processors").PROCESSOR_REGISTRY[self.config.data["default"]["processor"]]
        spec, limit = rl("data.interfaces").TaskDataSpec("avqa"), self.config.data["max_input_seq_length"]
        rows = list(map(row, self.prompts))
        return rl("data.datasets").AllTaskProcessedDataset(rows, job.NANO, spec, processor, max_seq_length=limit)


def _is_collecting(thread):
    return "nemo_rl" in getattr(getattr(thread, "_target", None), "__module__", "")


def _score(logs, infos):
    rows = len(logs)
    observations = [{"role": "environment", "content": ""}] * rows
    return observations, infos, None, torch.arange(rows) % 2.0, torch.ones(rows), None
