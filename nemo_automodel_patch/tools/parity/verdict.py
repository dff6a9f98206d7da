"""Turns the gaps into a report: the first place where the two sides part, its likely causes, and the next step."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...errors import count
from ..pages import Table
from .gaps import UNLIKE, Gap
from .trace import Row

Report = dict[str, Any]
VERSION = 1
AGREE, PARTIAL, ROUTING, BOTH = "agree", "partial", "routing", "routing and experts"
_REMARKS = ("notes", "not_compared")
_SHOWN = 8  # of the differences between two checkpoints
_WEIGHTS = "Compare that part's tensors in the two checkpoints. If they are equal, try vLLM's defaults for that part."
_CHANGED = "a tensor that an export or a LoRA merge changed or dropped"
# By code, in the order of the comparison: the place, the likely causes, and the next step.
_STAGES = {
    "prompt": (
        "the prompt's ids",
        "the two sides have different tokenizers or chat templates, or size an image differently",
        "Compare the tokenizer's files, the chat template and `mm_processor_kwargs` on the two sides.",
    ),
    "media": (
        "the values that are made of each {part}",
        "different `norm_mean` or `norm_std`, or libraries that decode or resize differently",
        "Compare the two configs, and the versions of Pillow, OpenCV and the sound decoders in the two environments.",
    ),
    "encoder": (
        "the features that the encoder and its projector make of each {part}",
        f"{_CHANGED}; an encoder that vLLM did not load, or quantised; features placed at other tokens",
        _WEIGHTS,
    ),
    "embedding": ("the token embeddings", f"{_CHANGED}; a vocabulary that was resized", _WEIGHTS),
    "layer": ("layer {layer} ({part})", f"{_CHANGED}; quantisation", _WEIGHTS),
    "head": ("the {part}", f"{_CHANGED}; a head that is tied on one side, or quantised", _WEIGHTS),
    "decode": (
        "the engine's decoding, which differs from its own prefill of the same tokens",
        "a cache in low precision (`kv_cache_dtype`, `mamba_ssm_cache_dtype`), or a fault in a kernel for decoding",
        'The learner is not at fault. Try --engine-args \'{"mamba_ssm_cache_dtype": "float32"}\', or another vLLM.',
    ),
    "temperature": (
        "the temperature, which they apply differently",
        "`logprobs_mode: raw_logprobs`, with which vLLM reports its log-probs from before the temperature",
        "Set `policy.generation.vllm_cfg.logprobs_mode=processed_logprobs`, or a temperature of 1.",
    ),
    "logprobs": (
        "the log-probs, although no stage that was compared differs",
        "a fault beyond the traced tokens or in a part that is not compared for this model; small gaps that add up",
        "For Nemotron Omni, raise --trace-gb until every token is traced. Otherwise compare the two checkpoints.",
    ),
    "run-generator": (
        "the run's generator: its log-probs in the dump are not what this checkpoint gives",
        "a refit that failed or dropped a tensor; rollouts from an earlier step; features that outlived a refit",
        "Check the refit, and in an asynchronous run how old the rollouts were.",
    ),
    "run-learner": (
        "the run's learner: its log-probs in the dump are not what this checkpoint gives",
        "it was given other media than the generator; packing, parallelism or a kernel changed its result",
        "Run `nemo-automodel-patch doctor --config RECIPE`, and then a step without packing and context parallelism.",
    ),
    "checkpoint": (
        "their checkpoints, although no stage shows it on these rows",
        "",
        "Export the checkpoint again, unless that difference is meant.",
    ),
}
_NOT_THE_RUNS = (
    "the dump: neither side's log-probs in it are what this checkpoint gives",
    "the checkpoint of another step; other media than the run had; top-p or top-k",
    "Give --model the weights that the dump's step started from.",
)
_LAYERS = {
    "Mamba": "its `D`, `A_log`, `dt_bias` or convolution was dropped or rounded; a different `time_step_limit`",
    "attention": "a cache in low precision (`kv_cache_dtype`)",
    ROUTING: "the router's bias was rounded to bfloat16, or its bias or its weight is stale",
    "experts": "an expert that is stale or in another's place; a different `routed_scaling_factor`",
    BOTH: "the layer's norm differs, or all of its weights do",
}


def worst_of_each(gaps: Iterable[Gap]) -> list[Gap]:
    """For each place, the gap of the row that is furthest beyond its limit, in the order of the comparison."""
    found: dict[tuple[int, int, str], Gap] = {}
    for gap in sorted(gaps, key=lambda gap: gap.excess):
        found[list(_STAGES).index(gap.code), gap.layer or 0, gap.part] = gap
    return [found[place] for place in sorted(found)]


def build(
    rows: Sequence[Row], engine: Mapping[str, Any], learner: Mapping[str, Any], files: Mapping[str, Any]
) -> Report:
    """The report that `--json` prints, from the trace's rows and summary, and what the learner's half found."""
    gaps, names = worst_of_each(Gap(*each) for each in learner["gaps"]), [row.name for row in rows]
    if files["differences"]:
        gaps.append(Gap("checkpoint", "", UNLIKE))
    sources = engine.get("asked", {}), files, engine, learner
    remarks, not_compared = ([text for part in sources for text in part.get(key, ())] for key in _REMARKS)
    stages = [
        gap._asdict() | {"row": None if gap.row is None else names[gap.row], "limit": gap.limit, "differs": gap.differs}
        for gap in gaps
    ]
    samples = [
        {"name": names[sample["row"]], "media": [kind for kind, _ in rows[sample["row"]].files]}
        | {name: sample[name] for name in ("tokens", "scored_tokens", "traced_tokens")}
        | _errors([each for each in learner["differences"] if each["row"] == sample["row"]])
        for sample in engine["samples"]
    ]
    return {
        "version": VERSION,
        "verdict": _verdict(stages, samples, files["differences"], not_compared) | {"not_compared": not_compared},
        "checkpoint_differences": files["differences"],
        "temperature": engine.get("asked", {}).get("temperature", 1.0),
        "logprob_error": _errors(learner["differences"]),
        "generator": {name: engine[name] for name in ("model", "vllm", "dtype")},
        "learner": learner["learner"],
        "rows": samples,
        "stages": stages,
        "notes": remarks + not_compared,
    }


def _errors(differences: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """NeMo-RL's two measures of the log-prob error, with the package and without, over the rows that can be scored."""
    found: dict[str, Any] = {}
    for side in ("with_package", "without_package"):
        values = [value for row in differences for value in row[side] or ()]
        error = sum(math.exp(abs(value)) for value in values) / max(len(values), 1)
        divergence = sum(math.expm1(value) - value for value in values) / max(len(values), 1)
        found[side] = {"error": error, "kl": divergence} if values else None
    return found | {"rows_that_stop_stock": sum(row["without_package"] is None for row in differences)}


def _verdict(
    stages: Sequence[Mapping[str, Any]],
    samples: Sequence[Mapping[str, Any]],
    differences: Sequence[str],
    not_compared: Sequence[str],
) -> dict[str, Any]:
    differing = [each for each in stages if each["differs"]]
    if not differing:
        tokens = sum(each["scored_tokens"] for each in samples)
        size = f"{count(len(samples), 'row')} and {tokens} scored tokens"
        found: dict[str, Any] = dict.fromkeys(("layer", "part", "row", "gap", "noise", "causes"))
        found["reason"] = f"In {size}, no place is further apart than its rounding explains."
        found["reason"] += (
            f" A fault in fewer than 1 of {max(tokens // 3, 1)} tokens may take more --rows and --tokens."
        )
        if not_compared:
            step = "For what a recipe asks, run one step, and give its dump to --dump with that step's checkpoint."
            return {"code": PARTIAL, **found, "headline": "no difference in what could be compared", "next": step}
        step = "If a run's error is high all the same, give its dump to --dump, with that step's checkpoint."
        return {"code": AGREE, **found, "headline": "they agree", "next": step}

    first = dict(differing[0])
    place, causes, step = _STAGES[first["code"]]
    if first["code"] == "layer":
        first["part"] = BOTH if sum(each["layer"] == first["layer"] for each in differing) > 1 else first["part"]
        causes = "; ".join(filter(None, [_LAYERS.get(first["part"]), None if first["part"] == ROUTING else causes]))
    if [each["code"] for each in differing][:2] == ["run-generator", "run-learner"]:
        first["code"], (place, causes, step) = "run-both", _NOT_THE_RUNS
    layers = [{each["layer"] for each in among if each["code"] == "layer"} for among in (differing, stages)]
    if len(layers[0]) > max(len(layers[1]) / 2, 1):
        causes = f"most layers differ, so the two sides have other weights: another step's, or quantised ones; {causes}"
    if differences and first["code"] not in ("decode", "temperature"):  # what is known replaces the guesses
        causes, step = listed(differences), _STAGES["checkpoint"][2]

    fields = {name: first[name] for name in ("code", "layer", "part", "row", "gap", "noise")}
    headline = f"they first part at {place.format(**first)}"
    return fields | {"headline": headline, "reason": _reason(first, differing[1:]), "causes": causes, "next": step}


def listed(differences: Sequence[str]) -> str:
    more = [f"and {len(differences) - _SHOWN:,} more"] if len(differences) > _SHOWN else []
    return "; ".join([*differences[:_SHOWN], *more])


def closing(report: Report) -> list[str]:
    """What follows the verdict's headline: why, the likely causes, and what was not compared."""
    found = report["verdict"]
    causes = [f"Likely causes: {found['causes']}."] if found["causes"] else []
    return [found["reason"], *causes, *(f"Not compared: {text}" for text in found["not_compared"])]


def notes(report: Report) -> list[str]:
    return [f"Note: {text}" for text in report["notes"] if text not in report["verdict"]["not_compared"]]


def _reason(first: Mapping[str, Any], later: Sequence[Mapping[str, Any]]) -> str:
    how = "two sides differ"
    if first["code"] != "prompt" and first["gap"] < UNLIKE:
        times = first["gap"] / first["limit"] * first["times"]
        how = f"gap is {first['gap']:.2g}, which is {times:,.0f} times the noise of {first['noise']:.2g}"
    others = [name_of(each) for each in later if each["code"] not in ("logprobs", "checkpoint")]
    also = f"Also apart: {', '.join(others[:4])}{f' and {len(others) - 4} more' * (len(others) > 4)}." * bool(others)
    opening = f"In {first['row']}, the {how}." if first["row"] else f"The {how}."
    return " ".join(filter(None, [opening, first["detail"], also]))


def name_of(stage: Mapping[str, Any]) -> str:
    code = stage["code"] if stage["layer"] is None else f"layer {stage['layer']}"
    return code if stage["part"] in (None, "", code) else f"{code} ({stage['part']})"


def overview(report: Report) -> str:
    generator, learner = report["generator"], report["learner"]
    return (
        f"Generator: {generator['model']} in vLLM {generator['vllm']}, {generator['dtype']}. "
        f"Temperature: {report['temperature']:g}. "
        f"Learner: {learner['model']} as {learner['class']}, on {learner['device']}."
    )


def gain(report: Report) -> str:
    """One sentence on what the package gains on these rows."""
    errors = report["logprob_error"]
    stops = errors["rows_that_stop_stock"]
    sides = (_error(errors[side], with_kl=True) for side in ("with_package", "without_package"))
    text = "The log-prob error is {} with the package, and {} without.".format(*sides)
    return text + f" The second leaves out {count(stops, 'row')} at which stock would stop." * bool(stops)


def tables(report: Report, *, every_layer: bool) -> Iterator[Table]:
    """The rows and the stages. Without `every_layer`, layers that agree are shown only by the worst of each kind."""
    rows = [
        (row["name"], _media(row["media"]), str(row["tokens"]), str(row["traced_tokens"]), *_both_errors(row))
        for row in report["rows"]
    ]
    yield Table("Rows", ("row", "media", "tokens", "traced", "error", "without the package"), rows)

    layers = sorted((each for each in report["stages"] if each["code"] == "layer"), key=lambda s: s["gap"] / s["limit"])
    shown = [
        *{each["part"]: each for each in layers}.values(),
        *[each for each in report["stages"] if each["differs"]][:8],
    ]
    stages = [each for each in report["stages"] if every_layer or each["code"] != "layer" or each in shown]
    cells = [
        (name_of(each), _number(each["gap"]), _number(each["noise"]), "DIFFERS" if each["differs"] else "agrees")
        for each in stages
    ]
    title = "Stages" if len(stages) == len(report["stages"]) else "Stages, with the worst layer of each kind"
    yield Table(title, ("place", "gap", "noise", ""), cells, prose=True)


def _both_errors(row: Mapping[str, Any]) -> tuple[str, str]:
    return _error(row["with_package"]), "stops" if row["rows_that_stop_stock"] else _error(row["without_package"])


def _error(found: Mapping[str, float] | None, *, with_kl: bool = False) -> str:
    return "unknown" if found is None else f"{found['error']:.5g}" + f" (mismatch KL {found['kl']:.2g})" * with_kl


def _media(kinds: Sequence[str]) -> str:
    return ", ".join(count(kinds.count(kind), kind) for kind in dict.fromkeys(kinds)) or "none"


def _number(value: float) -> str:
    return "unlike" if value >= UNLIKE else f"{value:.1e}"
