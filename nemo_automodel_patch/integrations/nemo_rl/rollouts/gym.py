"""Repairs and seals images on the Gym path, where a message has the rollout's ids and the processor adds the pixels."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

from PIL import Image
from torch import Tensor

from .... import settings
from ....activation.control import require
from ....activation.edits import Edits
from ....activation.wrapping import Call, required, wrap
from ....core import causes
from ....errors import refusal
from ....media.image.sources import Source
from ....record.record import Record
from .. import engines, liveness
from ..job import Job, Vision, keep_informed, route_of
from ..transport import (
    FIELDS,
    MEGATRON_SOUND,
    NOTES,
    RECORD,
    SOUND,
    Message,
    add_note,
    packed_like,
    record_of,
    segments,
)
from . import video
from .messages import Changes, apply, image_changes, slot_runs

# With deduplication the pixels come before the ids. The prompt's message keeps its sources until they meet.
PENDING = "image_sources"
_ORIGIN = "_nemo_automodel_patch_origin"
_DOWNLOAD_SECONDS = 60
# Later releases try a repair of their own with these counts, and mark a message that needs none of the prompt's pixels.
_EXPECTED, _MATCHED = "expected_num_tokens_per_image", "_rollout_matched_media"


def install_attach(module: ModuleType, edits: Edits) -> None:
    def resolve(call: Call) -> Any:
        """Remembers an image's origin, because `resolve_to_image` drops the transparency that vLLM sees."""
        image, given = call(), call["image_path_or_image"]
        setattr(image, _ORIGIN, getattr(image, _ORIGIN, None) if image is given else given)
        return image

    def attach(call: Call) -> None:
        job = Job.current()
        family = job.protected_family(call["processor"]) if call["images"] else None
        if family is None:
            return call()
        message, vision = call["message"], job.vision or Vision.of(family, call["processor"])
        gave_up = _attach_as_stock(call)
        # Only a message without any tensor may lack ids. In any other, they have been renamed.
        ids = message["token_ids"] if any(isinstance(value, Tensor) for value in message.values()) else ()
        sources = [_source(module, image, before_rollout=not len(ids)) for image in call["images"]]
        seen = all(hasattr(image, _ORIGIN) for image in call["images"])
        if not len(ids):
            require("nemo_rl", "nemo-rl-rollouts")
            message[PENDING] = {"sources": tuple(sources), "seen": seen, **dataclasses.asdict(vision)}
            return None
        changes = _changes(message, sources, ids, vision, job, seen)
        if gave_up and changes[NOTES]:
            raise gave_up  # NeMo-RL then masks the sample, as on stock
        apply(changes | ({_MATCHED: True} if gave_up else {}), message)
        return None

    def extract(call: Call) -> Any:
        """Packs the record that `video` has put among a processor's results, which NeMo-RL would leave out."""
        record = call["processed"].get(RECORD)
        return call() if record is None else call() | {RECORD: module.PackedTensor(record, 0)}

    def uses_placeholder(call: Call) -> bool:
        """Every sample passes here, so a patch that does not fit stops the job at this point."""
        return Job.current().protected_family(call["processor"]) is not None or call()

    wrap(edits, module, "uses_image_placeholder", uses_placeholder, "processor")
    needs = "message images processor pad_dynamic_image_shapes"
    wrap(edits, module, "attach_image_model_inputs_to_message", attach, needs, report=attach)
    wrap(edits, module, "resolve_to_image", resolve, "image_path_or_image", report=resolve)
    wrap(edits, module, "extract_multimodal_model_inputs", extract, "processed", report=extract)
    for name in ("iter_logical_segments", "deduplication_enabled"):
        required(required(module, "PackedTensor"), name)
    for name in ("PACKED_MULTIMODAL_FIELDS", "WIRE_MULTIMODAL_FIELDS"):  # later releases refuse any other field
        if hasattr(module, name):
            edits.set(module, name, getattr(module, name) | {*FIELDS, *SOUND, *MEGATRON_SOUND})


def _attach_as_stock(call: Call) -> ValueError | None:
    """Runs NeMo-RL's own attachment. If its repair gives up, attaches the processor's pixels, and returns its error."""
    if settings.reporting():
        return call()
    call["pad_dynamic_image_shapes"] = True  # the model crops by `imgs_sizes`, so mixed sizes need no opt-in
    try:
        call()
    except ValueError as error:
        if call.get(_EXPECTED) is None:
            raise
        call[_EXPECTED] = None
        call()
        return error
    return None


def install_reattach(module: ModuleType, edits: Edits) -> None:
    needs = "target_message_log source_message_log"
    wrap(edits, module, "attach_static_multimodal_payload", reattach, needs, report=reattach)


def reattach(call: Call) -> None:
    """Wraps `attach_static_multimodal_payload`, which gives each rollout its prompt's shared pixels."""
    sources = [each for each in call["source_message_log"] if PENDING in each or record_of(each).videos]
    targets = [(target, dict(target)) for target in call["target_message_log"]]
    call()
    job = Job.current()
    for (target, before), source in product(targets, sources):
        shared = segments(source["pixel_values"])
        if not any(given is ours for given in segments(target.get("pixel_values")) for ours in shared):
            continue
        if PENDING not in source:
            video.compare_prompts(source, target, job.vision)
            continue
        if "pixel_values" in before:  # the agent's own images, or an earlier pass over the same message, must stay
            if settings.reporting() and segments(before["pixel_values"])[0] is not shared[0]:
                add_note(target, would_repair=[causes.SUBSTITUTED.code])
            packed = type(source["pixel_values"])
            apply({key: before.get(key) for key, value in source.items() if isinstance(value, packed)}, target)
        else:
            kept = source[PENDING]
            vision, ids = Vision.from_fields(kept), target["token_ids"]
            apply(_changes(source, kept["sources"], ids, vision, job, kept.get("seen", True)), target)


def _changes(message: Message, sources: Sequence[Source], ids: Any, vision: Vision, job: Job, seen: bool) -> Changes:
    """`image_changes` for a Gym message. Gym returns no record, so the engines are asked if a grid is in doubt.

    Unless the images were `seen` being opened, they may have lost their transparency, and so are only counted.
    """
    ask = partial(engines.recorded, job, ids.tolist())
    changes = image_changes(message, sources, slot_runs(ids, vision.tokens), vision.settings, ask=ask)
    if seen or changes[NOTES]:
        return changes
    counted = Record.of(dataclasses.replace(entry, source=None) for entry in record_of(changes).entries)
    return changes | {RECORD: packed_like(changes[RECORD], counted.to_tensor())}


def install_actor(module: ModuleType, edits: Edits) -> None:
    def configure(call: Call) -> Any:
        # The Gym actor may start before the policy does, and must know by then whether vLLM generates.
        if call["config"].policy.get("is_vlm"):
            capture = getattr(call["config"], "token_capture", None)  # a section of later releases
            carried = capture.get("enabled") if isinstance(capture, Mapping) else getattr(capture, "enabled", False)
            Job(route_of(call["config"].policy, gym=True, carried=bool(carried))).declare()
        return call()

    def spin_up(call: Call) -> Any:
        started = call()
        actors = getattr(started, "all_handles", None) if sharded else [started]
        job = Job.current()
        protected = job.declared and job.route.repairs
        if protected and actors is None:
            raise refusal("this NeMo-RL", "its set of Gym actors has no `all_handles`")
        if protected and liveness.require_in("Gym", actors or (), ["nemo-rl-attach"], by_processor=True):
            for actor in actors or ():
                keep_informed(actor)
        return started

    wrap(edits, module, "setup_nemo_gym_config", configure, "config", report=configure)
    sharded = hasattr(module, "build_nemo_gym_actors")  # later releases; the older function then calls this one
    wrap(edits, module, "build_nemo_gym_actors" if sharded else "spinup_nemo_gym_actor", spin_up, report=spin_up)


def _source(module: ModuleType, image: Image.Image, *, before_rollout: bool) -> Source:
    """The image in the form in which the generator receives it, with any transparency and EXIF rotation."""
    origin = getattr(image, _ORIGIN, None)
    if origin is None:
        return image
    if origin.startswith("data:"):
        return origin
    if origin.startswith(("http://", "https://")):
        if "jfif" in image.info:  # a JPEG has no transparency to lose
            return image
        response = module.requests.get(origin, timeout=_DOWNLOAD_SECONDS)
        response.raise_for_status()
        return response.content
    # NeMo-RL re-encodes a prompt's local files, so the generator never sees their rotation or transparency.
    return module.image_to_data_url(image) if before_rollout else origin
