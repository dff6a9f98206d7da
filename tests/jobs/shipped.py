"""NeMo-RL's recipes, as the jobs run them."""

from tests.jobs.job import Recipe

_NANO, _SUPER = "vlm_grpo-nemotron-omni-30ba3b", "nemotron-super-omni-120ba12b"
# An asynchronous job samples from older weights by design. With the recipes' own rate, that adds no error.
_SLOW = {"policy.megatron_cfg.optimizer.lr": 3e-6}

AUTOMODEL_CLEVR = Recipe(f"{_NANO}-clevr-1n8g-automodel-ep8.v1.yaml", ("automodel", "clevr"))
AUTOMODEL_MMPR = Recipe(f"{_NANO}-mmpr-4n8g-automodel-ep8.v1.yaml", ("automodel", "mmpr"))
MEGATRON_CLEVR = Recipe(f"{_NANO}-clevr-1n8g-megatron-tp8ep8.v1.yaml", ("megatron", "clevr"))
MEGATRON_MMPR = Recipe(
    f"{_NANO}-mmpr-4n8g-megatron-tp8ep16.v1.yaml",
    ("megatron", "mmpr"),
    gpus=2,
    overrides={"policy.megatron_cfg.defer_fp32_logits": True},  # without it, NeMo-RL refuses its own recipe
)
CIRCLE_CLICK = Recipe(f"{_NANO}-circle-click-2n8g-megatron-tp2ep8.v1.yaml", ("megatron", "gym"), gpus=2)
CIRCLE_CLICK = CIRCLE_CLICK.but({"policy.megatron_cfg.optimizer.lr": 1e-3})  # at the large rate, it soon stops looking
VIDEO = Recipe(f"{_NANO}-2n8g-megatron-tp4ep4-gym-video.v1.yaml", ("megatron", "gym", "video"), dataset="videos")
VIDEO = VIDEO.but(_SLOW)  # at the large rate, the toy stops looking at the video within three steps
ASYNC_VIDEO = VIDEO.but(file=f"{_NANO}-16n8g-megatron-tp4ep4-async-gym-video.v1.yaml", gpus=2)
SUPER = Recipe(
    f"vlm_grpo-{_SUPER}-16n8g-megatron-tp8ep16cp2-async-gym.v1.yaml",
    ("megatron", "gym"),
    model="super",
    gpus=2,
    overrides=_SLOW | {"env.nemo_gym.pad_dynamic_image_shapes": True},
)
SUPER_MTP = SUPER.but(file=f"vlm_grpo-{_SUPER}-16n8g-megatron-tp8ep16cp2-async-gym-mtp.v1.yaml")
# Its twin with speculative decoding is left out: vLLM's wheel has the kernels for that only for a GPU.
DISTILLATION = SUPER.but(
    file=f"mopd-{_SUPER}-10n8g-megatron-tp8ep16cp2-async-gym.v1.yaml", layers=("megatron", "gym", "teacher"), gpus=3
)
DISTILLATION_SMOKE = DISTILLATION.but(file=f"mopd-{_SUPER}-4n8g-smoke.v1.yaml")
QWEN = Recipe(
    "vlm_grpo-qwen2.5-vl-3b-instruct-clevr-1n8g-dtensor2tp1.v1.yaml",
    ("clevr",),
    model="qwen",
    overrides={  # a random policy would sample placeholders, on which stock fails
        "policy.generation.bad_words": ["<|image_pad|>", "<|video_pad|>"],
        "policy.generation.vllm_cfg.logprobs_mode": "raw_logprobs",
    },
)
AUTOMODEL_GYM = AUTOMODEL_CLEVR.but(layers=("automodel", "gym", "automodel-gym"), gpus=3)
