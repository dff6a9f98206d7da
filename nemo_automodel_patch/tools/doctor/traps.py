"""Finds the settings that raise or hide the log-prob error although the media are right, and those that stop dumps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..prime_config import PrimeConfig, is_prime_config
from ..recipe_file import opened_recipe, selected

Traps = Iterator[tuple[str, str]]  # a code, and the setting with its effect

_RAW = "vLLM's raw log-probs ignore it, and the learner applies it. Set {}.logprobs_mode=processed_logprobs"
_NO_DUMP = "`diagnose` will have no dump to read: {}. The job still logs the metrics `logprob_error/*`"
_PRIME_FILTERS = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}  # with the values that do nothing


def find(path: Path, overrides: Sequence[str]) -> list[tuple[str, str]]:
    if is_prime_config(path):
        return list(dict.fromkeys(_of_prime_rl(PrimeConfig(path, overrides))))
    with opened_recipe(path, overrides) as config:
        return list(_of_nemo_rl(partial(selected, config)))


def _of_nemo_rl(value: Callable[[str], Any]) -> Traps:
    """`value` gives the recipe's value for a dotted key, or None."""
    sampling, engine, options = (f"policy.generation{part}" for part in ("", ".vllm_cfg", ".vllm_kwargs"))
    algorithm = "ppo" if value("ppo") else "grpo"
    if not value(algorithm):
        return

    def unless(code: str, key: str, harmless: tuple[object, ...], effect: str) -> Traps:
        if value(key) not in (None, *harmless):
            yield code, f"{key}={value(key)}: {effect}"

    is_vllm = value(f"{sampling}.backend") == "vllm"
    is_raw = is_vllm and "processed_logprobs" not in (value(f"{part}.logprobs_mode") for part in (engine, options))
    cut = _RAW.format(engine) if is_raw else "rounding makes the two sides leave out different tokens"
    yield from unless("top-p", f"{sampling}.top_p", (1,), cut)
    yield from unless("top-p", f"{sampling}.top_k", (-1,), cut)
    if is_raw:
        yield from unless("temperature", f"{sampling}.temperature", (1,), _RAW.format(engine))
    elif is_vllm and not value("env.should_use_nemo_gym"):
        yield from unless("banned-words", f"{sampling}.bad_words", ([],), "only vLLM's log-probs leave them out")
    for key in (f"{engine}.precision", f"{engine}.kv_cache_dtype", f"{options}.mamba_ssm_cache_dtype"):
        if is_vllm:
            alike = ("auto", "float32" if "mamba" in key else value("policy.precision"))
            yield from unless("precision", key, alike, "vLLM rounds otherwise than the learner")
    is_async, threshold = value(f"{algorithm}.async_{algorithm}.enabled"), f"{algorithm}.seq_logprob_error_threshold"
    if is_async:
        yield "stale", f"{algorithm}.async_{algorithm}.enabled=True: older weights sample, so learning raises the error"
    yield from unless("hidden", threshold, (), "`token_mult_prob_error` leaves out the worst rows")
    if algorithm == "grpo" and value("loss_fn.force_on_policy_ratio") and value(threshold) is None:
        yield (
            "hidden",
            f"loss_fn.force_on_policy_ratio=True: no learner's log-probs are kept, unless you set {threshold}",
        )
    if value("async_rl"):
        yield "no-dump", _NO_DUMP.format("the single controller writes none")
    elif algorithm == "ppo" and not is_async:
        yield "no-dump", _NO_DUMP.format("PPO writes one only with ppo.async_ppo.enabled=true")
    elif algorithm == "grpo" and value("env.should_log_nemo_gym_responses"):
        yield "no-dump", _NO_DUMP.format("GRPO writes one only with env.should_log_nemo_gym_responses=false")


def _of_prime_rl(config: PrimeConfig) -> Traps:
    engine, shared = "inference.vllm", config.first(dict, "orchestrator.train.sampling") or {}
    is_raw = config.first(str, f"{engine}.logprobs_mode") == "raw_logprobs"
    for source in config.first(list, "orchestrator.train.source") or [{}]:
        sampling = shared | source.get("sampling", {})
        if is_raw and sampling.get("temperature", 1) != 1:
            yield "temperature", f"sampling.temperature={sampling['temperature']}: {_RAW.format(engine)}"
        for name, value in sampling.get("extra_body", {}).items():
            if value != _PRIME_FILTERS.get(name, value):
                yield "top-p", f"sampling.extra_body.{name}={value}: vLLM samples with it, and the trainer ignores it"
    for key in (f"{engine}.quantization", f"{engine}.kv_cache_dtype", "trainer.model.quantization.type"):
        if config.first(str, key) not in (None, "auto", "bfloat16"):
            yield "precision", f"{key}={config.first(str, key)}: vLLM rounds otherwise than the trainer"
    if not config.first(bool, "trainer.enable_token_export"):
        yield "no-dump", _NO_DUMP.format("Prime-RL writes one only with trainer.enable_token_export=true")
