"""Repairs and seals images on the Gym path, where a message has the rollout's ids and the processor adds the pixels."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdRef

from .... import settings
from ....activation.control import require
from ....activation.edits import Edits
from ....activation.wrapping import Call, required, wrap
from ....core import causes
from ....errors import refusal
from ....media.entry import Level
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
from . import cache, origins, video
from .messages import Changes, apply, image_changes, slot_runs
from .origins import Origin

# With deduplication the pixels come before the ids. The prompt's message keeps its sources until they meet.
PENDING = "image_sources"
# Later releases try a repair of their own with these counts, and mark a message that needs none of the prompt's pixels.
_EXPECTED, _MATCHED = "expected_num_tokens_per_image", "_rollout_matched_media"


def install_attach(module: ModuleType, edits: Edits) -> None:
    def attach(call: Call) -> None:
        job = Job.current()
        family = job.protected_family(call["processor"]) if call["images"] else None
        if family is None:
            return call()
        message, vision = call["message"], job.vision or Vision.of(family, call["processor"])
        # Only a message without any tensor may lack ids. In any other, they have been renamed.
        ids: Any = message["token_ids"] if any(isinstance(value, Tensor) for value in message.values()) else ()
        key, before = _key(call, ids, vision), dict(message)
        if key and (known := cache.get(key) or cache.get((key, ids.numpy().tobytes()))):
            return message.update(known)
        gave_up = _attach_as_stock(call)
        given = tuple(origins.origin_of(module, image, before_rollout=not len(ids)) for image in call["images"])
        if not len(ids):
            require("nemo_rl", "nemo-rl-rollouts")
            message[PENDING] = {"sources": given, **dataclasses.asdict(vision)}
            return None
        changes = _changes(message, given, ids, vision, job)
        if gave_up and changes[NOTES]:
            raise gave_up  # NeMo-RL then masks the sample, as on stock
        apply(changes | ({_MATCHED: True} if gave_up else {}), message)
        if key and _follows_from_key(record_of(message)):
            added = {name: value for name, value in message.items() if value is not before.get(name)}
            by_token = any(isinstance(value, Tensor) for value in added.values())  # later releases add a mask
            cache.put((key, ids.numpy().tobytes()) if by_token else key, added)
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
    origins.install(module, edits)
    wrap(edits, module, "extract_multimodal_model_inputs", extract, "processed", report=extract)
    for name in ("iter_logical_segments", "deduplication_enabled"):
        required(required(module, "PackedTensor"), name)
    for name in ("PACKED_MULTIMODAL_FIELDS", "WIRE_MULTIMODAL_FIELDS"):  # later releases refuse any other field
        if hasattr(module, name):
            edits.set(module, name, getattr(module, name) | {*FIELDS, *SOUND, *MEGATRON_SOUND})


def _key(call: Call, ids: Any, vision: Vision) -> Hashable:
    """All that decides a message's media: the files' content, their runs, the settings and the processor. Or None."""
    content = origins.digests(call["images"]) if len(ids) else None
    runs = tuple((run.length, run.cut) for run in slot_runs(ids, vision.tokens))
    return content and (content, runs, vision.settings, WeakIdRef(call["processor"]), call.get(_EXPECTED) is None)


def _follows_from_key(record: Record) -> bool:
    """False for a refusal, and where several grids fit, since another rollout may then have had another."""
    return bool(record) and all(entry.level is Level.GEOMETRY and not entry.captured for entry in record.entries)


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
            vision = Vision.from_fields(source[PENDING])
            given = [each if isinstance(each, Origin) else Origin(each) for each in source[PENDING]["sources"]]
            apply(_changes(source, given, target["token_ids"], vision, job), target)


def _changes(message: Message, given: Sequence[Origin], ids: Any, vision: Vision, job: Job) -> Changes:
    """`image_changes` for a Gym message. Gym returns no record, so the engines are asked if a grid is in doubt.

    Images that were not `seen` being opened are only counted.
    """
    ask, sources = partial(engines.recorded, job, ids.tolist()), [each.source for each in given]
    changes = image_changes(message, sources, slot_runs(ids, vision.tokens), vision.settings, ask=ask)
    if all(each.seen for each in given) or changes[NOTES]:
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
