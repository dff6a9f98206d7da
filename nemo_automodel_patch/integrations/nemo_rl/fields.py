"""Gives what `materialize` has made the fields, the dtypes and the packing that stock NeMo-RL gives a message."""

import functools
import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...media.image.settings import ImageSettings
from ...record.record import Record
from ...rollout.materialize import ImageProcessor, Made
from .batches import MEGATRON_SOUND, SOUND, SOUND_FIELDS, Message, Packed, is_packed, pack, segments
from .job import Job, Processor
from .route import AUTOMODEL


class StockImages(NamedTuple):
    """What stock does with an image on Gym."""

    processor: ImageProcessor
    fields: Message  # of a message with one image


def stock_images(job: Job) -> StockImages:
    return _stock_images(job.processor())


@functools.lru_cache(maxsize=1)
def _stock_images(processor: Processor) -> StockImages:
    attach = importlib.import_module("nemo_rl.data.multimodal_utils").attach_image_model_inputs_to_message

    def attached(image: Image.Image) -> Message:
        message: Message = {"token_ids": torch.empty(0)}
        inspect.unwrap(attach)(message, images=[image], processor=processor)
        return message

    def tiles(image: Image.Image) -> Tensor:
        return segments(attached(image)["pixel_values"])[0]

    example = attached(Image.new("RGB", (64, 64)))
    return StockImages(ImageProcessor(tiles, ImageSettings.from_processor(processor)), example)


class Packer:
    """Packs the media of one batch. Each item is packed once, so that NeMo-RL casts and sends it once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._fields: dict[int, dict[str, Packed]] = {}  # by the id of an item's values
        self._records: dict[tuple[object, ...], Packed] = {}

    def put(self, message: Message, made: Mapping[str, Sequence[Made]]) -> None:
        """Replaces the message's images and sounds by those that were `made`, by kind."""
        if "image" in made:
            like = message if segments(message.get("pixel_values")) else stock_images(self._job).fields
            images = [self._image(image, like) for image in made["image"]]
            message.pop("image_grid_hw", None)  # transformers' own processor: it describes pixels that are replaced
            for name, first in images[0].items():
                message[name] = first if len(images) == 1 else first.concat([image[name] for image in images])
        if "sound" in made:
            for name in SOUND_FIELDS:
                message.pop(name, None)
            message.update(self._sounds(made["sound"]))

    def record(self, record: Record) -> Packed:
        key = tuple((entry, entry.checksum) for entry in record.entries)
        if key not in self._records:
            self._records[key] = pack(record.to_tensor())
        return self._records[key]

    def _image(self, image: Made, like: Message) -> dict[str, Packed]:
        if id(image.values) not in self._fields:
            tiles, size = image.entry.shape
            pixels = image.values[0][None] if tiles == 1 else torch.stack(list(image.values))
            if pixels.untyped_storage().nbytes() > pixels.nbytes:  # Ray would send the other images along
                pixels = pixels.clone(memory_format=torch.contiguous_format)
            fields = {"pixel_values": pack(pixels, pad=True, like=like["pixel_values"])}
            described = {"imgs_sizes": [size] * tiles, "num_frames": [1] * tiles}
            described |= {"num_tokens": list(image.entry.token_counts), "num_patches": [tiles]}
            for name, values in described.items():
                if is_packed(like.get(name)):  # rows are joined field by field, so each keeps stock's dtype
                    fields[name] = pack(torch.tensor(values, dtype=segments(like[name])[0].dtype))
            fields.setdefault("imgs_sizes", pack(torch.tensor(described["imgs_sizes"], dtype=torch.int32)))
            self._fields[id(image.values)] = {name: value.enable_deduplication() for name, value in fields.items()}
        return self._fields[id(image.values)]

    def _sounds(self, sounds: Sequence[Made]) -> dict[str, Packed]:
        key = id(sounds[0].values)  # a message's sounds are made together
        if key not in self._fields:
            clips = [clip for sound in sounds for clip in sound.values]
            features, lengths = pad_sequence(clips, batch_first=True), torch.tensor(list(map(len, clips)))
            if self._job.route.learner == AUTOMODEL:
                mask = (torch.arange(features.shape[1]) < lengths[:, None]).long()
                fields = dict(zip(SOUND, (features, mask), strict=True))
            else:
                fields = dict(zip(MEGATRON_SOUND, (features, lengths), strict=True))
            self._fields[key] = {name: pack(value, pad=True).enable_deduplication() for name, value in fields.items()}
        return self._fields[key]
