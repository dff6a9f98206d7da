"""Toy checkpoints of the checked families, with transformers' real processors, and their jobs in NeMo-RL."""

from types import SimpleNamespace

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import nemo_rl_job as job

IMAGE, OPEN, CLOSE, VIDEO = range(18, 22)
_SMALL = {"hidden_size": 32, "intermediate_size": 32}
_TEXT = _SMALL | {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_TEXT |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
_QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_IDS |= {"vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}


def _tokenizer(special, **named):
    words = ["<unk>", "</s>", *(f"w{number}" for number in range(2, IMAGE)), *special]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    ordinary = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=named, **ordinary)


def _template(image):
    part = f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
    return "w2 w2 w2 w2 {% for part in messages[0].content %}" + part + "{% endfor %}"


def _qwen(kind, videos, patch):
    sizes = {"patch_size": patch, "size": {"shortest_edge": 56**2, "longest_edge": 200**2}}
    return kind(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=videos(**sizes),
        tokenizer=_tokenizer(_QWEN),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _qwen2_5():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = _SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": [0]}
    config = transformers.Qwen2_5_VLConfig(text_config=_TEXT | rope, vision_config=vision, **_QWEN_IDS)
    config.architectures = ["Qwen2_5_VLForConditionalGeneration"]
    return config, _qwen(transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, 14)


def _qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    rope["mrope_interleaved"] = True  # transformers takes it for granted, and vLLM does not
    text = _TEXT | {"layer_types": ["full_attention"], "head_dim": 16, "rope_parameters": rope, "num_experts": 2}
    text |= {"num_experts_per_tok": 1, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    text["partial_rotary_factor"] = 1.0  # transformers 5.8 reads it here
    vision = _SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision, **_QWEN_IDS)
    config.architectures = ["Qwen3_5MoeForConditionalGeneration"]
    return config, _qwen(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, 16)


def _gemma4():
    names = ("image", "boi", "eoi", "video", "audio", "boa", "eoa")
    special = ["<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>", "<|audio>", "<audio|>"]
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=_TEXT | heads | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
        vision_config=_SMALL | heads | {"num_hidden_layers": 1, "default_output_length": 70},
        architectures=["Gemma4ForConditionalGeneration"],
        **{f"{name}_token_id": IMAGE + index for index, name in enumerate(names[:5])},
    )
    return config, transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer=_tokenizer(special, **{f"{name}_token": word for name, word in zip(names, special, strict=True)}),
        video_processor=transformers.Gemma4VideoProcessor(),
        chat_template=_template("<|image|>"),
    )


def _qwen_omni():
    names = ("image", "vision_bos", "vision_eos", "video", "audio", "audio_bos", "audio_eos")
    special = [f"<|{name}|>" for name in names]
    ids = {"image_token_index": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
    parts = "{% for part in messages[0].content %}{{ part.text or pieces[part.type] }}{% endfor %}"
    pieces = {"image": "<|vision_bos|><|image|><|vision_eos|>", "audio": "<|audio_bos|><|audio|><|audio_eos|>"}
    return transformers.Qwen2_5OmniConfig(thinker_config=ids), transformers.Qwen2_5OmniProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        feature_extractor=transformers.WhisperFeatureExtractor(chunk_length=1),
        tokenizer=_tokenizer(special, **{f"{name}_token": word for name, word in zip(names, special, strict=True)}),
        chat_template=f"{{% set pieces = {pieces} %}}{parts}",
    )


def _qwen3_omni():
    names = ("image", "vision_bos", "vision_eos", "video", "audio", "audio_bos", "audio_eos")
    special = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    special += ["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>"]
    ids = _QWEN_IDS | {"audio_token_id": 22, "audio_start_token_id": 23, "audio_end_token_id": 24}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    config = transformers.Qwen3OmniMoeConfig(thinker_config=ids | {"text_config": rope})
    config.architectures = ["Qwen3OmniMoeForConditionalGeneration"]
    part = "{{ part.text or '<|audio_start|><|audio_pad|><|audio_end|>' }}"
    return config, transformers.Qwen3OmniMoeProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen2VLVideoProcessor(patch_size=16),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True),
        tokenizer=_tokenizer(special, **{f"{name}_token": word for name, word in zip(names, special, strict=True)}),
        chat_template="w2 {% for part in messages[0].content %}" + part + "{% endfor %}",
    )


_HEARING = {"qwen2.5-omni": _qwen_omni, "qwen3-omni": _qwen3_omni}
KINDS = {"qwen2.5-vl": _qwen2_5, "qwen3.5": _qwen3_5, "gemma4": _gemma4}


class Checkpoint:
    """A folder with a config and a processor, and no weights."""

    def __init__(self, kind, folder):
        self.folder, (self.config, processor) = folder, (KINDS | _HEARING)[kind]()
        self.config.save_pretrained(folder)
        processor.save_pretrained(folder)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def model(self):
        """transformers' own, which this package does not touch."""
        torch.manual_seed(0)
        return getattr(transformers, self.config.architectures[0])(self.config).eval()

    def policy(self, learner=None, generator="vllm", **options):
        config = {"model_name": str(self.folder), "generation": generator and {"backend": generator}}
        return job.policy(self.processor, config | (learner or {}), **options)

    def prompt(self, images, max_length=2**16, others=()):
        """A dataset's row, as NeMo-RL's data processor makes it."""
        content = [*({"type": "image", "image": image} for image in images), *others, {"type": "text", "text": "w3"}]
        datum = {"task_name": "avqa", "messages": [{"content": content}, {"content": ""}]}
        process = job.rl("data.processors").PROCESSOR_REGISTRY["vlm_hf_data_processor"]
        return process(datum, SimpleNamespace(prompt=None), self.processor, max_length, 0)

    def rollout(self, images, response=(6, 7), **options):
        """From an engine that takes the learner's ids as they are."""
        datum = self.prompt(images, **options)
        llm = job.scripted_engine(datum["message_log"][0]["token_ids"].tolist(), response)
        job.respond(job.generation(llm, None), job.batch_of([datum]))
        return datum["message_log"]
