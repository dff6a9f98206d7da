"""One step of a NeMo-RL job with one prompt, for host.py, with a meter around the work of each process."""

import functools
import io
import json
import os
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from host_meter import ACTOR, DRIVER, LOADER, Meter
from PIL import Image, ImageDraw

from nemo_automodel_patch import settings
from tests.support import nemo_rl_job as job
from tests.support import nemo_rl_media, vllm_checkpoints, vllm_engine, vllm_media
from tests.support.vllm_images import data_url, encoded

# By name: each picture's (height, width), how many a turn has, and vLLM's context.
WORKLOADS = {
    "scene": ((320, 480), 1, 8192),
    "screen": ((1080, 1920), 1, 8192),
    "pages": ((1754, 1240), 4, 8192),  # A4 at 150 dpi; vLLM must shrink them
    "video": ((720, 1280), 32, 16384),
    "episode": ((1080, 1920), 1, 65536),
}
Log = list[dict[str, Any]]


@dataclass(frozen=True)
class Run:
    workload: str
    gym: bool
    dedup: bool
    learner: str = "Megatron"
    group: int = 16
    turns: int = 1  # the rollouts share only the first turn's pictures

    def __str__(self) -> str:
        parts = [self.workload + f" of {self.turns}" * (self.turns > 1), "Gym" if self.gym else "plain"]
        return ", ".join(parts + ["deduplicated"] * self.dedup + [self.learner] * (self.learner != "Megatron"))


def picture(size: tuple[int, int], seed: object) -> Image.Image:
    """Lines of text beside a photograph's grain, which compresses about as a real screen or page does."""
    noise = np.random.default_rng(abs(hash(seed)))
    image = Image.new("RGB", size[::-1], "white")
    grain = Image.fromarray(noise.integers(0, 256, (size[0] // 8, size[1] // 12, 3), dtype=np.uint8))
    image.paste(grain.resize((size[1] // 3, size[0] // 2), Image.Resampling.BICUBIC))
    for top in range(size[0] // 2, size[0], 18):
        ImageDraw.Draw(image).text((8, top), noise.bytes(size[1] // 14).hex(" ", 3), fill="black")
    return image


@functools.cache
def front_end(context: int, video: bool) -> Any:
    """A real `LLM` whose requests end where they would go to its engine. Each answer is one token."""
    folder = vllm_media.checkpoint(video_target_num_patches=1024) if video else None
    folder = folder or vllm_checkpoints.write_checkpoint(vllm_checkpoints.new_folder(), dtype="bfloat16")
    options = {"mm_processor_cache_gb": 4, "kv_cache_memory_bytes": 2**26, "dtype": "bfloat16"}
    llm, sent = vllm_engine.start(folder, max_model_len=context, **options)[0], []
    llm.llm_engine.engine_core.add_request, llm.llm_engine.output_processor.add_request = sent.append, lambda *_: None

    def answer(*args: Any, **options: Any) -> list[Any]:
        token = SimpleNamespace(token_ids=[5], logprobs=None, finish_reason="stop")
        requests, sent[:] = sent[:], []
        return [
            SimpleNamespace(request_id=each.external_req_id, prompt_token_ids=each.prompt_token_ids, outputs=[token])
            for each in requests
        ]

    llm._run_engine = answer
    return llm


def run_step(run: Run, seed: int) -> Meter:
    """Makes a group's rollouts, and takes them as far as the policy's workers."""
    meter, context, is_video = Meter(), WORKLOADS[run.workload][2], run.workload == "video"
    llm = front_end(context, is_video)
    llm.renderer.clear_mm_cache()
    job.rl("algorithms.grpo")  # now, because it needs the real Ray to import
    settings.set_job("")
    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
    engine = {"max_model_len": context} | ({"video": {"num_frames": 32}} if is_video else {})
    config = job.LEARNERS[run.learner] | {"generation": {"backend": "vllm", "vllm_cfg": engine}}
    if run.gym:
        job.declare_for_gym(config)
    generation = job.generation(llm, vllm_engine.one_token())
    policy = job.policy(nemo_rl_media.processor() if is_video else job.NANO, config)
    with job.local_ray():
        generation.prepare_for_generation()

    if is_video:
        logs = _video(run, seed, llm, meter)
    else:
        logs = _on_gym(run, seed, llm, meter) if run.gym else _plain(run, seed, generation, meter)
    with meter.on(DRIVER), job.local_ray():
        for _ in range(2):  # GRPO flattens the prompts for the advantages, and once more around the rollout
            job.flatten([log[:1] for log in logs])
        data = job.train_data(logs, masked=[row for row, log in enumerate(logs) if len(log[0]["token_ids"]) <= 4])
        policy.get_logprobs(type(data)(data))
        policy.get_logprobs(type(data)(data))  # in place of the reference policy's
        policy.train(data, None, gbs=len(logs))
    meter.trained = int(data["sample_mask"].sum())
    return meter


@functools.lru_cache(maxsize=64)
def _files(workload: str, seed: object) -> list[bytes]:
    size, number, _ = WORKLOADS[workload]
    return [encoded(picture(size, (seed, index)), compress_level=1) for index in range(number)]


def _on_gym(run: Run, seed: int, llm: Any, meter: Meter) -> list[Log]:
    first, results = list(map(data_url, _files(run.workload, seed))), []
    ids = list(vllm_engine.chat(llm, first).prompt_token_ids)[:-1]  # each later turn has pictures of the same size
    with meter.on(DRIVER):
        prompts = job.gym_prompts(first, run.group) if run.dedup else [None] * run.group
    for rollout, prompt in enumerate(prompts):
        later = [list(map(data_url, _files(run.workload, (seed, rollout, turn)))) for turn in range(1, run.turns)]
        sent = _from_actor([first, *later], ids, run.dedup, meter)
        meter.sent += len(sent)
        with meter.on(DRIVER):
            results.append(pickle.loads(sent))
            job.with_prompt(results[-1]["message_log"], prompt)
    return [result["message_log"] for result in results]


def _from_actor(turns: list[list[str]], ids: list[int], dedup: bool, meter: Meter) -> bytes:
    """All that Gym's actor returns for one rollout, serialised. Each turn has these URLs, and adds the same `ids`."""
    if not job.REAL:
        with meter.on(ACTOR):
            log = job.in_gym_actor([(urls, ids, [5]) for urls in turns], deduplicated=dedup)
            return pickle.dumps({"message_log": log})
    output, seen = list[object](), list[int]()
    for urls in turns:
        output += job.gym_request(urls)["responses_create_params"]["input"] if seen else []
        tokens = {"prompt_token_ids": seen + ids, "generation_token_ids": [5], "generation_log_probs": [0.0]}
        output.append({"role": "assistant", **tokens})
        seen = [*seen, *ids, 5]
    request = job.gym_request(turns[0])
    # By way of JSON, so that no two equal URLs are one object, which would be hashed and sent only once.
    request, answer = json.loads(json.dumps([request, request | {"response": {"output": output}}]))
    actor = job.actor_class(job.rl("environments.nemo_gym").NemoGym)
    state, options = SimpleNamespace(cfg={}, _processor=job.NANO), {"include_initial_multimodal_data": not dedup}
    with meter.on(ACTOR):
        result = actor._postprocess_nemo_gym_to_nemo_rl_result(state, request, answer, job.NANO.tokenizer, **options)
        return pickle.dumps(result, protocol=5)


def _plain(run: Run, seed: int, generation: Any, meter: Meter) -> list[Log]:
    files, group = _files(run.workload, seed), generation.worker_group
    with meter.on(LOADER):
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        batch = job.plain_prompts([(images, "w3")], max_length=WORKLOADS[run.workload][2], copies=None)
    group.run_all_workers_sharded_data = meter.on(None)(group.run_all_workers_sharded_data)
    with meter.on(DRIVER):
        batch = batch.repeat_interleave(run.group, share_immutable_media=run.dedup)
        job.respond(generation, batch)
    return batch["message_log"]


def _video(run: Run, seed: int, llm: Any, meter: Meter) -> list[Log]:
    size, number, context = WORKLOADS["video"]
    frames = np.stack([np.asarray(picture(size, (seed, index))) for index in range(number)])
    with tempfile.TemporaryDirectory() as folder:
        parts = nemo_rl_media.saved_frames(frames, Path(folder))
        with meter.on(LOADER):
            prompt = nemo_rl_media.video_prompt(parts, Path(folder), 1024, max_length=context)
    media = {"video": [(frames, {"fps": 1.0, "frames_indices": list(range(number))})]}
    (output,) = llm.generate({"prompt": "<video>", "multi_modal_data": media}, use_tqdm=False)
    with meter.on(DRIVER):
        batch = job.batch_of([{"message_log": prompt, "vllm_content": None, "vllm_images": []}])
        prompts = batch.repeat_interleave(run.group, share_immutable_media=run.dedup)["message_log"]
        return [nemo_rl_media.video_rollout(each, output.prompt_token_ids) for each in prompts]
