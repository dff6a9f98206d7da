"""What `reproduce` returns: a request's tensors of one modality under `forward`'s names, with their sealed record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..media.entry import Entry, Level
from ..media.pixels import padded
from ..media.registry import modality_of
from ..record.compare import compare
from ..record.record import Record


@dataclass(frozen=True, eq=False)
class Batch:
    """`pixel_values` is float32 [parts, 3, height, width], padded with zeros. A part is an image, a tile or a frame."""

    pixel_values: Tensor
    record: Record

    @property
    def _entries(self) -> Sequence[Entry]:
        return self.record.entries

    @property
    def imgs_sizes(self) -> Tensor:
        """[parts, 2]: height, then width, in pixels."""
        return _whole([entry.shape[1] for entry in self._entries for _ in range(entry.shape[0])]).reshape(-1, 2)

    @property
    def levels(self) -> list[Level]:
        """How surely each item is the generator's."""
        return [entry.level for entry in self._entries]


class ImageBatch(Batch):
    """Images: `pixel_values` is float32 [tiles, 3, height, width], padded with zeros, and `record` describes them."""

    @property
    def _entries(self) -> Sequence[Entry]:
        return self.record.images

    @property
    def num_tokens(self) -> Tensor:
        """[images]: the length of each image's run of placeholders."""
        return _whole(self.record.token_counts)

    @property
    def num_patches(self) -> Tensor:
        """[images]: the number of tiles of each image, under the name that processors give it."""
        return _whole([image.grid.tiles for image in self.record])

    def to_bytes(self) -> bytes:
        """A safetensors file with the record and each image's pixels, without their padding."""
        crops = modality_of("image").views(self.pixel_values, self.record)
        tensors = {f"image.{index}": tiles.contiguous().clone() for index, tiles in enumerate(crops)}
        return safetensors.torch.save({"image_record": self.record.to_tensor(), **tensors})

    @classmethod
    def from_bytes(cls, data: bytes) -> "ImageBatch":
        """Reads what `to_bytes` wrote. Raises `ValueError` if it is damaged, or holds other pixels than recorded."""
        try:
            tensors = safetensors.torch.load(data)
            record = Record.from_tensor(tensors["image_record"])
            images = [tensors[f"image.{index}"] for index in range(len(record))]
        except safetensors.SafetensorError as error:
            raise ValueError(f"cannot read the image batch: {error}") from None
        except KeyError as error:
            raise ValueError(f"cannot read the image batch: it lacks the tensor {error}") from None
        modality = modality_of("image")
        compare(modality, record, list(map(modality.measure, images)))
        return cls(padded([tile for tiles in images for tile in tiles]), record)


class VideoBatch(Batch):
    """Videos: `pixel_values` holds the frames of each in turn."""

    @property
    def num_frames(self) -> Tensor:
        """[videos]: the number of frames of each in `pixel_values`. A video of one frame has it twice."""
        return _whole([video.shape[0] for video in self._entries])

    @property
    def pixel_values_videos(self) -> list[Tensor]:
        """The same pixels in `forward`'s other form: a [frames, 3, height, width] view of each video, unpadded."""
        return modality_of("video").views(self.pixel_values, self._entries)


@dataclass(frozen=True, eq=False)
class SoundBatch:
    """Sounds: `sound_features` is float32 [clips, mel frames, bins], padded with zeros."""

    sound_features: Tensor
    record: Record

    @property
    def sound_attention_mask(self) -> Tensor:
        """int64 [clips, mel frames]: 1 on the real frames, and 0 on the padding."""
        real = _whole([frames for sound in self.record.sounds for frames in sound.clip_frames])
        return (torch.arange(self.sound_features.shape[1], device="cpu") < real[:, None]).long()

    @property
    def levels(self) -> list[Level]:
        """How surely each sound is the generator's."""
        return [sound.level for sound in self.record.sounds]


def batch_of(kind: str, tensor: Tensor, record: Record) -> Any:
    """The batch for what a modality rendered. A kind without a class of its own gets a plain `Batch`."""
    return {"image": ImageBatch, "video": VideoBatch, "sound": SoundBatch}.get(kind, Batch)(tensor, record)


def _whole(numbers: Sequence[Any]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")
