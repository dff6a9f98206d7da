"""Asks a job's vLLM engines how they process media, before step 0, and later which size they gave an image."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

from ... import settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import UnsupportedUpstreamError, count, warn_once
from ...media.image.settings import ImageSettings
from ...media.video.geometry import VideoSettings
from ...record.record import Record
from ..vllm import front_ends, observe
from ..vllm.capture import prompt_key, records_ending_with
from ..vllm.video import observe_frames, video_settings
from . import liveness
from .actors import run_in
from .job import Job, logger

_ENGINES = "_nemo_automodel_patch_engines"  # on a `VllmGeneration`: its workers that hold an engine which takes images
_LOOKUP_SECONDS = 60


def install(module: ModuleType, edits: Edits) -> None:
    def first_use(call: Call) -> Any:
        # Not in `__init__`: the engines may start before the policy, which is what says whose job this is.
        engines_of(call["self"])
        return call()

    for name in ("prepare_refit_info", "prepare_for_generation"):
        wrap(edits, required(module, "VllmGeneration"), name, first_use, "self", report=first_use)


def engines_of(generation: Any) -> list[Any]:
    """Returns the workers that hold an engine. The first call checks them, and declares their settings to the job."""
    job = Job.current()
    if job.vision is not None and not hasattr(generation, _ENGINES):
        if settings.reporting():  # a failure is then counted once, and not at every step
            setattr(generation, _ENGINES, [])
        workers = generation.worker_group.workers
        reporting = "nemo-rl-async-engine" if generation.cfg["vllm_cfg"]["async_engine"] else "nemo-rl-engine"
        liveness.require_in("generation", workers, [reporting])
        answers = {rank: answer for rank, answer in enumerate(run_in(workers, _observe_images)) if answer is not None}
        vision, names = job.vision, tuple(name for name, _ in answers.values() if name)
        if answers:
            agreed = _agreed({rank: seen for rank, (_, seen) in answers.items()}, vision.settings)
            vision = dataclasses.replace(vision, settings=agreed)
        if job.route.video and (video := _agreed_video(run_in(workers, partial(_observe, kind="video")))):
            vision = dataclasses.replace(vision, video=video)
        observed = not answers or vision.settings is not job.vision.settings  # and not the checkpoint's, unconfirmed
        dataclasses.replace(job, vision=vision, engines=names or job.engines, observed=observed).declare()
        setattr(generation, _ENGINES, [workers[rank] for rank in answers])
    return getattr(generation, _ENGINES, [])


def recorded(job: Job, ids: Sequence[int], sources: Sequence[str], tokens: Sequence[int]) -> Record | None:
    """Asks the engines for the record of a turn's images. None if they no longer have it, or have several.

    Args:
        ids: the ids that the turn added, which in a first turn are the request's.
        sources, tokens: each image's source digest, and the length of its run.
    """
    if not job.engines:
        return None
    import ray

    try:
        engines = [ray.get_actor(name) for name in job.engines]
        answers = run_in(engines, partial(_records, sources=list(sources), tokens=list(tokens)), _LOOKUP_SECONDS)
    except (ValueError, ray.exceptions.RayError) as error:  # an engine is gone, or busy
        warn_once(f"vLLM could not be asked which size it gave an image ({type(error).__name__}).")
        return None
    found = [each for answer in answers for each in answer]
    records = [record for prompt, record in found if prompt == prompt_key(ids)] or [record for _, record in found]
    return records[0] if len({tuple(image.grid for image in record) for record in records}) == 1 else None


def _records(worker: Any, sources: list[str], tokens: list[int]) -> list[tuple[int, Record]]:
    return records_ending_with(sources, tokens)


def _observe(worker: Any, kind: str) -> Any:
    """In a worker: its engine's settings, text that says why it has none, or None if it takes no `kind`."""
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


def _observe_images(worker: Any) -> tuple[str | None, ImageSettings | str] | None:
    """Runs in a worker. Returns its actor's name with `_observe`'s answer."""
    import ray

    answer = _observe(worker, "image")
    return answer and (ray.get_runtime_context().get_actor_name(), answer)


def _agreed_video(answers: Sequence[VideoSettings | str | None]) -> VideoSettings | None:
    """The video settings that all engines report, or None if video is only counted. May raise, as `_agreed` does."""
    distinct = list(dict.fromkeys(filter(None, answers)))
    if not distinct:
        return None
    if len(distinct) == 1 and isinstance(distinct[0], VideoSettings):
        logger.info(
            "Observed for video: %s", _shown(distinct[0], ["tubelet", "target_patches", "keep_aspect", "resize"])
        )
        return distinct[0]
    why = next((each for each in distinct if isinstance(each, str)), f"The engines' video differs: {distinct}")
    if not settings.resize_is_set():
        raise UnsupportedUpstreamError(f"{why}\nTo have video only counted, set {settings.RESIZE} to float32 or uint8.")
    warn_once(f"{why}\nAs {settings.RESIZE} is set, video is only counted.")
    return None


def _agreed(answers: dict[int, ImageSettings | str], learner: ImageSettings) -> ImageSettings:
    """The image settings that all engines report. Raises `UnsupportedUpstreamError` if none suit the learner."""
    ranks = defaultdict(list)
    for rank, answer in answers.items():
        if isinstance(answer, ImageSettings):
            ranks[answer].append(rank)
        elif settings.resize_is_set():
            warn_once(f"{answer}\nAs {settings.RESIZE} is set, images are made by it and the checkpoint, unconfirmed.")
            return learner
        else:
            raise UnsupportedUpstreamError(
                f"Generation worker {rank}: {answer}\nTo train on the checkpoint's settings unconfirmed, set "
                f"{settings.RESIZE} to float32 or uint8."
            )
    first, *others = ranks
    if others:
        differing = [name for name, value in vars(first).items() if any(vars(each)[name] != value for each in others)]
        groups = (f"worker {', '.join(map(str, ranks[each]))}: {_shown(each, differing)}" for each in ranks)
        raise UnsupportedUpstreamError(
            "The generation workers process images differently.\n  " + "\n  ".join(groups) + "\nFix: give every node "
            "the same vLLM; NRL_FORCE_REBUILD_VENVS=true rebuilds their environments."
        )
    if (first.dynamic, first.patch_size) != (learner.dynamic, learner.patch_size):
        raise UnsupportedUpstreamError(
            f"vLLM {_form(first)}, but the learner's processor {_form(learner)}. Their counts of tokens can be equal "
            "while their pixels are not.\nFix: have `min_num_patches` in both config.json (under `vision_config`) and "
            "preprocessor_config.json, or in neither, and the same `patch_size` in both."
        )
    if settings.resize_is_set() and first.resize != settings.resize():
        warn_once(f"{settings.RESIZE} is {settings.resize()}, but vLLM resizes in {first.resize}, so that is used.")
    names = ["max_model_len", "dynamic", "resize", "background", "color_key"]
    logger.info("Observed in %s: %s", count(len(answers), "vLLM engine"), _shown(first, names))
    return first


def _shown(known: ImageSettings | VideoSettings, names: list[str]) -> str:
    return ", ".join(f"{name}={getattr(known, name)}" for name in names)


def _form(known: ImageSettings) -> str:
    return f"{'keeps each image whole' if known.dynamic else 'cuts images into tiles'} (patches of {known.patch_size})"
