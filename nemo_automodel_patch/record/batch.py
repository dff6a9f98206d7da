"""Processed images together with their record, ready for `forward` or for a hand-over."""

from collections.abc import Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from ..core.images import Size
from .compare import compare
from .measure import Measurement
from .record import Level, Record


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
        """[images]: how many entries each image has, under the name that processors give it."""
        return torch.tensor([image.grid.tiles for image in self.record], dtype=torch.int64)

    @property
    def levels(self) -> list[Level]:
        """How far each image is known to be the generator's."""
        return [image.level for image in self.record]

    def to_bytes(self) -> bytes:
        """A safetensors file with the record and each image's pixels, without their padding."""
        crops = views(self.pixel_values, self.record)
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
        compare(record, list(map(Measurement.of, images)))
        return cls(padded([tile for tiles in images for tile in tiles]), record)


def entry_sizes(record: Record) -> list[Size]:
    return [image.size for image in record for _ in range(image.grid.tiles)]


def views(pixel_values: Tensor, record: Record) -> list[Tensor]:
    """Each image's [tiles, 3, height, width] within the padded tensor."""
    groups = pixel_values.split([image.grid.tiles for image in record])
    return [tiles[:, :, : image.size[0], : image.size[1]] for tiles, image in zip(groups, record, strict=False)]


def canvas(sizes: Sequence[Size]) -> Tensor:
    """Room for entries of these sizes, [entries, 3, height, width], with zeros in the padding and nothing else set."""
    height, width = (max((size[axis] for size in sizes), default=0) for axis in (0, 1))
    entries = torch.empty(len(sizes), 3, height, width, dtype=torch.float32, device="cpu")
    for entry, (rows, columns) in zip(entries, sizes, strict=True):
        entry[:, rows:] = 0
        entry[:, :rows, columns:] = 0
    return entries


def padded(entries: Sequence[Tensor]) -> Tensor:
    """Entries of [3, height, width] on one canvas."""
    batch = canvas([(entry.shape[1], entry.shape[2]) for entry in entries])
    for room, entry in zip(batch, entries, strict=True):
        room[:, : entry.shape[1], : entry.shape[2]] = entry
    return batch
