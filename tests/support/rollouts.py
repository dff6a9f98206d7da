"""Samples from a real vLLM engine, and scores the samples with the learner, as a trainer would."""

import functools
from typing import NamedTuple

import torch

from nemo_automodel_patch import NemotronHOmniForCausalLM, rollout
from nemo_automodel_patch.integrations.vllm import captured_record, observe
from tests.support import cpu_engine, vllm_checkpoints, vllm_engine
from tests.support.reference import IMAGE, SOUND
from tests.support.vllm_media import counts

EXACT = 1e-5  # float32's rounding leaves about 2e-6
CONTEXT = 160  # three images that take 54 tokens alone must shrink to share it
_TAGS = {"image": "<image>", "video": "<video>", "audio": "<so_embedding>"}


class Request(NamedTuple):
    """Media as `LLM.generate` takes them. In the prompt, each is followed by a letter."""

    image: tuple = ()
    video: tuple = ()
    audio: tuple = ()
    text: str = "q"

    def prompt(self):
        media = {kind: list(items) for kind in _TAGS if (items := getattr(self, kind))}
        tags = "".join(f"{_TAGS[kind]}a" * len(items) for kind, items in media.items())
        return {"prompt": tags + self.text, "multi_modal_data": media or None}


def start(kind, *, caches=True, **options):
    """An `LLM` with the toy "nano" or "super". Its blocks are short, so that the prefix cache holds parts of images."""
    defaults = {"max_model_len": CONTEXT, "block_size": 32, "weight_transfer_config": {"backend": "file"}}
    defaults |= {"enable_prefix_caching": caches} | ({} if caches else {"mm_processor_cache_gb": 0})
    if caches and cpu_engine.release() < (0, 35):  # later ones have only this mode
        defaults["mamba_cache_mode"] = "align"
    return vllm_engine.start(vllm_checkpoints.toy(kind), **defaults | options)[0]


def sampling(**options):
    from vllm import SamplingParams

    return SamplingParams(**{"max_tokens": 2, "logprobs": 0, "ignore_eos": True, "detokenize": False} | options)


def sample(llm, *requests, **options):
    return llm.generate([request.prompt() for request in requests], sampling(**options), use_tqdm=False)


def trained(kind, seed, parts=""):
    """The toy's weights after an update of each tensor whose name starts with `parts`."""
    noise = torch.Generator().manual_seed(seed)
    return {
        name: tensor * (1 + 0.2 * torch.rand(tensor.shape, generator=noise))
        if name.startswith(parts) and tensor.is_floating_point()
        else tensor
        for name, tensor in vllm_checkpoints.weights(kind).items()
    }


@functools.cache
def settings(kind):
    """What `observe` finds for each of the toy's modalities."""
    llm = start(kind, caches=False, max_model_len=2048)
    return {each: observe(llm, modality=each) for each in ("image", "video", "sound")[: 3 if kind == "nano" else 2]}


class Learner:
    """The composite in float32, with the toy's weights or with `tensors`."""

    def __init__(self, kind, tensors=None):
        folder = vllm_checkpoints.toy(kind)
        if tensors is not None:
            config, folder = folder / "config.json", vllm_checkpoints.saved(tensors).parent
            (folder / config.name).write_text(config.read_text())
        self.model, self._kind = NemotronHOmniForCausalLM.from_pretrained(folder, dtype=torch.float32), kind

    def media(self, request, output, record):
        """`forward`'s arguments for a request's media, made from their sources."""
        known, runs, images = settings(self._kind), counts(output, IMAGE), len(request.image)
        arguments, records = {}, []
        if request.image:
            made = rollout.reproduce(request.image, runs[:images], known["image"], record)
            arguments |= {"pixel_values": made.pixel_values, "imgs_sizes": made.imgs_sizes}
            records.append(made.record)
        if request.video:
            made = rollout.reproduce(request.video, runs[images:], known["video"], record)
            arguments["pixel_values_videos"] = made.pixel_values_videos
            records.append(made.record)
        if request.audio:
            made = rollout.reproduce(request.audio, counts(output, SOUND), known["sound"], record)
            arguments |= {"sound_features": made.sound_features, "sound_attention_mask": made.sound_attention_mask}
            records.append(made.record)
        return arguments | ({"image_record": torch.cat([each.to_tensor() for each in records])} if records else {})

    @torch.no_grad()
    def logprobs(self, prompt, response, media):
        ids = torch.tensor([[*prompt, *response]])
        in_prompt = torch.arange(ids.shape[1])[None] < len(prompt)  # a placeholder that was sampled is text
        logits = self.model(input_ids=ids, media_token_validity_mask=in_prompt, **media).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(response)), response]

    def gap(self, request, output, record=None):
        """The largest difference between a sampled token's log-prob in the engine and here."""
        media, gaps = self.media(request, output, record or captured_record(output)), []
        for each in output.outputs:
            sampled = [step[token].logprob for token, step in zip(each.token_ids, each.logprobs, strict=True)]
            gaps.append((self.logprobs(output.prompt_token_ids, each.token_ids, media) - torch.tensor(sampled)).abs())
        return float(torch.cat(gaps).max())

    def worst(self, llm, *requests, **options):
        """The largest `gap` among these requests, which the engine is sent together."""
        return max(map(self.gap, requests, sample(llm, *requests, **options)))
