"""Stands in for the released checkpoint's processor."""

import math

import torch
from transformers import BatchFeature, ProcessorMixin
from transformers.image_processing_utils import BaseImageProcessor

from .pixels import pixels_of


class NemotronH_Nano_Omni_Reasoning_V3ImageProcessor(BaseImageProcessor):
    model_input_names = ("pixel_values",)

    def __call__(self, images, return_tensors=None, **_):
        images = images if isinstance(images, list) else [images]
        limits = self.min_num_patches, self.max_num_patches
        pixels = [pixels_of(image, *limits, self.norm_mean, self.norm_std) for image in images]
        alike = len({each.shape for each in pixels}) == 1
        made = {"pixel_values": torch.stack(pixels) if alike else pixels, "num_patches": [1] * len(pixels)}
        made |= {"num_tokens": [each[0].numel() // 1024 for each in pixels]}
        made |= {"imgs_sizes": [tuple(each.shape[1:]) for each in pixels]}
        return BatchFeature(made, tensor_type=return_tensors if alike else None)


class NemotronH_Nano_Omni_Reasoning_V3Processor(ProcessorMixin):
    attributes = ("image_processor", "tokenizer")
    image_processor_class, tokenizer_class = "AutoImageProcessor", "AutoTokenizer"

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **_):
        self.image_token, self.image_start_token, self.image_end_token = "<image>", "<img>", "</img>"
        self.audio_sampling_rate = 16000
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def apply_chat_template(self, messages, tokenize=False, **options):
        """A sound comes back as its bare waveform."""
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        sounds = [part["audio"] for part in parts if part["type"] == "audio"]
        if not (tokenize and sounds):
            return super().apply_chat_template(messages, tokenize=tokenize, **options)
        first, *rest = super().apply_chat_template(messages, add_generation_prompt=True).split("<so_embedding>")
        runs = (f"<so_start>{'<so_embedding>' * math.ceil((len(each) // 160 + 1) / 8)}<so_end>" for each in sounds)
        text = first + "".join(run + piece for run, piece in zip(runs, rest, strict=True))
        return dict(self.tokenizer([text], return_tensors="pt")) | {"sound_clips": sounds}

    def __call__(self, images=None, text=None, return_tensors=None, **_):
        made = dict(self.image_processor(images, return_tensors)) if images else {}
        runs = iter(f"<img>{'<image>' * int(count)}</img>" for count in made.get("num_tokens", ()))
        texts = [each.split("<image>") if images else [each] for each in (text if isinstance(text, list) else [text])]
        texts = [first + "".join(next(runs) + piece for piece in rest) for first, *rest in texts]
        return BatchFeature(dict(self.tokenizer(texts)) | made, tensor_type=return_tensors)
