"""The Gym path: messages hold the rollout's ids, and the learner's processor adds the pixels."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from PIL import Image

from ... import settings
from ...activation.edits import Edits
from ...rollout.sources import Source
from . import liveness, notes
from .job import Job, Vision, protects
from .reconcile import reconcile, slot_counts
from .wrapping import Call, around, required

# With deduplication the pixels come before the ids. The prompt's message keeps its sources until they meet.
PENDING = "image_sources"
_ORIGIN = "_nemo_automodel_patch_origin"
_DOWNLOAD_SECONDS = 60


def install_attach(module: ModuleType, edits: Edits) -> None:
    for name in ("iter_logical_segments", "deduplication_enabled"):
        required(required(module, "PackedTensor"), name)

    def resolve(call: Call) -> Any:
        """`resolve_to_image` drops transparency, which the generator lays over white."""
        image, given = call(), call["image_path_or_image"]
        if image is not given:
            setattr(image, _ORIGIN, given)
        return image

    def attach(call: Call) -> None:
        message, processor = call["message"], call["processor"]
        if not call["images"] or not protects(processor):
            return call()
        call["pad_dynamic_image_shapes"] = True  # AutoModel crops by `imgs_sizes`, so mixed sizes need no opt-in
        call()
        vision = Vision.of(processor)
        ids = message.get("token_ids", ())
        sources = [_source(module, image, before_rollout=not len(ids)) for image in call["images"]]
        if len(ids):
            reconcile(message, sources, slot_counts(ids, vision.token), vision.settings).apply(message)
        else:
            message[PENDING] = {"sources": tuple(sources), **dataclasses.asdict(vision)}
        return None

    needs = "message images processor pad_dynamic_image_shapes"
    around(edits, module, "attach_image_model_inputs_to_message", needs, attach)
    around(edits, module, "resolve_to_image", "image_path_or_image", resolve)
    around(edits, module, "uses_image_placeholder", "processor", lambda call: call() or protects(call["processor"]))
    for name in ("PACKED_MULTIMODAL_FIELDS", "WIRE_MULTIMODAL_FIELDS"):  # later releases refuse any other field
        if hasattr(module, name):
            edits.set(module, name, getattr(module, name) | {notes.KEY})


def reattach(call: Call) -> None:
    """Around `attach_static_multimodal_payload`, which gives each rollout its prompt's shared pixels."""
    offered = [dict(message) for message in call["source_message_log"]]
    pairs = [
        (source, target)
        for source, target in zip(_users(offered), _users(call["target_message_log"]), strict=False)
        if PENDING in source
    ]
    for source, target in pairs:
        if "pixel_values" in target:  # the agent's own images, or an earlier pass over the same message
            packed = type(source["pixel_values"])
            for key in [key for key, value in source.items() if isinstance(value, packed)]:
                del source[key]
        else:
            vision = Vision.from_fields(source[PENDING])
            counts = slot_counts(target["token_ids"], vision.token)
            reconcile(source, source[PENDING]["sources"], counts, vision.settings).apply(source)
    call["source_message_log"] = offered
    call()
    for source, target in pairs:
        if "pixel_values" in source and target.get("pixel_values") is source["pixel_values"]:
            target[notes.KEY] = source[notes.KEY]


def install_actor(module: ModuleType, edits: Edits) -> None:
    def configure(call: Call) -> Any:
        # The Gym actor may start before the policy does, and must know by then whose learner this is.
        if (policy := call["config"].policy).get("is_vlm"):
            Job.of(policy).declare()
        return call()

    def spin_up(call: Call) -> Any:
        actor = call()
        if settings.job() and Job.current().automodel:
            liveness.require("Gym", [actor], ["nemo-rl-attach"], omni_only=True)
        return actor

    around(edits, module, "setup_nemo_gym_config", "config", configure)
    if hasattr(module, "spinup_nemo_gym_actor"):
        around(edits, module, "spinup_nemo_gym_actor", "", spin_up)


def _source(module: ModuleType, image: Image.Image, *, before_rollout: bool) -> Source:
    """The image as the generator receives it."""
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


def _users(log: Sequence[Any]) -> list[Any]:
    return [message for message in log if isinstance(message, Mapping) and message.get("role") == "user"]
