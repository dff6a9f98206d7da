"""Asks a job's vLLM engines, before step 0, how they process media."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ... import settings
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...errors import UnsupportedUpstreamError, count, warn_once
from ...media.image.settings import ImageSettings
from ...media.video.geometry import VideoSettings
from ..vllm import front_ends, observe
from ..vllm.video import observe_frames, video_settings
from . import liveness
from .actors import Actor, run_in
from .job import Job, logger

_ENGINES = "_nemo_automodel_patch_engines"  # on a `VllmGeneration`: its workers that hold an engine which takes images
_SHOWN = {
    "image": ["max_model_len", "dynamic", "resize", "background", "color_key", "one_grid"],
    "video": ["tubelet", "target_patches", "keep_aspect", "resize"],
}
Settings = TypeVar("Settings", ImageSettings, VideoSettings)


def install(generation_class: type, edits: Edits) -> None:
    def first_use(call: Call) -> object:
        # Not in `__init__`: the engines may start before the policy, which is what says whose job this is.
        engines_of(call["self"])
        return call()

    for name in ("prepare_refit_info", "prepare_for_generation"):
        wrap(edits, generation_class, name, first_use, "self", report=first_use)


def engines_of(generation: Any) -> list[Actor]:
    """Returns the workers that hold an engine. The first call checks them, and declares their settings to the job."""
    job = Job.current()
    if job.family is None or not job.route.repairs or hasattr(generation, _ENGINES):
        return getattr(generation, _ENGINES, [])
    workers = generation.worker_group.workers
    if settings.reporting():  # a failure is then counted once, and not at every step
        setattr(generation, _ENGINES, [])
    liveness.require_in("generation", workers, ["nemo-rl-engine"], in_vllm=job.family.strict)
    answers = _ask(workers, "image") if job.images else {}
    if job.images and answers:
        images = _agreed("image", answers)
        if images:
            _require_same_form(images, job.images)
        job = replace(job, images=images or job.images, observed=images is not None)
    if job.route.video and job.route.makes("video"):
        require("nemo_rl", "nemo-rl-video")
        job = replace(job, video=_agreed("video", _ask(workers, "video")))
    replace(job, observed=job.observed or not answers).declare()
    setattr(generation, _ENGINES, [workers[rank] for rank in answers])
    return getattr(generation, _ENGINES)


def _ask(workers: list[Actor], kind: str) -> dict[int, Any]:
    return {rank: answer for rank, answer in enumerate(run_in(workers, partial(_observe, kind=kind))) if answer}


def _observe(worker: Actor, kind: str) -> ImageSettings | VideoSettings | str | None:
    """In a worker: returns its engine's settings, text that says why it has none, or None if it takes no `kind`."""
    llm = worker.llm
    if llm is None or not llm.model_config.get_multimodal_config().get_limit_per_prompt(kind):
        return None
    try:
        if kind == "video":  # NeMo-RL's own loader picks the frames, so only their processing is asked for
            return observe_frames(front_ends.of_engine(llm), video_settings(llm.model_config))
        return observe(llm)
    except UnsupportedUpstreamError as error:
        return str(error)
    except Exception as error:  # the driver decides what follows, whatever a new vLLM raises
        return f"vLLM could not be asked how it processes {kind}s: {type(error).__name__}: {error}"


def _agreed(kind: str, answers: Mapping[int, Settings | str]) -> Settings | None:
    """Returns the settings that all engines report. None if they have none, and the user has set `RESIZE` for that."""
    ranks = defaultdict(list)
    for rank, answer in answers.items():
        if not isinstance(answer, str):
            ranks[answer].append(rank)
        elif settings.resize_is_set():
            warn_once(f"{answer}\nAs {settings.RESIZE} is set, the job goes on with its {kind}s unconfirmed.")
            return None
        else:
            fix = f"To train on {kind}s that are not confirmed, set {settings.RESIZE} to float32 or uint8."
            raise UnsupportedUpstreamError(f"Generation worker {rank}: {answer}\n{fix}")
    if not ranks:
        return None
    first, *others = ranks
    if others:
        differing = [name for name, value in vars(first).items() if any(vars(other)[name] != value for other in others)]
        lines = [f"The generation workers process {kind}s differently."]
        lines += [f"  worker {', '.join(map(str, ranks[seen]))}: {_shown(seen, differing)}" for seen in ranks]
        lines.append("Fix: give every node the same vLLM; NRL_FORCE_REBUILD_VENVS=true rebuilds their environments.")
        raise UnsupportedUpstreamError("\n".join(lines))
    if settings.resize_is_set() and first.resize != settings.resize():
        warn_once(f"{settings.RESIZE} is {settings.resize()}, but vLLM resizes in {first.resize}, so that is used.")
    logger.info("Observed in %s, for %ss: %s", count(len(answers), "vLLM engine"), kind, _shown(first, _SHOWN[kind]))
    return first


def _require_same_form(engine: ImageSettings, learner: ImageSettings) -> None:
    def form(side: ImageSettings) -> str:
        way = "keeps each image whole" if side.dynamic else "cuts images into tiles"
        return f"{way} (patches of {side.patch_size})"

    if form(engine) != form(learner):
        raise UnsupportedUpstreamError(
            f"vLLM {form(engine)}, but the learner's processor {form(learner)}. Their counts of tokens can be equal "
            "while their pixels are not.\nFix: have `min_num_patches` in both config.json (under `vision_config`) and "
            "preprocessor_config.json, or in neither, and the same `patch_size` in both."
        )


def _shown(known: ImageSettings | VideoSettings, names: list[str]) -> str:
    return ", ".join(f"{name}={getattr(known, name)}" for name in names)
