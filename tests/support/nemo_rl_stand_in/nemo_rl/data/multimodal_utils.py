import base64
import copy
import io

import requests
import torch
from PIL import Image


class PackedTensor:
    """Rows of tensor segments."""

    deduplication_enabled = False

    def __init__(self, tensors, dim_to_pack, *, pad_to_max_shape=False):
        rows = tensors if isinstance(tensors, list) else [tensors]
        self.rows = [[] if row is None else [row] for row in rows]
        self.pad_to_max_shape = pad_to_max_shape

    def with_rows(self, rows):
        other = copy.copy(self)
        other.rows = rows
        return other

    def enable_deduplication(self):
        self.deduplication_enabled = True
        return self

    def __deepcopy__(self, memo):
        return self.with_rows(self.rows if self.deduplication_enabled else copy.deepcopy(self.rows))

    @classmethod
    def empty_like(cls, other):
        return other.with_rows([[] for _ in other.rows])

    @classmethod
    def concat(cls, parts):
        return parts[0].with_rows([row for part in parts for row in part.rows])

    def iter_logical_segments(self):
        return (segment for row in self.rows for segment in row)

    def slice(self, indices):
        return self.with_rows([self.rows[index] for index in indices])

    def to_dtype(self, dtype):
        return self.with_rows([[segment.to(dtype) for segment in row] for row in self.rows])

    def as_tensor(self):
        parts = list(self.iter_logical_segments())
        if parts and self.pad_to_max_shape:
            largest = torch.tensor([part.shape[1:] for part in parts]).long().amax(0).tolist()
            room = [[n for a, b in zip(largest, p.shape[1:], strict=True) for n in (a - b, 0)][::-1] for p in parts]
            parts = [torch.nn.functional.pad(part, extra) for part, extra in zip(parts, room, strict=True)]
        return torch.cat(parts) if parts else None


def uses_image_placeholder(processor):
    return type(processor).__name__ in ("NemotronNanoVLV2Processor", "NemotronH_Nano_Omni_Reasoning_V3Processor")


def resolve_to_image(image_path_or_image):
    given = image_path_or_image
    if isinstance(given, Image.Image):
        return given
    if given.startswith("data:"):
        given = io.BytesIO(base64.b64decode(given.partition(",")[2]))
    elif given.startswith("http://"):
        given = io.BytesIO(requests.get(given).content)
    return Image.open(given).convert("RGB")


def image_to_data_url(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def attach_image_model_inputs_to_message(message, *, images, processor, pad_dynamic_image_shapes=False):
    if images:
        made = processor(images, "<image>" * len(images), return_tensors=None if pad_dynamic_image_shapes else "pt")
        each = PackedTensor(None, 0, pad_to_max_shape=True).with_rows([[one[None] for one in made["pixel_values"]]])
        message["pixel_values"] = each.with_rows([[each.as_tensor()]])
        message["imgs_sizes"] = PackedTensor(torch.as_tensor(made["imgs_sizes"]).int(), 0)
        message["num_frames"] = PackedTensor(torch.ones(len(images), dtype=torch.long), 0)


def extract_multimodal_model_inputs(processor, processed):
    names = ("pixel_values", "imgs_sizes", "num_frames")
    return {name: PackedTensor(processed[name], 0, pad_to_max_shape=name == names[0]) for name in names}
