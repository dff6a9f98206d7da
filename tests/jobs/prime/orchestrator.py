"""Usage: orchestrator.py PLAN.json. Stands in for the loop of Prime-RL's orchestrator, and for its environments.

Prime-RL's own config, packer and sender are used, and its own pairing of images with their runs of placeholders.
"""

import asyncio
import base64
import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import prime_rl._compat  # noqa: F401
import requests
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.orchestrator import trajectories
from prime_rl.orchestrator.packing import BatchPacker
from prime_rl.transports.rollouts import types
from prime_rl.transports.rollouts.filesystem import FileSystemMicroBatchSender
from prime_rl.utils.pathing import get_broadcast_dir, get_step_path

from tests.jobs.prime.rollouts import KINDS

IMAGE, WORDS, ANSWER, TOP_K = 18, [40, 41, 42], 6, 20


def post(plan, route, **options):
    reply = requests.post(f"{plan['address']}/{route}", timeout=300, **options)
    assert reply.ok, reply.text
    return reply


def load_weights(plan, version):
    """Waits for the trainer's broadcast, and makes the three calls with which Prime-RL loads it."""
    folder = get_step_path(get_broadcast_dir(Path(plan["folder"])), version)
    while not (folder / "STABLE").exists():
        time.sleep(0.05)
    if (folder / "adapter_config.json").exists():  # a new LoRA changes nothing, and such a job has one step
        folder = plan["checkpoint"]
    post(plan, "pause", params={"mode": "keep", "clear_cache": False})
    post(plan, "collective_rpc", json={"method": "update_weights_from_path", "args": [str(folder)]})
    post(plan, "resume")


def generate(plan, kind, step, seed):
    """vLLM's reply for a prompt of this kind, and the prompt's images."""
    urls = KINDS[kind](step)
    ids = [*WORDS, *[IMAGE, WORDS[0]] * len(urls)]
    if kind == "spelled":
        ids += [IMAGE, *WORDS]
    sampling = {"max_tokens": ANSWER, "ignore_eos": True, "seed": seed, "logprobs": 0, "temperature": 1.0}
    sampling["top_k"] = TOP_K if plan["masks"] else 0
    body = {"model": "toy", "token_ids": ids, "sampling_params": sampling, "return_token_ids": True}
    body["cache_salt"] = f"{plan['folder']}-{step}".replace("/", "")[-100:]
    if urls:
        body["content_parts"] = [{"type": "image_url", "url": url} for url in urls]
    return post(plan, "inference/v1/generate", json=body).json(), urls


def rollout(plan, kind, step, number):
    for seed in range(1000 * step + 10 * number, 1000 * step + 10 * number + 10):
        reply, urls = generate(plan, kind, step, seed)
        (choice,) = reply["choices"]
        if IMAGE not in choice["token_ids"]:  # Prime-RL itself stops on a sampled placeholder
            break
    prompt, ids = reply["prompt_token_ids"], reply["prompt_token_ids"] + choice["token_ids"]
    sampled = [False] * len(prompt) + [True] * ANSWER
    token_types = [int(token == IMAGE) for token in ids] if urls else None
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    sample = types.TrainingSample(
        token_ids=ids,
        mask=sampled,
        logprobs=[0.0] * len(prompt) + [token["logprob"] for token in choice["logprobs"]["content"]],
        temperatures=[1.0] * len(ids),
        advantages=[(-1.0) ** number * each for each in sampled],
        env_name=kind,
        mm_token_type_ids=token_types,
        mm_refs=trajectories._build_mm_refs(urls, token_types) if urls else None,
        routed_experts=trajectories._encode_routed_experts(routes, len(ids)),
    )
    if plan["masks"]:
        counts = np.int32([0] * len(prompt) + [len(kept) for kept in choice["sampling_mask"]])
        kept = np.concatenate(choice["sampling_mask"], dtype=np.int32)
        sample.kept_tokens = types.KeptTokens(ids=kept.tobytes(), counts=counts.tobytes())
    if kind == plan["spoiled"]:  # an environment that has put another picture into the trace
        sample.mm_refs.images[0].url = KINDS["page"](0)[0]
    return sample


def packer_for(plan, ranks):
    model = {"name": plan["checkpoint"], "client": {"base_url": f"{plan['address']}/v1"}}
    sizes = {"seq_len": plan["seq_len"], "num_train_workers": ranks, "pad_to_multiple_of": 2}
    return BatchPacker(OrchestratorConfig(model=model, renderer={"name": "default"}, **sizes))


async def main(plan):
    packer, packer_of_one = packer_for(plan, plan["data_ranks"]), packer_for(plan, 1)
    sender = FileSystemMicroBatchSender(Path(plan["folder"]), plan["data_ranks"], plan["first_step"])
    for step, kinds in enumerate(plan["steps"], plan["first_step"]):
        load_weights(plan, step - 1)
        if "|" in kinds:  # Prime-RL would give the rank without images a copy of the other's micro-batch
            samples = [rollout(plan, kind, step, number) for number, kind in enumerate(kinds) if kind != "|"]
            ranks = packer_of_one.pack(samples[: kinds.index("|")]) + packer_of_one.pack(samples[kinds.index("|") :])
        else:
            ranks = packer.pack([rollout(plan, kind, step, number) for number, kind in enumerate(kinds)])
        held = [[len(batch.mm_refs.images) if batch.mm_refs else 0 for batch in rank] for rank in ranks]
        print("IMAGES", json.dumps(held), flush=True)
        await sender.send(ranks)


if __name__ == "__main__":
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())))
