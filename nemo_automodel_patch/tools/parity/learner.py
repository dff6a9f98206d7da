"""The learner's half of `parity`: scores a trace's samples, and measures each stage's gap and its rounding noise."""

import importlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...activation.control import apply
from ...checkpoint import companions, hub
from ...checkpoint.complete import open_whole
from ...checkpoint.folder import Checkpoint, read_json
from ...checkpoint.merge import unrounded
from . import families, files, logprobs
from .asked import Asked
from .gaps import CEILING, UNLIKE, Gap
from .halves import Progress, serve
from .prompts import Prompter
from .samples import Sample, Scoring
from .trace import Trace


def main(job: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    apply()
    with torch.no_grad():
        return rehearse(job, progress) if job.get("rehearsal") else score(job, progress)


def rehearse(job: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    """Does what needs no engine, which takes minutes to start.

    Raises what would stop `score`, and returns how the generator's checkpoint differs from the learner's.
    """
    dtype, asked = getattr(torch, job["dtype"], torch.bfloat16), Asked(**job["asked"])  # vLLM also takes "auto"
    scoring, generator = _scoring(job, [], dtype, asked, progress), _folder(job["generator_model"], job)
    _comparer(scoring).rehearse(scoring)
    found = files.Findings()
    if job["base"] or not generator.samefile(scoring.folder):
        prompter = Prompter(str(generator), scoring.prompter.family, scoring.trust, asked.template)
        found = files.compare(scoring, generator, prompter)
    return vars(found)


def score(job: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    """Returns the gaps between `job["model"]` and the trace, and each token's log-prob difference, as plain data."""
    trace = Trace(job["trace"])
    engine, rows = trace.engine(), trace.rows()
    asked = Asked(**engine.get("asked", {}))
    samples = [Sample(trace, each, rows[each["row"]], asked) for each in engine["samples"]]
    scoring = _scoring(job, samples, getattr(torch, engine["dtype"]), asked, progress)
    families.require_same(engine["family"], scoring.prompter.family.name)
    _check_vocabulary(scoring)
    scoring.gaps += [Gap("encoder", "item", UNLIKE, row=each["row"], detail=each["why"]) for each in engine["refused"]]
    name = _comparer(scoring).compare(scoring, engine)
    scored = [sample for sample in samples if sample.own]
    if samples and not scored and not any(gap.differs for gap in scoring.gaps):
        raise ValueError(f"the learner can score none of the rows. {scoring.not_compared[-1]}")
    return {
        "learner": {"model": job["model"], "class": name, "device": str(scoring.device)},
        "gaps": scoring.gaps + (logprobs.gaps(scored, asked) if scored else []),
        "differences": [_differences(sample) for sample in scored],
        "notes": scoring.notes,
        "not_compared": scoring.not_compared,
    }


def _scoring(
    job: Mapping[str, Any], samples: Sequence[Sample], dtype: torch.dtype, asked: Asked, progress: Progress
) -> Scoring:
    folder, trust = _folder(job["base"] or job["model"], job), job["trust_remote_code"]
    family = families.of_folder(folder)
    weights: Path | Checkpoint = folder
    if job["base"]:
        adapter = open_whole(job["adapter"], folder)
        weights = unrounded(adapter, folder)
        with tempfile.TemporaryDirectory() as own:  # the run may have saved another template than its base has
            companions.copy_files(companions.of_base(folder) | companions.tokenizer_of_run(adapter.folder), Path(own))
            prompter = Prompter(own, family, trust, asked.template)
    else:
        prompter = Prompter(str(folder), family, trust, asked.template)
    dtypes = list(dict.fromkeys([dtype, torch.float32]))
    device = torch.device(job["device"] or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Scoring(folder, weights, prompter, samples, dtypes, device, trust, progress)


def _folder(model: str, job: Mapping[str, Any]) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return hub.download(model, ["*.safetensors", *companions.PATTERNS], local_files_only=job["offline"])


def _check_vocabulary(scoring: Scoring) -> None:
    size = families.language_field(read_json(scoring.folder / "config.json"), "vocab_size")
    for sample in scoring.samples:
        if size and (largest := int(sample.ids.max())) >= size:
            raise ValueError(f"{sample.row.name} has the token {largest}, but the learner's `vocab_size` is {size}")


def _comparer(scoring: Scoring) -> ModuleType:
    """The module with this family's `rehearse` and `compare`. Only Omni's needs AutoModel."""
    return importlib.import_module(".omni" if scoring.prompter.family.strict else ".checked", __package__)


def _differences(sample: Sample) -> dict[str, Any]:
    def of(logprobs: torch.Tensor | None) -> list[float] | None:
        difference = None if logprobs is None else (logprobs - sample.generated).nan_to_num(CEILING)
        return None if difference is None else difference.clamp(-CEILING, CEILING).tolist()

    return {"row": sample.number, "with_package": of(sample.own[0]), "without_package": of(sample.stock)}


if __name__ == "__main__":
    serve(main)
