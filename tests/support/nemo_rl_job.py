"""A NeMo-RL job in one process on the CPU: the real NeMo-RL where it is importable, and otherwise a stand-in.

The checkpoint's processor is remote code, so it is a stand-in either way. Workers are plain objects.
"""

import asyncio
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pickle
import sys
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import typing_extensions

from tests.jobs.checkpoint_code.pixels import pixels_of
from tests.support.vllm_checkpoints import MEAN, STD

STAND_IN = Path(__file__).parent / "nemo_rl_stand_in"
_FOUND = importlib.util.find_spec("nemo_rl")
REAL = _FOUND is not None and STAND_IN not in Path(_FOUND.origin).parents
# Imported, and never used here.
LOGGERS = ("wandb", "mlflow", "swanlab", "torch.utils.tensorboard", "pynvml") if REAL else ()
IMAGE, OPEN, CLOSE = 18, 19, 20
SPECIAL = {"<image>": IMAGE, "<img>": OPEN, "</img>": CLOSE, "<so_embedding>": 27, "<so_start>": 28, "<so_end>": 29}
CONFIG = {
    "model_name": "toy",
    "dtensor_cfg": {"enabled": True, "_v2": True, "tensor_parallel_size": 1, "context_parallel_size": 1}
    | {"sequence_parallel": False},
    "dynamic_batching": {"enabled": False},
    "sequence_packing": {"enabled": False},
    "tokenizer": {},
    "train_micro_batch_size": 1,
}
FORCE_HF = {"dtensor_cfg": CONFIG["dtensor_cfg"] | {"automodel_kwargs": {"force_hf": True}}}
MEGATRON = {
    "dtensor_cfg": {"enabled": False},
    "megatron_cfg": {"enabled": True, "distributed_data_parallel_config": {"overlap_param_gather": True}}
    | {f"{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "context")},
}
MEGATRON_WITHOUT_OVERLAP = MEGATRON | {
    "megatron_cfg": MEGATRON["megatron_cfg"] | {"distributed_data_parallel_config": {"overlap_param_gather": False}}
}
LEARNERS = {"Megatron": MEGATRON, "AutoModel": {}}


@functools.cache
def rl(name):
    """A module of NeMo-RL."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # no call may start a cluster by accident
    if _FOUND is None and str(STAND_IN) not in sys.path:
        sys.path.append(str(STAND_IN))
    for logger in LOGGERS:
        sys.modules.setdefault(logger, mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(logger, None)))
    with mock.patch.object(typing, "TypedDict", typing_extensions.TypedDict):  # pydantic insists, before Python 3.12
        return importlib.import_module(f"nemo_rl.{name}")


def recipes():
    """The folder of NeMo-RL's recipes for vision models, or None."""
    folder = REAL and Path(_FOUND.origin).resolve().parents[1] / "examples/configs/recipes/vlm"
    return folder if folder and folder.is_dir() else None


class Tokenizer:
    """The vocabulary of `word_tokenizer` in tests/support/vllm_checkpoints.py."""

    model_input_names, pad_token_id, eos_token_id, bos_token_id = ("input_ids", "attention_mask"), 0, 1, None

    def convert_tokens_to_ids(self, token):
        return SPECIAL.get(token) or (int(token[1:]) if token[1:].isdigit() else 0)  # 0 is the unknown token

    def encode(self, text):
        return [self.convert_tokens_to_ids(word) for word in text.replace("<", " <").replace(">", "> ").split()]

    def __call__(self, text, **options):
        return SimpleNamespace(input_ids=torch.tensor([self.encode(text)]))

    def decode(self, ids, **options):
        return ""

    def batch_decode(self, rows, **options):
        return [""] * len(rows)


class Processor:
    """As the released checkpoint's: each image is sized alone, its transparency dropped and its orientation ignored.

    It has no `feature_extractor` and no `video_processor`. A test compares its pixels with transformers' processor's.
    """

    model_input_names, tokenizer = ("input_ids", "attention_mask", "pixel_values", "second_per_grid_ts"), Tokenizer()
    image_processor = SimpleNamespace(model_input_names=["pixel_values"], min_num_patches=1024, max_num_patches=13312)
    image_token, audio_sampling_rate = "<image>", 16000

    def __call__(self, images=None, text=None, return_tensors=None):
        pixels = [self._pixels(image) for image in images]
        counts, alike = [each[0].numel() // 1024 for each in pixels], len({each.shape for each in pixels}) == 1
        runs = iter([OPEN, *[IMAGE] * each, CLOSE] for each in counts)
        ids = [t for token in self.tokenizer.encode(text) for t in (next(runs, [IMAGE]) if token == IMAGE else [token])]
        if return_tensors and not alike:
            raise ValueError("Unable to convert output 'pixel_values' to a tensor")
        made = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "num_tokens": counts}
        made |= {"num_patches": [1] * len(pixels), "imgs_sizes": [tuple(each.shape[1:]) for each in pixels]}
        made = {name: torch.tensor(value) if return_tensors else value for name, value in made.items()}
        return made | {"pixel_values": torch.stack(pixels) if alike else pixels}

    def _pixels(self, image):
        return pixels_of(image, getattr(self.image_processor, "min_num_patches", 1024), 13312, MEAN, STD)

    def apply_chat_template(self, messages, **options):
        return messages[0]["content"]


NANO, SUPER, OTHER = (
    type(name, (Processor,), {})()
    for name in (
        "NemotronH_Nano_Omni_Reasoning_V3Processor",
        "NemotronH_Omni_Reasoning_V3Processor",
        "NemotronNanoVLV2Processor",
    )
)


def message(ids, role="user", images=(), processor=NANO):
    """One message as the Gym actor builds it."""
    made = {"role": role, "content": "", "token_ids": torch.tensor(ids, dtype=torch.int64)}
    if role == "assistant":
        made["generation_logprobs"] = torch.zeros(len(ids))
    utils = rl("data.multimodal_utils")
    resolved = [utils.resolve_to_image(image) for image in images]
    utils.attach_image_model_inputs_to_message(made, images=resolved, processor=processor)
    return made


def gym_prompts(urls, copies):
    """The driver's side of deduplication: a prompt's shared pixels, once for each of its rollouts."""
    batch = {"message_log": [[message([], images=() if REAL else urls)]], "extra_env_info": [gym_request(urls)]}
    batch = rl("distributed.batched_data_dict").BatchedDataDict(batch)
    if REAL:
        rl("experience.rollouts").attach_initial_nemo_gym_image_payloads(batch, NANO, env_config={})
    return batch.repeat_interleave(copies, share_immutable_media=True)["message_log"]


def gym_rollout(turns, *, prompt=None, requested=None):
    """The log of turns of (image URLs, the ids that the turn adds, the response).

    `prompt` is one of `gym_prompts`. `requested` are the dataset's images, where the agent used others.
    """
    return with_prompt(in_gym_actor(turns, requested, deduplicated=prompt is not None), prompt)


def in_gym_actor(turns, requested=None, *, deduplicated):
    if REAL:
        return _sent(_through_gym_actor(turns, turns[0][0] if requested is None else requested, deduplicated))
    log = []
    for urls, ids, response in turns:
        omitted = deduplicated and requested is None and not log
        log += [message(ids, images=() if omitted else urls), message(response, "assistant")]
    return _sent(log)


def _sent(value):
    """As it arrives from another process, where nothing that goes by a tensor's identity follows it."""
    return pickle.loads(pickle.dumps(value))


def with_prompt(log, prompt):
    for view in () if prompt is None else (log[:1], log):  # upstream passes over the first message twice
        rl("experience.rollouts").attach_static_multimodal_payload(view, prompt)
    return log


def gym_request(urls):
    content = [{"type": "input_image", "image_url": url} for url in urls]
    return {"responses_create_params": {"input": [{"role": "user", "content": content}]}}


def _through_gym_actor(turns, requested, deduplicated):
    output, seen = [], []
    for urls, ids, response in turns:
        output += gym_request(urls)["responses_create_params"]["input"] if seen else []
        tokens = {"prompt_token_ids": seen + ids, "generation_token_ids": response}
        output.append({"role": "assistant", "generation_log_probs": [0.0] * len(response), **tokens})
        seen = seen + ids + response
    agent_input = gym_request(turns[0][0])["responses_create_params"]["input"]
    result = gym_request(requested) | {"response": {"output": output, "agent_input": agent_input}}
    return actor_class(rl("environments.nemo_gym").NemoGym)._postprocess_nemo_gym_to_nemo_rl_result(
        SimpleNamespace(cfg={}, _processor=NANO),
        gym_request(requested),
        result,
        NANO.tokenizer,
        include_initial_multimodal_data=not deduplicated,
    )["message_log"]


def actor_class(cls):
    return cls.__ray_metadata__.modified_class if hasattr(cls, "__ray_metadata__") else cls


def plain_prompts(prompts, copies=1, max_length=2**16):
    """A batch from (images, text) pairs, tokenised by the learner."""
    rows = []
    for images, text in prompts:
        if images:
            content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
            datum = {"task_name": "avqa", "messages": [{"content": content}, {"content": ""}]}
            process = rl("data.processors").PROCESSOR_REGISTRY["vlm_hf_data_processor"]
            row = process(datum, SimpleNamespace(prompt=None), NANO, max_length, 0)
        else:
            row = {"message_log": [message(NANO.tokenizer.encode(text))], "vllm_content": text, "vllm_images": []}
        rows.append(row | {"length": len(row["message_log"][0]["token_ids"])})
    batch = batch_of(rows, "length")
    return batch if copies is None else batch.repeat_interleave(copies, share_immutable_media=True)


def batch_of(rows, *others):
    keys = ("message_log", "vllm_content", "vllm_images", *others)
    return rl("distributed.batched_data_dict").BatchedDataDict({key: [row[key] for row in rows] for key in keys})


def scripted_engine(prompt_ids, response=(5,), asynchronous=False):
    """An engine that uses `prompt_ids` whatever it is sent, and captures no record."""
    answer = SimpleNamespace(token_ids=list(response), logprobs=None, finish_reason="stop")
    output = SimpleNamespace(request_id="none", prompt_token_ids=prompt_ids, outputs=[answer])

    async def stream(*args, **kwargs):
        yield output

    limits = SimpleNamespace(model_config=SimpleNamespace(max_model_len=2**16))
    return SimpleNamespace(generate=stream if asynchronous else lambda *args, **kwargs: [output], llm_engine=limits)


def vllm_worker(llm, sampling_params, asynchronous=False):
    """NeMo-RL's vLLM worker around `llm`, with the engine's context, as in a recipe."""
    name, cls = ("_async", "VllmAsyncGenerationWorker") if asynchronous else ("", "VllmGenerationWorker")
    worker = object.__new__(actor_class(getattr(rl(f"models.generation.vllm.vllm_worker{name}"), cls)))
    state = worker_state(asynchronous, getattr(llm, "llm_engine", llm).model_config.max_model_len)
    vars(worker).update(state, llm=llm, _build_sampling_params=lambda **_: sampling_params)
    return worker


def generation(llm, sampling_params, asynchronous=False):
    """NeMo-RL's `VllmGeneration`, whose one worker runs in this process."""
    worker, made = vllm_worker(llm, sampling_params, asynchronous), vllm_generation([llm])

    async def stream(method_name, worker_idx, data, greedy=False):
        async for result in worker.generate_async(data=data, greedy=greedy):
            yield asyncio.sleep(0, result)

    vars(made.worker_group).update(
        run_all_workers_sharded_data=lambda method, data, **_: [worker.generate(data=each) for each in data],
        run_single_worker_single_data=stream,
        get_dp_leader_worker_idx=int,
    )
    one_shard = SimpleNamespace(get_axis_size=lambda axis: 1)
    vars(made).update(sharding_annotations=one_shard, _next_dp_shard_idx=int, fleet_selector=None, fleet_monitor=None)
    made.cfg |= worker.cfg
    return made


def worker_state(asynchronous, context=8192):
    engine = {"async_engine": asynchronous, "max_model_len": context, "use_tqdm": False}
    return {
        "cfg": {"backend": "vllm", "vllm_cfg": engine, "_pad_token_id": 0, "max_new_tokens": 8},
        "routed_experts_dtype": torch.int16,
    }


def respond(generation, batch):
    """Adds a response to each row. With an asynchronous worker, the result must be awaited."""
    flat, lengths = flatten(batch["message_log"])
    data = type(batch)({"input_ids": flat["token_ids"], "input_lengths": lengths})
    data.update({key: batch[key] for key in ("vllm_content", "vllm_images", "vllm_audios") if key in batch})
    name = "generate_responses_async" if generation.cfg["vllm_cfg"]["async_engine"] else "generate_responses"
    return getattr(rl("experience.rollouts"), name)(generation, data, batch, NANO.tokenizer, lengths)


def flatten(logs):
    return rl("data.llm_message_utils").batched_message_log_to_flat_message(logs, pad_value_dict={"token_ids": 0})


def train_data(logs, masked=(), pixel_dtype=torch.bfloat16):
    """As GRPO builds it."""
    rl("algorithms.grpo").add_grpo_token_loss_masks_and_generation_logprobs(logs)
    flat, lengths = flatten(logs)
    return type(flat)(
        input_ids=flat["token_ids"],
        input_lengths=lengths,
        generation_logprobs=flat["generation_logprobs"],
        token_mask=flat["token_loss_mask"],
        sample_mask=torch.tensor([float(row not in masked) for row in range(len(logs))]),
        **flat.get_multimodal_dict(pixel_dtype=pixel_dtype),
    )


def as_tensors(batch):
    """A batch as a worker takes it."""
    return dict(batch) | batch.get_multimodal_dict(as_tensors=True)


def model_forward(model, data):
    """One microbatch through the policy worker."""
    train, process = rl("models.automodel.train"), rl("models.automodel.data").process_microbatch
    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor):
        ranks = [1] if "cp_size" in inspect.signature(process).parameters else []
        inputs = process(data, NANO.tokenizer, False, CONFIG, *ranks)
    if not hasattr(train, "_build_model_batch"):
        return train.model_forward(model, inputs)
    options = {"is_reward_model": False, "allow_flash_attn_args": True, "clone_model_tensors": False}
    return model(**train._build_model_batch(model, inputs, **options))


def forward(model, data):
    """The logits, the images that the tower got, and the language model's arguments."""
    seen = SimpleNamespace(images=[])
    with (
        model.vision_model.register_forward_pre_hook(lambda _, args: seen.images.extend(args[0])),
        model.language_model.register_forward_pre_hook(lambda _, __, kw: vars(seen).update(lm=kw), with_kwargs=True),
    ):
        seen.logits = model_forward(model, data).logits
    return seen


class LocalWorker:
    """A Ray actor and its handle in one."""

    should_disable_forward_pre_hook, gathers = True, 0  # Megatron's worker has this with `overlap_param_gather`

    def __init__(self, **fields):
        vars(self).update(fields, __ray_call__=SimpleNamespace(remote=self._call))

    def _call(self, *, fn):
        """Keywords only, as Ray's handle takes where the driver cannot import the actor's class."""
        return fn(self)

    def disable_forward_pre_hook(self):
        self.gathers += 1

    def enable_forward_pre_hook(self):
        pass


class Group:
    """Keeps what each call sent to the workers."""

    def __init__(self, workers):
        self.workers, self.received = workers, []

    def run_all_workers_sharded_data(self, method, data, **options):
        self.received += data
        trained = {"global_loss": 0, "grad_norm": 0, "all_mb_metrics": {}}
        return [trained if method == "train" else {"logprobs": shard["input_ids"] * 0.0} for shard in data]

    def get_all_worker_results(self, results):
        return results

    def shutdown(self, **options):
        return True


@contextlib.contextmanager
def local_ray():
    """Only this one entry is put back: `patch.dict` would also forget every module that is imported meanwhile."""
    rl("models.generation.vllm.vllm_worker")  # it looks for the real Ray when it is imported
    before = sys.modules.get("ray")
    sys.modules["ray"] = SimpleNamespace(get=lambda results, timeout=None: results, is_initialized=lambda: False)
    try:
        yield
    finally:
        sys.modules.update(ray=before) if before else sys.modules.pop("ray")


def vllm_generation(llms, refit=lambda: None):
    """NeMo-RL's `VllmGeneration`, with a worker in this process for each of `llms`. None holds no engine."""
    rl("models.generation.vllm.vllm_worker")
    made = object.__new__(rl("models.generation.vllm.vllm_generation").VllmGeneration)
    made.cfg = worker_state(False)["cfg"] | {"colocated": {"enabled": False}}
    made.worker_group = Group([LocalWorker(llm=llm) for llm in llms])
    made.weight_synchronizer = SimpleNamespace(sync_weights=lambda **_: refit(), shutdown=lambda: None)
    return made


def declare_for_gym(config):
    settings = CONFIG | config | {"is_vlm": True, "generation": {"vllm_cfg": {}} | config.get("generation", {})}
    rl("environments.nemo_gym").setup_nemo_gym_config(SimpleNamespace(policy=settings, env={}), None)


def policy(processor=NANO, config=None, workers=None, cls=None, **options):
    """NeMo-RL's `Policy`, with Ray actors as its `workers` or else with this process."""
    module = rl("models.policy.lm_policy")
    rl("models.automodel.train"), rl("models.automodel.data"), rl("data.llm_message_utils")
    rl("models.generation.vllm.vllm_generation"), rl("models.generation.vllm.vllm_worker")  # with the real Ray
    group = Group(workers or [LocalWorker()])
    with (
        contextlib.nullcontext() if workers else local_ray(),
        mock.patch.dict(vars(module), RayWorkerGroup=lambda *_, **__: group, RayQueue=list),
        mock.patch.object(module, "get_default_hf_config", side_effect=ValueError("it is a toy")),
    ):
        cluster = SimpleNamespace(world_size=lambda: 1, _sorted_bundle_indices=None)
        return (cls or module.Policy)(cluster, CONFIG | (config or {}), NANO.tokenizer, processor=processor, **options)


def plain_policy(config=None, processor=NANO, **options):
    """A policy whose job generates with vLLM, once its workers have been asked. They hold no engine."""
    made = policy(processor, {"generation": {"backend": "vllm"}} | (config or {}), **options)
    with local_ray():
        vllm_generation([None]).prepare_for_generation()
    return made


def gym_policy(config=None, processor=NANO, **options):
    declare_for_gym(config or {})
    return plain_policy(config, processor, **options)


def sent(policy, data):
    """What the workers are sent to train on."""
    step(policy, data)
    return policy.worker_group.received[-1]


def step(policy, data):
    """A GRPO step's calls. Returns our counts that are not zero, summed as GRPO sums them."""
    with local_ray():
        policy.get_logprobs(type(data)(data))
        metrics = policy.train(data, None, gbs=len(data["input_ids"]))["all_mb_metrics"]
    policy.protected = metrics.pop("images/protected", None) == [1]
    return {name.removeprefix("images/"): sum(values) for name, values in metrics.items() if sum(values)}
