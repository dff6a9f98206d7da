"""Every patch that we apply. The hook, `status()`, `doctor` and the docs all draw from this table."""


class Patch:
    """A change to an outside module, made right after that module is imported.

    Attributes:
        target: the module whose import triggers the patch.
        installer: "module:function" within this package, called with the target module and an `Edits`.
            Its module must not import the target at the top, because the two may be imported in either order.
        reason, retire: why the patch exists, and when it can go.
        model, family: for a patch of a model's `forward`, the target's class and the name of its family.
            If such a patch fails and is not lenient, the target's models refuse to run.
        lenient: whether a target that we do not recognise runs as on stock, with a warning.
        optional: whether a trainer that lacks the target is still protected, because another check stands behind it.
        niche: whether only some of a trainer's jobs pass it. If it does not fit, the others go on without a word.
        corrects: what it changes in a job's computation, which report mode leaves undone.
        announced: whether going live is the process's one visible log line.
    """

    target: str
    reason: str
    retire: str
    installer = "integrations.automodel.forward:install"
    family = model = corrects = ""
    optional = announced = lenient = niche = False

    # Not a dataclass: this file is imported at start-up, and `dataclasses` alone takes longer than the budget.
    def __init__(self, name: str, **fields: str | bool) -> None:
        self.name = name
        vars(self).update(fields)


def _checked(name: str, family: str, folder: str, model: str, **fields: str) -> Patch:
    """A lenient check before the `forward` of the class `model`, which AutoModel keeps in `folder`."""
    usual = {
        "installer": "integrations.automodel.checked:install",
        "reason": "The model never compares an image with its own placeholders.",
        "retire": "The model compares them, and raises.",
    }
    target = f"nemo_automodel.components.models.{folder}.model"
    return Patch(name, target=target, family=family, model=model, lenient=True, optional=True, **usual | fields)


LOADED_MODELS = "loaded-models"
DATA_PLANE = ("nemo-rl-plane-write", "nemo-rl-plane-payload", "nemo-rl-plane-policy")

_MEDIA = "giving the learner the generator's ids and media"
_TWICE = "prompts that vLLM tokenises otherwise, or whose placeholders it expands twice"
_CACHES = "stale features in vLLM's caches"
_SOUND = "running the sound encoder as vLLM does"
_SERVED = "fine-tuning on the pictures and sounds that vLLM will serve"
_AXES = "Qwen's 3-D positions"
_NAMES = "the names of the tower's and a LoRA's saved weights"

PATCHES = [
    Patch("strict-insertion", target="nemo_automodel.components.models.nemotron_omni.model",
          family="nemotron-omni", model="NemotronOmniForConditionalGeneration", announced=True,
          corrects="placing each item's features at its own placeholders, a LoRA on Mamba's output, and the "
                   "opt-ins for FSDP and speed",
          reason="AutoModel cuts image and sound features to fit the placeholders, and trains on the wrong picture.",
          retire="AutoModel checks each item against its own placeholders and raises."),
    Patch("sound-encoder", target="nemo_automodel.components.models.nemotron_omni.model",
          installer="integrations.automodel.sound:install", corrects=_SOUND,
          reason="AutoModel's sound encoder scales its input and uses dropout and batch statistics, and vLLM's does "
                 "none of these, so the two sides get different features for every sound.",
          retire="AutoModel runs the encoder as vLLM does."),
    Patch("moved-model-guard", target="nemo_automodel._transformers.registry",
          installer="integrations.automodel.registry:install_guard",
          reason="If an AutoModel release moved its Omni class to another module, that class would run unchecked.",
          retire="strict-insertion is retired."),
    Patch("composite-model", target="nemo_automodel._transformers.registry",
          installer="integrations.automodel.registry:install_composite", corrects="the composite model",
          reason="AutoModel before 0.7 cannot load Nemotron 3.5 Super.",
          retire="The pinned AutoModel has its own class for that architecture."),
    Patch("radio-state-dict", target="nemo_automodel.components.models.nemotron_omni.state_dict_adapter",
          installer="integrations.automodel.adapter:install", corrects=_NAMES,
          reason="AutoModel 0.7 exports RADIO's q, k and v unfused, and leaves transformers' RADIO attention unloaded.",
          retire="AutoModel's adapter fuses them on export and knows transformers' names."),
    Patch("lora-weights", target="nemo_automodel.components.models.nemotron_omni.state_dict_adapter",
          installer="integrations.automodel.lora:install_weights", corrects=_NAMES,
          reason="AutoModel before 0.7 saves a LoRA's weights under names and shapes that PEFT cannot load.",
          retire="The pinned AutoModel is 0.7 or later."),
    Patch("lora-config", target="nemo_automodel.components.checkpoint.addons",
          installer="integrations.automodel.lora:install_config", corrects=_NAMES,
          reason="AutoModel before 0.7 lists its own module names in a LoRA's config, so PEFT finds none of them.",
          retire="lora-weights is retired."),
    Patch("resume", target="nemo_automodel.components.checkpoint.checkpointing",
          installer="integrations.automodel.resume:install", corrects="resuming with an encoder that was never used",
          reason="AutoModel cannot load an optimiser that has no state for an encoder which never had a gradient.",
          retire="AutoModel loads such a save."),
    Patch("bad-rows", target="nemo_automodel.recipes.base_recipe",
          installer="integrations.automodel.bad_rows:install", corrects=_SERVED,
          reason="When a fine-tuning row's media do not fit, only the collator can name that row or mask it.",
          retire="AutoModel's collator checks each row."),
    Patch("served-examples", target="nemo_automodel.components.datasets.vlm.datasets",
          installer="integrations.automodel.examples:install", corrects=_SERVED, lenient=True, optional=True,
          reason="AutoModel's datasets drop a picture's transparency, and give a dropped turn's file to the next turn.",
          retire="They load pictures as vLLM does, and keep each file with its turn."),
    _checked("qwen3-vl", "qwen-vl", "qwen3_vl", "Qwen3VLForConditionalGeneration"),
    _checked("qwen3-vl-moe", "qwen-vl", "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
    _checked("qwen3.5", "qwen-vl", "qwen3_5", "Qwen3_5ForConditionalGeneration"),
    _checked("qwen3.5-moe", "qwen-vl", "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration",
          corrects=_AXES,
          reason="The model never compares an image with its own placeholders, and gives it the positions of text.",
          retire="The model compares them, and computes the positions that transformers does."),
    _checked("qwen2.5-omni", "qwen-vl", "qwen2_5_omni", "Qwen2_5OmniThinkerForConditionalGeneration"),
    _checked("qwen3-omni", "qwen-vl", "qwen3_omni_moe", "Qwen3OmniMoeThinkerForConditionalGeneration"),
    Patch("qwen-pipeline", target="nemo_automodel.components.datasets.vlm.pp_media", lenient=True, optional=True,
          installer="integrations.automodel.pipeline:install", corrects=_AXES,
          reason="A pipeline's later stages never see the ids, so they give Qwen's images the positions of text. "
                 "Its stages also attend causally within Gemma 4's images.",
          retire="AutoModel computes the positions before it splits a batch, and builds Gemma 4's own masks."),
    _checked("gemma4", "gemma4", "gemma4_moe", "Gemma4ForConditionalGeneration"),
    _checked("gemma4-unified", "gemma4", "gemma4_unified", "Gemma4UnifiedForConditionalGeneration"),
    _checked("mistral3", "mistral", "mistral3_vlm", "Mistral3FP8VLMForConditionalGeneration"),
    _checked("mistral4", "mistral", "mistral4", "Mistral3ForConditionalGeneration"),
    _checked("kimi-vl", "kimi-vl", "kimivl", "KimiVLForConditionalGeneration"),
    _checked("kimi-k2.5", "kimi-vl", "kimi_k25_vl", "KimiK25VLForConditionalGeneration"),
    _checked("llama-nemotron-vl", "llama-nemotron-vl", "llama_nemotron_vl", "LlamaNemotronVLModel"),
    Patch(LOADED_MODELS, target="nemo_automodel._transformers.model_init", lenient=True, optional=True,
          installer="integrations.automodel.checked:install_loader",
          reason="AutoModel's loaders may build transformers' class of a vision model, or replace its `forward`, "
                 "and the check in AutoModel's own class then never runs.",
          retire="transformers compares each image with its own placeholders."),
    Patch("fsdp-vision", target="torch.distributed.fsdp",
          installer="fsdp.wrapping:install",
          reason="An encoder that is its own FSDP unit is gathered on every call, so ranks with unlike media diverge.",
          retire="AutoModel's parallelizers give every rank the same collectives whatever its media."),
    Patch("vllm-capture", target="vllm.model_executor.models.nano_nemotron_vl",
          installer="integrations.vllm.capture:install", announced=True,
          reason="vLLM does not say which sizes and pixels it used for a request's images.",
          retire="vLLM returns each image's size and pixels with its output."),
    Patch("vllm-offsets", target="vllm.model_executor.models.nano_nemotron_vl",
          installer="integrations.vllm.offsets:install", corrects="vLLM's offsets in an edited prompt",
          reason="vLLM puts features at their rendered offsets, also when the prompt's ids have been edited since.",
          retire="vLLM checks each placeholder range against the ids that it is sent."),
    Patch("vllm-caches", target="vllm.model_executor.models.nano_nemotron_vl",
          installer="integrations.vllm.caches:install", corrects=_CACHES,
          reason="vLLM caches an image's features by its content alone, and reuses them when it comes at another size. "
                 "It also has two grids of one token count for some images, which the ids cannot tell apart.",
          retire="vLLM's name for an image includes its size, and a size and a token count give one grid."),
    Patch("vllm-video-batches", target="vllm.model_executor.models.nano_nemotron_vl",
          installer="integrations.vllm.video_batches:install", corrects="vLLM's batches of unlike videos",
          reason="vLLM pads videos of different frame sizes into one batch, and encodes the padding as picture.",
          retire="Every supported vLLM is 0.35 or later."),
    Patch("vllm-weights", target="vllm.model_executor.models.nano_nemotron_vl",
          installer="integrations.vllm.weights:install", corrects="vLLM's layer scales, final norm and projector",
          reason="vLLM skips encoder tensors that it does not know, leaves layer scales random after a dummy load, "
                 "keeps the old projector in a layerwise reload, and discards the encoders in a sleep at level 2.",
          retire="vLLM loads or refuses every tensor, and every supported release has Super 3.5's final norm."),
    Patch("vllm-encoder", target="vllm.model_executor.models.nano_nemotron_vl",
          installer="integrations.vllm.encoder:install", corrects=_CACHES,
          reason="vLLM reuses an image's features after a refit has changed the encoder, and generates from an "
                 "encoder that a refit left incomplete. Its Rust front end runs none of our checks.",
          retire="vLLM drops stale features itself, and nemo-rl-refit is retired."),
    Patch("vllm-server", target="vllm.entrypoints.openai.models.serving", optional=True, niche=True,
          installer="integrations.vllm.grids:install_statement",
          reason="No probe over HTTP can show that a server gives one grid for each size and token count.",
          retire="vLLM returns each image's size with its output."),
    Patch("nemo-rl-gym", target="nemo_rl.environments.nemo_gym",
          installer="integrations.nemo_rl.gym:install_config", optional=True,
          reason="Gym's actor may start before the policy, and must know by then whether vLLM generates.",
          retire="nemo-rl-attach is retired."),
    Patch("nemo-rl-attach", target="nemo_rl.data.multimodal_utils",
          installer="integrations.nemo_rl.gym:install", corrects=_MEDIA,
          reason="On Gym, NeMo-RL attaches pixels at the processor's size, without EXIF rotation or alpha compositing, "
                 "whatever the rollout's ids say. With deduplication it overwrites images that an agent replaced.",
          retire="NeMo-RL attaches the pixels that the generator used."),
    Patch("nemo-rl-video", target="nemo_rl.environments.nemotron_utils",
          installer="integrations.nemo_rl.video:install", optional=True, niche=True, corrects=_MEDIA,
          reason="NeMo-RL sizes a video's frames by the recipe and in float32, whatever vLLM does.",
          retire="NeMo-RL trains on the frames that the generator used."),
    Patch("nemo-rl-loader", target="nemo_rl.data.processors",
          installer="integrations.nemo_rl.loader:install", optional=True,
          corrects="prompts with mixed sizes or with sound, and the media that NeMo-RL fine-tunes on",
          reason="NeMo-RL tokenises a prompt for a picture that vLLM will first rotate or composite, and fails on "
                 "mixed sizes and on sound. Its fine-tuning errors could not name a dataset's row.",
          retire="NeMo-RL prepares a prompt's media as vLLM does."),
    Patch("nemo-rl-generation", target="nemo_rl.models.generation.vllm.vllm_generation",
          installer="integrations.nemo_rl.prompts:install", corrects=_MEDIA,
          reason="NeMo-RL never compares its prompt with the engine's, nor asks the engine how it processes media.",
          retire="NeMo-RL trains on the engine's prompt ids and pixels."),
    Patch("nemo-rl-engine", target="nemo_rl.models.generation.vllm.vllm_worker",
          installer="integrations.nemo_rl.generator:install", optional=True, corrects=_TWICE,
          reason="NeMo-RL's vLLM workers let vLLM tokenise a first turn anew and expand a later one's placeholders "
                 "twice, and drop the ids that it used.",
          retire="nemo-rl-generation is retired."),
    Patch("nemo-rl-flatten", target="nemo_rl.data.llm_message_utils",
          installer="integrations.nemo_rl.flatten:install", corrects=_MEDIA,
          reason="Every learner's batch is flattened from messages, so this is where its media are made, once.",
          retire="nemo-rl-attach and nemo-rl-generation are retired."),
    Patch("nemo-rl-policy", target="nemo_rl.models.policy.lm_policy",
          installer="integrations.nemo_rl.policy:install",
          corrects="stopping or masking a sample that does not fit, and gathering Megatron's weights for a refit",
          reason="Only the driver can stop or mask a sample before any collective, and count a step's images. With "
                 "Megatron's overlap_param_gather, NeMo-RL also sends vLLM weights from before the step.",
          retire="NeMo-RL checks each sample's images before it trains, and gathers the weights before a refit."),
    Patch("nemo-rl-shards", target="nemo_rl.distributed.batched_data_dict",
          installer="integrations.nemo_rl.policy:install_shards",
          reason="A teacher or a value model would get this package's fields as arguments, and fail on a refused row.",
          retire="nemo-rl-flatten is retired."),
    Patch("nemo-rl-forward", target="nemo_rl.models.automodel.train",
          installer="integrations.nemo_rl.policy_worker:install", optional=True,
          corrects="sampled placeholders, and router replay on AutoModel",
          reason="`forward` would take sampled placeholders, and those of a row that lost its media, for slots. "
                 "It also gets no routes to replay.",
          retire="NeMo-RL checks each row, tells AutoModel which tokens are slots, and replays routes on it."),
    Patch("nemo-rl-refit", target="nemo_rl.algorithms.grpo",
          installer="integrations.nemo_rl.refit:install",
          reason="NeMo-RL never compares vLLM's vision encoder with the learner's.",
          retire="NeMo-RL compares the two encoders after a refit."),
    Patch(DATA_PLANE[0], target="nemo_rl.data_plane.column_io",
          installer="integrations.nemo_rl.data_plane:install_write", optional=True, niche=True,
          reason="On the data plane a batch never reaches the driver, so its rows are checked as they enter it.",
          retire="nemo-rl-policy is retired."),
    Patch(DATA_PLANE[1], target="nemo_rl.experience.payload",
          installer="integrations.nemo_rl.data_plane:install_payload", optional=True, niche=True,
          reason="The single controller's rollouts enter the data plane by a function of their own.",
          retire="nemo-rl-policy is retired."),
    Patch(DATA_PLANE[2], target="nemo_rl.models.policy.tq_policy",
          installer="integrations.nemo_rl.data_plane:install_policy", optional=True, niche=True,
          reason="The data plane's policy trains through its own methods, which must raise, mask and count too.",
          retire="nemo-rl-policy is retired."),
    Patch("megatron-sound", target="megatron.bridge.models.nemotron_omni.nemotron_omni_sound",
          installer="integrations.megatron:install", optional=True, niche=True, corrects=_SOUND,
          reason="Megatron-Bridge's sound encoder trains with dropout and batch statistics, and vLLM's has neither.",
          retire="Megatron-Bridge keeps the encoder in evaluation mode."),
    Patch("prime-rl-engines", target="prime_rl.orchestrator.packing",
          installer="integrations.prime_rl.engines:install", optional=True,
          reason="The trainer must know how vLLM processes images, and only the orchestrator has vLLM's address.",
          retire="prime-rl-sources and prime-rl-pictures are retired."),
    Patch("prime-rl-model", target="prime_rl.trainer.model",
          installer="integrations.prime_rl.models:install", announced=True,
          reason="Prime-RL has no Nemotron Omni class, or one that hangs when ranks hold unlike numbers of images.",
          retire="Prime-RL's own class trains any images on any ranks."),
    Patch("prime-rl-adapter", target="prime_rl.multimodal.registry",
          installer="integrations.prime_rl.adapter:install",
          reason="Prime-RL has no multimodal adapter for Nemotron Omni.",
          retire="The supported Prime-RL has its own."),
    Patch("prime-rl-steps", target="prime_rl.trainer.rl.data",
          installer="integrations.prime_rl.gate:install",
          reason="All ranks must stop or mask together when an image cannot be repaired, and count what they did.",
          retire="prime-rl-sources is retired."),
    Patch("prime-rl-sources", target="prime_rl.trainer.multimodal",
          installer="integrations.prime_rl.pixels:install_sources", corrects=_MEDIA,
          reason="Prime-RL drops transparency, and its own adapter neither rotates nor shrinks an image as vLLM does.",
          retire="Prime-RL trains on the pixels that the generator used."),
    Patch("prime-rl-pictures", target="prime_rl.trainer.vlm", lenient=True, optional=True,
          installer="integrations.prime_rl.pixels:install_pictures", corrects=_MEDIA,
          reason="Prime-RL's later layout drops every image's rotation and transparency as it loads it.",
          retire="Prime-RL loads an image as vLLM does."),
    Patch("prime-rl-slots", target="prime_rl.trainer.model",
          installer="integrations.prime_rl.models:install_slots",
          reason="Prime-RL's model compares only a batch's total of placeholders, and takes pixels from anywhere.",
          retire="prime-rl-sources is retired."),
]  # fmt: skip

CHECKED_FAMILIES = list(dict.fromkeys(patch.family for patch in PATCHES if patch.lenient and patch.family))


def forward_patch(target: str) -> Patch:
    """The patch of the `forward` of the model that the module `target` defines."""
    return next(patch for patch in PATCHES if patch.model and patch.target == target)
