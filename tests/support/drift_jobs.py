"""NeMo-RL jobs that stock trains on a misfit. Each returns the slots and the pixels that the generator had.

This file and nemo_rl_job.py are NeMo-RL's callers, so tests/drift renames things in them too.
"""

import asyncio

import nemo_rl_job as job
from PIL import Image

from tests.support.omni import framed
from tests.support.vllm_images import data_url, encoded

GREY = Image.new("RGB", (128, 96), "grey")  # 12 tokens alone, and 6 where vLLM shrinks it
CLEAR = data_url(encoded(Image.new("RGBA", (128, 96))))
job.NANO.image_processor.min_num_patches = 4


def _pixels(colour, size):
    return job.NANO([Image.new("RGB", size, colour)], "<image>")["pixel_values"][0]


def _train(policy, logs, model):
    job.step(policy, job.train_data(logs))
    job.model_forward(model, policy.worker_group.received[-1])


def _plain(model, asynchronous):
    llm = job.scripted_engine([*framed(12)[1:-1], 3], asynchronous=asynchronous)
    policy, batch = job.plain_policy(), job.plain_prompts([([Image.new("RGBA", (128, 96))], "w3")])
    responding = job.respond(job.generation(llm, None, asynchronous), batch)
    if asynchronous:
        asyncio.run(responding)
    _train(policy, batch["message_log"], model)
    return 12, _pixels("white", (128, 96))


def _gym(model, url, slots, deduplicated=False):
    policy = job.gym_policy()
    prompt = job.gym_prompts([url], 1)[0] if deduplicated else None
    _train(policy, [job.gym_rollout([([url], framed(slots), [6])], prompt=prompt)], model)


def transparent_on_the_plain_path(model):
    return _plain(model, asynchronous=False)


def transparent_on_the_asynchronous_path(model):
    return _plain(model, asynchronous=True)


def shrunk_on_gym(model):
    _gym(model, data_url(encoded(GREY)), 6)
    return 6, _pixels("grey", (96, 64))


def transparent_on_gym(model):
    _gym(model, CLEAR, 12)
    return 12, _pixels("white", (128, 96))


def transparent_and_deduplicated(model):
    _gym(model, CLEAR, 12, deduplicated=True)
    return 12, _pixels("white", (128, 96))


def unreadable_on_gym(model):
    """The counts fit, so only the refusal's own way to the driver can stop this one."""
    policy, image = job.gym_policy(), GREY.copy()
    image._nemo_automodel_patch_source = "data:image/png;base64,AAAA"
    _train(policy, [[job.message(framed(12), images=[image]), job.message([6], "assistant")]], model)
    return 12, None


JOBS = (
    *(transparent_on_the_plain_path, transparent_on_the_asynchronous_path, shrunk_on_gym),
    *(transparent_on_gym, transparent_and_deduplicated, unreadable_on_gym),
)
