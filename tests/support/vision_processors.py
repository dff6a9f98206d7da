"""The checked families' real processors, with small patches and one toy vocabulary in the released tokens' order."""

import functools

import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

PATCH = 4
WORDS = ["<pad>", "<unk>", "<bos>", "<eos>", *"abcdef", "[IMG]", "g", "[IMG_BREAK]", "[IMG_END]"]
WORDS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|audio|>", "<|boa|>", "<|eoa|>"]
WORDS += ["<|image>", "<|image|>", "<image|>", "<|video|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"]
WORDS += ["<img>", "</img>", "<IMG_CONTEXT>"]
ID = {word: index for index, word in enumerate(WORDS)}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def tokenizer(**named):
    core = Tokenizer(models.WordLevel(ID, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([word for word in WORDS if len(word) > 1])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )


def picture(height, width, generator=None):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=generator).numpy())


def _texts(rows, image):
    return ["a " + "".join(f"{image} b " for _ in row) + "c d" for row in rows]


def _processed(processor, rows, image, **options):
    images = [each for row in rows for each in row]
    options = {"images": images or None, "padding": True, "return_tensors": "pt"} | options
    return dict(processor(text=_texts(rows, image), **options))


def _qwen_images(**options):
    size = {"shortest_edge": 16 * PATCH**2, "longest_edge": 144 * PATCH**2}
    return hf.Qwen2VLImageProcessor(patch_size=PATCH, size=size, **options)


@functools.cache
def qwen_processor(name):
    videos = hf.Qwen3VLVideoProcessor if name == "Qwen3VLProcessor" else hf.Qwen2VLVideoProcessor
    size = {"shortest_edge": 16 * PATCH**2, "longest_edge": 576 * PATCH**2}
    parts = {"image_processor": _qwen_images(), "video_processor": videos(patch_size=PATCH, size=size)}
    if "Omni" not in name:
        return getattr(hf, name)(**parts, tokenizer=tokenizer())
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|audio|>"}
    named |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
    named |= {"audio_bos_token": "<|boa|>", "audio_eos_token": "<|eoa|>"}
    return getattr(hf, name)(**parts, feature_extractor=hf.WhisperFeatureExtractor(), tokenizer=tokenizer(**named))


def qwen(name):
    return lambda rows: _processed(qwen_processor(name), rows, QWEN_IMAGE, padding_side="right")


@functools.cache
def _gemma(prefix):
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|boa|>", "eoa_token": "<|eoa|>"}
    return getattr(hf, f"{prefix}Processor")(
        feature_extractor=getattr(hf, f"{prefix}AudioFeatureExtractor")(),
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70),
        tokenizer=tokenizer(**named),
        video_processor=getattr(hf, f"{prefix}VideoProcessor")(),
    )


def gemma(prefix):
    return lambda rows: _processed(_gemma(prefix), rows, "<|image|>", images=rows if any(rows) else None)


@functools.cache
def _pixtral():
    images = hf.PixtralImageProcessor(patch_size=PATCH, size={"longest_edge": 16 * PATCH})
    return hf.PixtralProcessor(images, tokenizer(), patch_size=PATCH, spatial_merge_size=2)


def mistral(rows):
    return _processed(_pixtral(), rows, "[IMG]")


@functools.cache
def _kimi():
    """Kimi's processors are checkpoint code. transformers has K2.5's from 5.18 on; before, Qwen's cuts as it does."""
    words = tokenizer(image_token="<|media_pad|>")
    if not hasattr(hf, "Kimi_K25Processor"):
        return hf.Qwen2VLProcessor(_qwen_images(temporal_patch_size=1), words, hf.Qwen2VLVideoProcessor())
    return hf.Kimi_K25Processor(hf.Kimi_K25ImageProcessor(patch_size=PATCH), words, hf.Kimi_K25VideoProcessor())


def kimi(grid, columns):
    def process(rows):
        made = _processed(_kimi(), rows, "<|media_content|><|media_pad|><|media_end|>")
        batch = {name: made[name] for name in ("input_ids", "attention_mask")}
        if any(rows):
            batch["pixel_values"] = made["pixel_values"].reshape(-1, 3, PATCH, PATCH)
            batch[grid] = made["image_grid_thw"][:, -columns:]
        return batch

    return process


@functools.cache
def retrieval_processor():
    from nemo_automodel.components.models.llama_nemotron_vl.processor import LlamaNemotronVLProcessor

    return LlamaNemotronVLProcessor(tokenizer(), image_size=4 * PATCH, num_image_token=4, p_max_length=512)


def llama_nemotron(rows):
    """A document has at most one image, so a row of several becomes several rows."""
    documents = [{"image": image, "text": "a b"} for row in rows for image in row or [None]]
    batch = retrieval_processor().process_documents(documents)
    return {name: value for name, value in batch.items() if value is not None}
