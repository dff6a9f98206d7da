"""Makes Nemotron Omni's media for one sample of the trace: as the package does, and as the checkpoint's processor."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...media.image.geometry import plan_unshared
from ...media.image.modality import ImageRecord
from ...media.image.settings import ImageSettings, learner_settings
from ...media.pixels import padded
from ...media.registry import modality_of
from ...record.record import Record
from ...rollout.reproduction import reproduce
from .gaps import UNLIKE, Gap
from .prompts import as_stock_opens, sources
from .samples import Sample, Scoring


class Item(NamedTuple):
    """One image, video or sound of a sample, with the positions of its placeholders."""

    kind: str
    number: int
    slots: Tensor


def items(sample: Sample, placeholders: list[int]) -> Iterator[Item]:
    given = torch.isin(sample.ids, torch.tensor(placeholders)).index_fill(0, sample.positions, False)
    sizes = [sum(entry.token_counts) for entry in sample.record.entries]
    kinds = [entry.kind for entry in sample.record.entries]
    for place, slots in enumerate(given.nonzero()[: sum(sizes), 0].split(sizes) if sizes else ()):
        yield Item(kinds[place], kinds[:place].count(kinds[place]), slots)


def reproduced(scoring: Scoring, sample: Sample) -> dict[str, Any] | None:
    """Compares the learner's values with the engine's. Returns `forward`'s arguments, or None if they cannot be made.

    The learner takes each item's geometry from the engine's record, as in a job, but normalises as its own config says.
    """
    stated, arguments = ImageSettings.from_checkpoint(scoring.folder), dict[str, Any]()
    for kind, files in sources(sample.row).items():
        entries = [_unmeasured(entry, stated) for entry in sample.record.of_kind(kind)]
        counts = [each for entry in entries for each in entry.token_counts]
        try:
            made = reproduce(files, counts, entries[0].settings, Record.of(entries))
        except ImportError as error:  # the engine's environment may have a decoder that this one lacks
            skipped = f"Only the layers and the head were compared on {sample.row.name}"
            scoring.not_compared.append(f"{skipped}, since the learner cannot decode its {kind} ({error}).")
            return None
        except ValueError as error:
            scoring.gaps.append(Gap("media", kind, UNLIKE, row=sample.number, detail=" ".join(str(error).split())))
            return None
        values = made.sound_features if kind == "sound" else made.pixel_values
        for index, parts in enumerate(modality_of(kind).views(values, entries)):
            scoring.gaps.append(sample.compare_media(kind, index, parts))
        if kind == "sound":
            arguments |= {"sound_features": values, "sound_attention_mask": made.sound_attention_mask}
        else:
            arguments |= _of_images(made) if kind == "image" else {"pixel_values_videos": made.pixel_values_videos}
    return arguments


def _unmeasured(entry: Any, stated: ImageSettings) -> Any:
    """The entry without its summaries of the values, so that `reproduce` leaves the comparison to us."""
    own = {name: getattr(stated, name) for name in ("mean", "std") if hasattr(entry.settings, name)}
    settings = dataclasses.replace(entry.settings, **own)
    return dataclasses.replace(entry, fingerprint=None, checksum=None, settings=settings)


def _of_images(made: Any) -> dict[str, Tensor]:
    return {"pixel_values": made.pixel_values, "imgs_sizes": made.imgs_sizes, "num_patches": made.num_patches}


def compare_prompt(scoring: Scoring, sample: Sample, made: Any) -> None:
    """Adds the prompt's gap. `made` is `processed`'s result. A video's timestamps are the engine's to write."""
    prompter, kinds = scoring.prompter, sources(sample.row).keys()
    if prompter.tokenizer is not None and sample.row.rollout is None and "video" not in kinds:
        ids = (
            made["input_ids"][0]
            if made and "sound" not in kinds
            else prompter.tokenizer.encode(prompter.text(sample.row))
        )
        scoring.gaps.append(prompter.compare(sample.number, sample.prompt, list(map(int, ids))))


def processed(scoring: Scoring, sample: Sample) -> Any:
    """What the checkpoint's own processor makes of the sample's text and images, or None if it has none."""
    files = [(kind, content) for kind, content in sample.row.files if kind == "image"]
    if scoring.prompter.processor is None or not files:
        return None
    images = [as_stock_opens(content) for _, content in files]
    return scoring.prompter.processed(dataclasses.replace(sample.row, files=files), images, return_tensors=None)


def stock_pixels(scoring: Scoring, sample: Sample, made: Any) -> dict[str, Tensor]:
    """`forward`'s arguments for the images without the package: the processor's own, or else by its known rules."""
    images = [as_stock_opens(content) for content in sample.row.of_kind("image")]
    own = [torch.as_tensor(each) for each in made["pixel_values"]] if made else []
    if own and all(each.dim() == 3 for each in own):
        return {"pixel_values": padded(own), "imgs_sizes": torch.tensor([each.shape[1:] for each in own])}
    settings = dataclasses.replace(learner_settings(scoring.folder), max_model_len=2**20)
    grids = plan_unshared([image.size[::-1] for image in images], settings)
    for image in images:
        image.info = {}  # so that it is not turned
    record = Record([ImageRecord(n, None, grid, settings, None, False) for n, grid in enumerate(grids)])
    batch = reproduce(images, record.token_counts, settings, record)
    return {"pixel_values": batch.pixel_values, "imgs_sizes": batch.imgs_sizes}
