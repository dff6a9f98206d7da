"""The engine's half of `parity`: a real vLLM samples from each row, prefills the sample again, and leaves a trace."""

import importlib.util
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...activation.control import apply
from ...errors import count, printable
from ...integrations.vllm import captured_record
from ...integrations.vllm.engine import MEL, MEL_MASK, REFUSES, vllm_class
from ...integrations.vllm.front_ends import as_rounded, data_url
from ...integrations.vllm.images import read_pixels
from ...integrations.vllm.prompts import collapsed
from ...integrations.vllm.video import read_frames, refuse_pruning
from ...record.record import Record
from . import container, families
from .asked import Asked
from .halves import Progress, serve
from .prompts import Prompter, sources
from .trace import Row, Trace

# Hooks need eager mode. Rows are sent one at a time, and each must be computed whole.
DEFAULTS = {"enforce_eager": True, "enable_prefix_caching": False, "max_num_seqs": 4, "disable_log_stats": True}
# A recipe's own extension is only for refits. Ours applies the temperature where the recipe's `logprobs_mode` would.
TAPS = {"worker_extension_cls": f"{__package__}.taps.WorkerExtension", "logprobs_mode": "raw_logprobs"}
_NAMES = {"image": "image", "video": "video", "sound": "audio"}  # vLLM's
_LEAST_TOKENS = 2  # the first sampled token comes from the prefill


def main(job: dict[str, Any], progress: Progress) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("vLLM is not installed in this environment. Name one that has it: --engine-python PATH")
    apply()
    container.prepare_vllm()
    remarks = prepare_rows(job)
    from vllm import LLM

    llm = LLM(model=job["generator_model"], **DEFAULTS | job["engine_args"] | TAPS)
    write_trace(llm, job, progress, remarks)
    llm.llm_engine.engine_core.shutdown()


def prepare_rows(job: Mapping[str, Any]) -> dict[str, list[str]]:
    """Leaves only rows in the trace whose video can be read here. Returns the summary's remarks on that."""
    trace = Trace(job["trace"])
    given = trace.rows()
    rows, left_out = container.without_video_files(given, job["engine_args"])
    if not rows:
        raise ValueError(f"no row can be used. {left_out[0]}\nFix: install opencv-python-headless on both sides.")
    if rows != given:
        trace.write_rows(rows)
    remarks = {"notes": [], "not_compared": left_out}
    if any(row not in given for row in rows):
        remarks["notes"].append("There is no OpenCV, so both sides got the frames that NeMo-RL decoded from a video.")
    return remarks


def write_trace(llm: Any, job: Mapping[str, Any], progress: Progress, remarks: dict[str, list[str]]) -> None:
    """Adds samples of the first `job["rows"]` rows that the engine takes to the trace that holds those rows."""
    trace, engine = Trace(job["trace"]), _Engine(llm, job)
    rows, samples, left_out, refused = trace.rows(), list[dict[str, Any]](), [], []
    for number, row in enumerate(rows):
        if len(samples) == job["rows"]:
            break
        progress(len(samples), min(job["rows"], len(rows)))
        try:
            prompt = engine.rendered(row)
        except (ImportError, OSError, ValueError, vllm_class("exceptions", "VLLMValidationError")) as error:
            left_out.append(f"{row.name}: {printable(error)[:300]}")
            continue
        try:
            samples.append({"row": number} | engine.traced(trace, number, row, prompt))
        except vllm_class("exceptions", "VLLMValidationError") as error:
            if REFUSES not in str(error):
                raise
            refused.append({"row": number, "why": str(error).partition(REFUSES)[2]})  # its encoder is not whole
    if not samples and not refused:
        raise ValueError(f"vLLM takes none of the rows. The first: {left_out[0]}")
    if left_out:
        remarks["not_compared"].append(f"vLLM does not take {count(len(left_out), 'row')}. {'; '.join(left_out)}")
    dtype = str(llm.model_config.dtype).removeprefix("torch.")
    about = {"model": job["generator_model"], "vllm": version("vllm"), "dtype": dtype, "family": engine.family.name}
    trace.finish(
        about | remarks | {"asked": job["asked"], "layers": engine.layers, "samples": samples, "refused": refused}
    )


class _Engine:
    def __init__(self, llm: Any, job: Mapping[str, Any]) -> None:
        self._llm, self._job, asked = llm, job, Asked(**job["asked"])
        self.family = families.of_config(llm.model_config.hf_config.to_dict(), job["generator_model"])
        self.layers = getattr(llm.model_config.hf_text_config, "hybrid_override_pattern", "") * self.family.strict
        self._prompter = Prompter(llm.model_config.tokenizer, self.family, job["trust_remote_code"], asked.template)
        if self._prompter.tokenizer is None:
            raise ValueError(f"the generator's tokenizer cannot be loaded: {self._prompter.lacking}")
        media = llm.model_config.get_multimodal_config()
        refuse_pruning(media.video_pruning_rate)
        self._connector = vllm_class("multimodal.media", "MediaConnector")(media_io_kwargs=media.media_io_kwargs)
        self._temperature = asked.temperature / asked.generator_temperature  # what is left for the sampler to apply
        if asked.generator_temperature != 1:
            llm.collective_rpc("divide_logits", args=(asked.generator_temperature,))

    def rendered(self, row: Row) -> dict[str, Any]:
        """The row as vLLM's front end processes it. Raises `ValueError` if it leaves no room, or is not the dump's."""
        media = {_NAMES[kind]: [self._decoded(kind, each) for each in items] for kind, items in sources(row).items()}
        request: dict[str, Any] = {"multi_modal_data": media} if media else {}
        if row.rollout is None:
            request["prompt"] = self._prompter.text(row)
        else:
            request["prompt_token_ids"] = ids = row.rollout.ids[: row.rollout.positions[-1] + 1]
            for known in self.family.released:
                if known.kind == "sound":
                    request = collapsed(request, request["prompt_token_ids"], {"clip": known.tokens}, adds_frame=True)
            image = {"image": self.family.tokens["image"]}
            request = collapsed(request, request["prompt_token_ids"], image, self.family.adds_frame)
        (prompt,) = self._llm.renderer.render_cmpl([request], skip_mm_cache=True)
        length, context = len(prompt["prompt_token_ids"]), self._llm.model_config.max_model_len
        if row.rollout and list(prompt["prompt_token_ids"]) != ids:
            raise ValueError("its media get other placeholders than in the dump; give the run's --max-model-len")
        if length + (0 if row.rollout else _LEAST_TOKENS) >= context:
            raise ValueError(f"its {length} tokens leave no room in a context of {context}; raise --max-model-len")
        return prompt

    def _decoded(self, kind: str, source: Any) -> Any:
        fetch = getattr(self._connector, f"fetch_{_NAMES[kind]}")
        return fetch(data_url(f"{_NAMES[kind]}/any", source)) if isinstance(source, bytes) else source

    def traced(self, trace: Trace, number: int, row: Row, prompt: dict[str, Any]) -> dict[str, Any]:
        """Writes one row's tensors, and returns what the trace's summary says of it."""
        ids, strict = list(prompt["prompt_token_ids"]), self.family.strict
        tensors: dict[str, Tensor] = {}
        if row.rollout:
            positions = row.rollout.positions
        else:
            response, tensors["sampled"] = self._sample(prompt)
            ids, positions = ids + response, list(range(len(ids), len(ids) + len(response)))

        if strict:
            allowance = int(self._job["trace_gb"] * 2**30) // self._job["rows"]
            self._llm.collective_rpc("start_taps", args=(allowance,))
        try:
            # The worker's taps give Omni's log-probs. Those of a whole prompt would take gigabytes.
            options = {"prompt_logprobs": None if strict else 0, "skip_reading_prefix_cache": True}
            output = self._generate(prompt | {"prompt_token_ids": ids}, max_tokens=1, temperature=0, **options)
        finally:
            arguments = str(trace.model_file(number)), ids, positions
            traced = self._llm.collective_rpc("finish_taps", args=arguments)[0] if strict else 0
        if strict and not traced:
            raise ValueError("vLLM's layers cannot be watched while it runs them compiled; leave `enforce_eager` on")
        if not strict:
            tensors["prefill"] = torch.tensor([output.prompt_logprobs[n][ids[n]].logprob for n in positions])

        record = captured_record(output) if strict else Record()
        if record is None or (strict and len(record.entries) != sum(map(len, sources(row).values()))):
            raise ValueError(f"what vLLM did with the media of {row.name} could not be recorded")
        tensors |= {"ids": torch.tensor(ids), "positions": torch.tensor(positions)} | self._media(prompt, record)
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, trace.sample_file(number))
        return {
            "tokens": len(ids),
            "scored_tokens": len(positions),
            "traced_tokens": traced,
            "record": record.to_json(),
        }

    def _sample(self, prompt: dict[str, Any]) -> tuple[list[int], Tensor]:
        room = self._llm.model_config.max_model_len - len(prompt["prompt_token_ids"]) - 1
        # Any learner but Omni's fails on a sampled placeholder. The log-probs are taken before this bias.
        special = {*self._prompter.tokenizer.all_special_ids, *self.family.tokens["image"]}
        options = {"logit_bias": None if self.family.strict else dict.fromkeys(special, -100.0), "ignore_eos": True}
        most = min(self._job["tokens"], room)
        (found,) = self._generate(prompt, max_tokens=most, temperature=self._temperature, logprobs=0, **options).outputs
        logprobs = [step[token].logprob for token, step in zip(found.token_ids, found.logprobs, strict=True)]
        return list(found.token_ids), torch.tensor(logprobs)

    def _generate(self, prompt: dict[str, Any], **options: Any) -> Any:
        sampling = vllm_class("sampling_params", "SamplingParams")(detokenize=False, **options)
        engine, outputs = self._llm.llm_engine, []
        engine.add_request(uuid.uuid4().hex, dict(prompt), sampling)  # `generate` would render it again
        while engine.has_unfinished_requests():
            outputs += engine.step()
        return outputs[-1]

    def _media(self, prompt: Mapping[str, Any], record: Record) -> dict[str, Tensor]:
        """The normalised values that go to vLLM's encoders, by kind and number, each as [lines, values of a line]."""
        found = {}
        for kind, name in _NAMES.items():
            for index, item in enumerate(prompt.get("mm_kwargs", {}).get(name, ())):
                fields = item.get_data()
                if not self.family.strict:
                    values = self._scaled(fields["pixel_values"])
                elif kind == "sound":
                    values = fields[MEL][fields[MEL_MASK] != 0]
                elif kind == "video":
                    values = read_frames(fields, record.videos[index].settings)
                else:
                    values = read_pixels(fields, record[index].grid, record[index].settings)
                found[f"{kind}.{index}"] = as_rounded(values.flatten(end_dim=-2))
        return found

    def _scaled(self, patches: Tensor) -> Tensor:
        """Qwen's or Gemma's patches, normalised. From 0.35 on, vLLM leaves that to its model."""
        if patches.dtype != torch.uint8:
            return patches
        own = self._prompter.processor.image_processor
        scaling = own.do_rescale, own.rescale_factor, own.do_normalize, own.image_mean, own.image_std
        return own.rescale_and_normalize(patches.reshape(len(patches), 3, 1, -1), *scaling).reshape(patches.shape)


if __name__ == "__main__":
    serve(main)
