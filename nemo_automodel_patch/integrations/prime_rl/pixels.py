"""Gives the trainer vLLM's pixels for Nemotron Omni, and vLLM's picture for any other family."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from PIL import Image as PIL
from torch import Tensor

from ... import reporting, rollout, settings
from ...activation.edits import Edits
from ...activation.installing import announce
from ...activation.wrapping import Call, wrap
from ...core import causes
from ...core.runs import runs_of
from ...errors import AlignmentError, Misfit, UnsupportedUpstreamError, listed, restated
from ...insertion.check import RECORD
from ...media.image import sources
from ...media.image.geometry import plan_unshared
from ...media.image.settings import ImageSettings
from ...record.compare import repair_cause
from ...record.record import Record
from ...rollout.materialize import ImageProcessor, Made, Request, materialize
from ...rollout.reproduction import Reproduction
from . import stamps
from .adapter import is_omni, materialized, settings_of_processor
from .tally import Image, key_of, trainer

_BLACK = (0, 0, 0)
_NOT_OBSERVED = (
    "An image has reached the trainer without the settings of the vLLM that saw it.\n"
    "Fix: install nemo-automodel-patch in the orchestrator's environment too, and read its log for the reason."
)


def install_sources(module: ModuleType, edits: Edits) -> None:
    """Works from the rollout's own files, because the pictures that an adapter gets have lost their transparency."""
    processors: dict[int, ImageProcessor] = {}  # by the identity of the checkpoint's, which each keeps alive

    def materialize_refs(call: Call) -> Any:
        adapter, images = call["adapter"], call["refs"].images
        own = getattr(call["processor"], "image_processor", None)
        if own is None or not all(stamps.is_inline(image.url) for image in images):
            return call()  # Prime-RL refuses these itself
        if not is_omni(adapter.model_types):
            pictures = [_counted_picture(image) for image in images]
            if settings.reporting():
                return call()
            return adapter.materialize(own, pictures, [image.length for image in images])
        if id(own) not in processors:
            processors[id(own)] = ImageProcessor(functools.partial(_process, own), settings_of_processor(own))
        if settings.reporting():
            _report(images, processors[id(own)], settings_of_processor(own))
            return call()
        return _for_omni(adapter, images, processors[id(own)])

    wrap(edits, module, "materialize_mm_refs", materialize_refs, "refs processor adapter", report=materialize_refs)


def install_pictures(module: ModuleType, edits: Edits) -> None:
    """On the later layout, each model class makes its own pixels from the pictures that this one function loads."""

    def load_image(call: Call) -> PIL.Image:
        if not stamps.is_inline(call["data_url"]):
            return call()
        announce("prime-rl-pictures")
        picture, _ = _picture(call["data_url"])
        return call() if settings.reporting() else picture

    wrap(edits, module, "load_image", load_image, "data_url", report=load_image)


def problem_of(image: Image) -> AlignmentError | None:
    """Why an image cannot be made as vLLM made it, or None. Raises `UnsupportedUpstreamError` if no image could be."""
    if not stamps.is_inline(image.url):
        return _unreadable("it is not a base64 data URL, and Prime-RL takes no other")
    known = _observed(image.url) if trainer.is_omni else stamps.settings_of(image.url)
    try:
        if trainer.is_omni:
            Reproduction([image.url], runs_of([image.length]), known).refuse_ambiguity()
        elif known is None:
            _flattened(image.url)
    except AlignmentError as error:
        return error
    except sources.UNREADABLE as error:
        return _unreadable(str(error.__cause__ or error))
    return None


def _unreadable(why: str) -> AlignmentError:
    return AlignmentError("An image cannot be read.", [Misfit(detail=why)], causes.UNREADABLE)


def _observed(url: str) -> ImageSettings:
    found = stamps.settings_of(url)
    if found is None:
        raise UnsupportedUpstreamError(_NOT_OBSERVED)
    return found


def _process(image_processor: Any, picture: PIL.Image) -> Tensor:
    """What the checkpoint's image processor makes of a picture. Our model has only that processor's settings."""
    if isinstance(image_processor, ImageSettings):
        (grid,) = plan_unshared([(picture.height, picture.width)], image_processor)
        entry = rollout.ImageRecord(0, None, grid, image_processor, None, False)
        return rollout.reproduce([picture], [grid.tokens], image_processor, Record([entry])).pixel_values
    return image_processor(images=[picture], return_tensors="pt")["pixel_values"]


def _make(images: Sequence[Image], processor: ImageProcessor) -> list[Made | AlignmentError]:
    requests = [Request([image.url], runs_of([image.length]), _observed(image.url)) for image in images]
    results = [each if isinstance(each, AlignmentError) else each[0] for each in materialize(requests, processor)]
    for image, result in zip(images, results, strict=True):
        if isinstance(result, Made):
            _count(image, result.entry.repaired)
    return results


def _for_omni(adapter: Any, images: Sequence[Image], processor: ImageProcessor) -> Any:
    made = []
    for index, result in enumerate(_make(images, processor)):
        if isinstance(result, AlignmentError):  # in a job, the gate has found it first
            raise restated(result, listed(result, item=index))
        made.append(result)
    record = Record.of(image.entry for image in made)
    batch = materialized(adapter, [image.values for image in made], record)
    batch.kwargs[RECORD] = record.to_tensor()
    return batch


def _report(images: Sequence[Image], processor: ImageProcessor, own: ImageSettings) -> None:
    for index, (image, made) in enumerate(zip(images, _make(images, processor), strict=True)):
        if isinstance(made, Made) and made.entry.repaired:
            with sources.opened(image.url) as stored:
                (grid,) = plan_unshared([(stored.height, stored.width)], own)
            where = "image {} of a micro-batch, which vLLM had at {}x{} pixels".format(index, *made.entry.shape[1])
            reporting.would("repair", "image", repair_cause(made.entry, [grid.entry_size(own)]), where)


def _counted_picture(image: Image) -> PIL.Image:
    picture, repaired = _picture(image.url)
    _count(image, repaired)
    return picture


def _count(image: Image, repaired: bool) -> None:
    if trainer.step is not None:
        trainer.step.made[key_of(image)] = repaired


def _picture(url: str) -> tuple[PIL.Image, bool]:
    """Returns vLLM's picture of a file, and whether Prime-RL's would be another."""
    picture, repaired = _flattened(url)
    if repaired and settings.reporting():
        why = "vLLM rotates it by its EXIF tag, or lays its transparent pixels over white"
        reporting.would("repair", "image", causes.PROCESSED_DIFFERENTLY.code, why)
    return picture, repaired


def _flattened(url: str) -> tuple[PIL.Image, bool]:
    known = stamps.settings_of(url)
    with sources.opened(url) as stored:
        upright = sources.upright(stored)
        picture = sources.opaque(upright, known is None or known.color_key)
        if known is None and picture.tobytes() != sources.opaque(upright, True, _BLACK).tobytes():
            raise AlignmentError("An image has transparent pixels, and vLLM was not observed.", cause=causes.UNOBSERVED)
        repaired = not sources.shows_as_stored(picture, stored)
    picture.info.clear()  # or a processor might rotate it a second time
    return picture, repaired
