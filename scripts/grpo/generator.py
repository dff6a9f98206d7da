"""The generator: a vLLM engine with this package's plugin, which samples for the learner and takes its weights."""

# ruff: noqa: E402
import quick_start  # noqa: F401

from tests.support import cpu_engine

cpu_engine.prepare()

import gc
import json
import math
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import checkpoint
import routing
import safetensors.torch
import task
import torch
from messages import Options, Sample
from vllm import CompletionOutput, RequestOutput, SamplingParams

from nemo_automodel_patch.integrations.vllm import captured_record, observe
from tests.support import vllm_engine

# vLLM shrinks a request's pictures to share its context. 47 tokens hold two at full size, and three that shrink.
CONTEXT = {"images": 47, "video": 128, "sound": 128}
MODALITY = {"images": "image", "video": "video", "sound": "sound"}
URL_PART = {"images": "image_url", "video": "video_url", "sound": "audio_url"}


class Generator:
    """The learner calls these methods from its own process."""

    def __init__(self, options: Options) -> None:
        torch.manual_seed(options.seed)
        checkpoint.write(options.checkpoint, options.dtype, hears=options.task == "sound")
        routing.report_experts()
        gc.freeze()  # vLLM collects three times as it starts, and would visit all that the imports made
        self._kind, self._version = options.task, -1
        self._llm, _ = vllm_engine.start(
            options.checkpoint,
            load_format="dummy",  # as NeMo-RL starts it: every weight comes from a refit
            dtype=options.dtype,
            seed=options.seed,
            max_model_len=CONTEXT[options.task],
            max_num_seqs=256,
            max_num_batched_tokens=4096,
            kv_cache_memory_bytes=2**26,
            allowed_local_media_path=options.folder,
            logprobs_mode="processed_logprobs",  # after the temperature and top-k
            enable_return_routed_experts=True,
        )

    def settings(self) -> Any:
        """How this engine processes the task's files."""
        return observe(self._llm, modality=MODALITY[self._kind])

    def refit(self, weights: bytes, version: int) -> None:
        vllm_engine.refit(self._llm, safetensors.torch.load(weights))
        self._version = version

    def prompts(self, problems: list[task.Problem]) -> list[Sample]:
        """A sample without a response for each problem, for a teacher to answer."""
        outputs = self._chat(problems, SamplingParams(max_tokens=1, detokenize=False))
        return [self._sample(problem, output) for problem, output in zip(problems, outputs, strict=True)]

    def rollouts(self, problems: list[task.Problem]) -> tuple[list[list[Sample]], int]:
        """A group of rollouts for each problem, and the version of the weights that sampled them."""
        shared = {"n": task.GROUP, "top_k": task.TOP_K, "temperature": task.TEMPERATURE}
        shared |= {"logprobs": 2 * task.TOP_K, "ignore_eos": True, "detokenize": False}  # ties keep more than k tokens
        outputs = self._chat(problems, [SamplingParams(max_tokens=len(each.answer), **shared) for each in problems])
        groups = [
            [self._sample(problem, output, **_sampled(each)) for each in output.outputs]
            for problem, output in zip(problems, outputs, strict=True)
        ]
        return groups, self._version

    def _chat(self, problems: list[task.Problem], sampling: Any) -> list[RequestOutput]:
        """vLLM reads, decodes and processes the files itself."""
        part, conversations = URL_PART[self._kind], []
        for problem in problems:
            media = [{"type": part, part: {"url": Path(path).as_uri()}} for path in problem.files]
            conversations.append([{"role": "user", "content": [*media, {"type": "text", "text": task.QUESTION}]}])
        return self._llm.chat(conversations, sampling, use_tqdm=False)

    def _sample(self, problem: task.Problem, output: RequestOutput, **sampled: Any) -> Sample:
        if (record := captured_record(output)) is None:
            raise RuntimeError("vLLM's request was not captured; is this package switched off?")
        return Sample(self._kind, problem, list(output.prompt_token_ids), record, **sampled)


def _sampled(completion: CompletionOutput) -> dict[str, Any]:
    """The fields of a `Sample` that describe one response."""
    steps = completion.logprobs
    return {
        "response": list(completion.token_ids),
        "logprobs": [step[token].logprob for token, step in zip(completion.token_ids, steps, strict=True)],
        "allowed": [[token for token, each in step.items() if math.isfinite(each.logprob)] for step in steps],
        "experts": completion.routed_experts.tolist(),
    }


def serve(options: Options, learner: Connection) -> None:
    """Answers each (method, arguments) from the learner, until it hangs up."""
    generator = Generator(options)
    while True:
        try:
            method, arguments = learner.recv()
        except EOFError:
            return
        learner.send(getattr(generator, method)(*arguments))


if __name__ == "__main__":
    serve(Options(**json.loads(sys.argv[1])), Connection(int(sys.argv[2])))
