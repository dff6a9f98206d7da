"""Processed images together with their record, ready for `forward` or for a hand-over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from ..insertion.record import Picture, compare, fingerprints, joined
from .geometry import Size
from .pixels import canvas
from .record import Level, Record, pictures


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """`pixel_values` is float32 [entries, 3, height, width], padded with zeros. An entry is an image or a tile."""

    pixel_values: Tensor
    record: Record

    @property
    def imgs_sizes(self) -> Tensor:
        """[entries, 2]: height, then width, in pixels."""
        return torch.tensor(entry_sizes(self.record), dtype=torch.int64).reshape(-1, 2)

    @property
    def num_tokens(self) -> Tensor:
        """[images]: the length of each image's run of placeholders."""
        return torch.tensor(self.record.token_counts, dtype=torch.int64)

    @property
    def num_patches(self) -> Tensor:
        """[images]: how many entries each image has, under the name that Nemotron's processors give it."""
        return torch.tensor([image.grid.tiles for image in self.record], dtype=torch.int64)

    @property
    def levels(self) -> list[Level]:
        return [image.level for image in self.record]

    def to_bytes(self) -> bytes:
        """A safetensors file with the record and each image's pixels, without their padding."""
        crops = views(self.pixel_values, self.record)
        tensors = {f"image.{index}": tiles.contiguous().clone() for index, tiles in enumerate(crops)}
        return safetensors.torch.save({"image_record": self.record.to_tensor(), **tensors})

    @classmethod
    def from_bytes(cls, data: bytes) -> "ImageBatch":
        """Reads what `to_bytes` wrote, and checks the pixels against the record."""
        try:
            tensors = safetensors.torch.load(data)
            record = Record.from_tensor(tensors["image_record"])
            images = [tensors[f"image.{index}"] for index in range(len(record))]
        except safetensors.SafetensorError as error:
            raise ValueError(f"cannot read the image batch: {error}") from None
        except KeyError as error:
            raise ValueError(f"cannot read the image batch: it lacks the tensor {error}") from None
        compare(pictures(record), [_picture(tiles) for tiles in images])
        return assemble(images, record)


def assemble(images: Sequence[Tensor], record: Record) -> ImageBatch:
    """A batch from each image's [tiles, 3, height, width]."""
    pixel_values = canvas(entry_sizes(record))
    for view, tiles in zip(views(pixel_values, record), images, strict=True):
        view.copy_(tiles)
    return ImageBatch(pixel_values, record)


def entry_sizes(record: Record) -> list[Size]:
    return [image.grid.entry_size(image.settings) for image in record for _ in range(image.grid.tiles)]


def views(pixel_values: Tensor, record: Record) -> Iterator[Tensor]:
    """Each image's [tiles, 3, height, width] within the padded tensor."""
    for tiles, image in zip(pixel_values.split([image.grid.tiles for image in record]), record, strict=False):
        height, width = image.grid.entry_size(image.settings)
        yield tiles[:, :, :height, :width]


def _picture(tiles: Tensor) -> Picture:
    sums = fingerprints(tiles).numpy()
    return Picture((tiles.shape[-2], tiles.shape[-1]), len(sums), joined(sums))
