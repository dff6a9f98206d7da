"""One step of a NeMo-RL job with one prompt, for host.py, with a meter around the work of each process."""

import contextlib
import ctypes
import functools
import gc
import io
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from nemo_automodel_patch import settings
from nemo_automodel_patch.integrations.nemo_rl.rollouts import cache
from nemo_automodel_patch.media.measure import identify
from tests.support import nemo_rl_job as job
from tests.support import nemo_rl_media, vllm_checkpoints, vllm_engine, vllm_media
from tests.support.vllm_images import data_url, encoded

PROCESSES = ("data loader", "vLLM", "Gym's actor", "driver")
# By name: each picture's (height, width), how many a turn has, and vLLM's context.
WORKLOADS = {
    "scene": ((320, 480), 1, 8192),
    "screen": ((1080, 1920), 1, 8192),
    "pages": ((1754, 1240), 4, 8192),  # A4 at 150 dpi; vLLM must shrink them
    "video": ((720, 1280), 32, 16384),
    "episode": ((1080, 1920), 1, 65536),
}


@dataclass(frozen=True)
class Run:
    workload: str
    gym: bool
    dedup: bool
    learner: str = "Megatron"
    vllm_cache: bool = True
    group: int = 16
    turns: int = 20  # of an episode, in which the rollouts share only the first screenshot

    def __str__(self) -> str:
        parts = [self.workload + f" of {self.turns}" * (self.workload == "episode"), "Gym" if self.gym else "plain"]
        parts += ["deduplicated"] * self.dedup + [self.learner] + ["vLLM's cache off"] * (not self.vllm_cache)
        return ", ".join(parts + [f"{self.group} rollouts"] * (self.group != 16))


class Meter:
    """By process, the CPU time of a step and the most that its resident memory grew in one call."""

    def __init__(self) -> None:
        self.seconds, self.peaks, self.trained = Counter[str](), Counter[str](), 0
        self._open: list[str] = []

    def total(self, processes: tuple[str, ...] = PROCESSES) -> float:
        return sum(self.seconds[name] for name in processes)

    @contextlib.contextmanager
    def on(self, process: str) -> Iterator[None]:
        """Counts the block for `process`. Its time is taken off a block around it, whose memory includes it."""
        outer = self._open[-1] if self._open else None
        if outer is None:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._open.append(process)
        before, start = _memory("VmRSS"), time.process_time()
        yield
        spent = time.process_time() - start
        self._open.pop()
        self.seconds.update({process: spent} | ({outer: -spent} if outer else {}))
        self.peaks[process] = max(self.peaks[process], _memory("VmRSS" if outer else "VmHWM") - before)


def _memory(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(name)).split()[1])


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
def front_end(context: int, cached: bool, video: bool) -> Any:
    """A real `LLM` whose requests end where they would go to its engine. Each answer is one token."""
    folder = vllm_media.checkpoint(video_target_num_patches=1024) if video else None
    folder = folder or vllm_checkpoints.write_checkpoint(vllm_checkpoints.new_folder(), dtype="bfloat16")
    options = {"mm_processor_cache_gb": 4 * cached, "kv_cache_memory_bytes": 2**26, "dtype": "bfloat16"}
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
    meter, context = Meter(), WORKLOADS[run.workload][2]
    llm = front_end(context, run.vllm_cache, run.workload == "video")
    llm.renderer.clear_mm_cache()
    job.rl("algorithms.grpo")  # now, because it needs the real Ray to import
    cache.clear()
    settings.set_job("")
    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
    engine = {"max_model_len": context} | ({"video": {"num_frames": 32}} if run.workload == "video" else {})
    config = job.LEARNERS[run.learner] | {"generation": {"backend": "vllm", "vllm_cfg": engine}}
    if run.gym:
        job.declare_for_gym(config)
    generation = job.generation(llm, vllm_engine.one_token())
    policy = job.policy(nemo_rl_media.processor() if run.workload == "video" else job.NANO, config)
    with job.local_ray():
        generation.prepare_for_generation()

    if run.workload == "video":
        logs = _video(run, seed, llm, meter)
    else:
        logs = _on_gym(run, seed, llm, meter) if run.gym else _plain(run, seed, generation, meter)
    with meter.on("driver"), job.local_ray():
        masked = [row for row, log in enumerate(logs) if len(log[0]["token_ids"]) <= 4]
        data, meter.trained = job.train_data(logs, masked), len(logs) - len(masked)
        policy.get_logprobs(type(data)(data))
        policy.get_logprobs(type(data)(data))  # in place of the reference policy's
        policy.train(data, None, gbs=len(logs))
    return meter


def _files(run: Run, seed: object) -> list[bytes]:
    size, number, _ = WORKLOADS[run.workload]
    return [encoded(picture(size, (seed, index)), compress_level=1) for index in range(number)]


def _on_gym(run: Run, seed: int, llm: Any, meter: Meter) -> list[Any]:
    first, episodes = list(map(data_url, _files(run, seed))), []
    for rollout in range(run.group):
        later = range(1, run.turns if run.workload == "episode" else 1)
        sent, seen, turns = [], [], []
        for urls in [first, *([data_url(*_files(run, (seed, rollout, turn)))] for turn in later)]:
            urls = [f"{url} "[:-1] for url in urls]  # each comes out of its own JSON
            sent += urls
            with meter.on("vLLM"):
                ids = list(vllm_engine.chat(llm, sent).prompt_token_ids)[:-1]
            turns.append((urls, ids[len(seen) :], [5]))
            seen = ids
        episodes.append(turns)
    with meter.on("driver"):
        prompts = job.gym_prompts(first, run.group) if run.dedup else [None] * run.group
    with meter.on("Gym's actor"):
        logs = [job.in_gym_actor(turns, deduplicated=run.dedup) for turns in episodes]
    with meter.on("driver"):
        return [job.with_prompt(log, prompt) for log, prompt in zip(logs, prompts, strict=True)]


def _plain(run: Run, seed: int, generation: Any, meter: Meter) -> list[Any]:
    files, group = _files(run, seed), generation.worker_group
    with meter.on("data loader"):
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        limit = WORKLOADS[run.workload][2]
        batch = job.plain_prompts([(images, "w3")], max_length=limit, copies=None)
    send = group.run_all_workers_sharded_data
    group.run_all_workers_sharded_data = meter.on("vLLM")(send)
    with meter.on("driver"):
        job.respond(generation, batch := batch.repeat_interleave(run.group, share_immutable_media=run.dedup))
    return batch["message_log"]


def _video(run: Run, seed: int, llm: Any, meter: Meter) -> list[Any]:
    size, number, _ = WORKLOADS["video"]
    frames = np.stack([np.asarray(picture(size, (seed, index))) for index in range(number)])
    with tempfile.TemporaryDirectory() as folder:
        parts = nemo_rl_media.saved_frames(frames, Path(folder))
        with meter.on("data loader"):
            prompt = nemo_rl_media.video_prompt(parts, Path(folder), 1024, max_length=16384)
    media = {"video": [(frames, {"fps": 1.0, "frames_indices": list(range(number))})]}
    with meter.on("vLLM"):
        outputs = llm.generate([{"prompt": "<video>", "multi_modal_data": media}] * run.group, use_tqdm=False)
    with meter.on("driver"):
        batch = job.batch_of([{"message_log": prompt, "vllm_content": None, "vllm_images": []}])
        prompts = batch.repeat_interleave(run.group, share_immutable_media=run.dedup)["message_log"]
        return [nemo_rl_media.video_rollout(each, outputs[0].prompt_token_ids) for each in prompts]


@functools.cache
def _one_item(workload: str) -> float:
    file, times = _files(Run(workload, True, True), 0)[0], []
    size = job.NANO._pixels(Image.open(io.BytesIO(file))).shape[1:] if workload != "video" else (384, 672)
    for _ in range(5):
        start = time.process_time()
        source = torch.from_numpy(np.array(Image.open(io.BytesIO(file)))).permute(2, 0, 1)[None].float()
        identify(torch.nn.functional.interpolate(source, size, mode="bicubic", antialias=True).contiguous().bfloat16())
        times.append(time.process_time() - start)
    return min(times)


def limit(run: Run) -> float:
    """The seconds for one decode, one resize and one checksum of each distinct item of a step."""
    later = run.group * (run.turns - 1) if run.workload == "episode" else 0
    return _one_item(run.workload) * (WORKLOADS[run.workload][1] + later)
