"""Checks a checkpoint's tensors against the catalogue, its config and each other. A fault raises `CheckpointError`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import CheckpointError, printable, raise_faults
from . import catalogue
from .catalogue import SPECS, TensorSpec
from .layouts import Form
from .plan import FLOATS, STACKS, UNQUANTISED, Group, absent_parts

Config = Mapping[str, Any]

MAX_COUNT = 2**16  # of layers or experts; a config that claims more is damaged
_KINDS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_KINDS |= {"linear_attention": "mamba", "full_attention": "attention"} | {kind: kind for kind in _KINDS.values()}
_COUNTERS = (".summary_idxs", ".num_batches_tracked")
_BACKBONE = "language_model.backbone.layers."
_MTP = "language_model.mtp.layers."
_SOUND = "sound_encoder.encoder."


def check_unquantised(config: Config) -> None:
    for part in (config, _section(config, "llm_config", "text_config")):
        if settings := part.get("quantization_config") or part.get("quantization"):
            fields = settings if isinstance(settings, Mapping) else {}
            method = " ".join(str(fields[key]) for key in ("quant_method", "quant_algo") if fields.get(key))
            raise CheckpointError(
                f"this checkpoint is quantised ({printable(method or 'unnamed')}).\nFix: {UNQUANTISED}"
            )


def check_unquantised_dtypes(groups: Sequence[Group]) -> None:
    narrow = [g for g in groups if str(g.dtype) not in FLOATS and not g.pattern.endswith(_COUNTERS)]
    raise_faults([f"{g.name} is {g.dtype}" for g in narrow], "tensor", "quantised or not floating-point", UNQUANTISED)


def check_shapes(groups: Sequence[Group], config: Config) -> None:
    """Checks every shape. A size that the config does not state is taken from the majority of the tensors."""
    check_unquantised_dtypes(groups)
    sizes = _agreed_sizes(groups) | _stated_sizes(config)
    faults = []
    for found in groups:
        wanted = [_size(dimension, sizes) for dimension in _spec(found).shape]
        fits = len(wanted) == len(found.shape) and all(w in (None, n) for w, n in zip(wanted, found.shape, strict=True))
        if not fits or 0 in found.shape:
            shown = ", ".join("any" if size is None else str(size) for size in wanted)
            note = "" if found.form in (Form.WHOLE, Form.EXPERTS) else " in the HF layout"
            faults.append(f"{found.name} is {list(found.shape)}{note}, not [{shown}]")
        elif found.experts > sizes["experts"] or (found.form in STACKS and found.experts < sizes["experts"]):
            faults.append(f"{found.name} is one of {found.experts} experts, not of {sizes['experts']}")
    raise_faults(faults, "tensor", "of the wrong shape")
    # A LoRA may adapt only some experts; stacking it, which needs them all, has its own check.
    whole = [found for found in groups if not catalogue.is_lora(found.pattern)]
    raise_faults([name for found in whole for name in absent_parts(found, sizes["experts"])], "tensor", "missing")


def check_complete(groups: Sequence[Group], config: Config) -> None:
    """Checks for each tensor that the config declares, or that a layer's kind or siblings imply. See `mtp_gaps`."""
    weights = [found for found in groups if not catalogue.is_lora(found.pattern)]
    present = {found.pattern.removeprefix(catalogue.PEFT_PREFIX) for found in weights}
    rows = {row: spec for row, spec in SPECS.items() if spec.required} | _stated_rows(config)
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)  # (path up to the number, section) -> layers
    stated, strays = _stated_layers(config), []
    for found in weights:
        row, spec = catalogue.row(found.pattern), _spec(found)
        if (number := catalogue.layer_number(found.pattern)) is not None:
            kind = row.partition("#")[0], spec.section
            numbers[kind].add(number)
            if kind in stated and number not in stated[kind]:
                strays.append(found.name)
            if spec.section != "layer":  # only an MTP head's first and last layers have extras
                rows[row] = spec
    raise_faults(strays, "tensor", "in a layer that config.json does not have, or has as another kind")

    expected = numbers | stated
    has_sound = declares_sound(config) or any(name.startswith("sound_") for name in present)
    sections = {"core", "sound"} if has_sound else {"core"}
    needed = [row for row, spec in rows.items() if "#" not in row and spec.section in sections]
    for row, spec in rows.items():
        needed += [row.replace("#", str(n)) for n in sorted(expected.get((row.partition("#")[0], spec.section), ()))]
    raise_faults([name for name in needed if name not in present], "tensor", "missing (under HF names)")


def mtp_gaps(groups: Sequence[Group], config: Config) -> list[str]:
    """Names what the config declares of the MTP head, and the checkpoint lacks. No answer depends on that head."""
    if not declares_mtp(config):
        return []
    present = {found.pattern for found in groups if found.pattern.startswith(_MTP)}
    if not present:
        return ["the MTP head"]
    lm = _section(config, "llm_config", "text_config")
    kinds = _kinds(lm.get("mtp_layers_block_type") or lm.get("mtp_hybrid_override_pattern") or "")
    needed = [f"{_MTP}0.{name}.weight" for name in ("enorm", "hnorm", "eh_proj")]
    if kinds:
        needed.append(f"{_MTP}{len(kinds) - 1}.final_layernorm.weight")
    for number, kind in enumerate(kinds):
        for row, spec in SPECS.items():
            if row.startswith(_MTP) and spec.required and spec.section in ("layer", kind):
                needed.append(row.replace("#", str(number)))
    return [name for name in needed if name not in present]


def declares_mtp(config: Config) -> bool:
    return bool(_numbers(config, "llm_config", "text_config")["num_nextn_predict_layers"])


def declares_sound(config: Config) -> bool:
    return bool(_section(config, "sound_config", "audio_config"))


def declares_video(config: Config) -> bool:
    separate = _section(config, "vision_config").get("separate_video_embedder", True)
    return bool(separate) and _numbers(config, "vision_config")["video_temporal_patch_size"] > 1


def _stated_rows(config: Config) -> dict[str, TensorSpec]:
    """Returns the rows that the catalogue leaves optional, and that this config calls for."""
    lm, tower = _section(config, "llm_config", "text_config"), _section(config, "vision_config")
    sound = _section(config, "sound_config", "audio_config")
    names = []
    for mixer in (f"{_BACKBONE}#.mixer", f"{_MTP}#.mixer"):
        if lm.get("moe_latent_size"):
            names += [f"{mixer}.fc1_latent_proj.weight", f"{mixer}.fc2_latent_proj.weight"]
        if lm and lm.get("use_conv_bias", True):
            names.append(f"{mixer}.conv1d.bias")
    # transformers and vLLM learn of Super 3.5's norm by its MTP head. The older Super Omni has that head and no norm.
    if declares_mtp(config) and config.get("architectures") != ["NemotronH_Super_Omni_Reasoning_V3"]:
        names += [f"vision_projector.vision_final_layernorm.{leaf}" for leaf in ("weight", "bias")]
    if tower:
        modules = ["norm1", "norm2", "attn.proj", "mlp.fc1", "mlp.fc2"]
        if tower.get("qkv_bias", True):
            modules.append("attn.qkv")
        names += [f"{catalogue.VIT}.blocks.#.{module}.bias" for module in modules]
    if sound:
        norms = ("conv.norm", "norm_conv", "norm_out", "norm_self_att", "norm_feed_forward1", "norm_feed_forward2")
        names += [f"{_SOUND}layers.#.{norm}.bias" for norm in norms]
        names += [f"{_SOUND}subsampling.{name}" for name in ("linear.bias", "layers.#.weight", "layers.#.bias")]
    specs = {name: catalogue.look_up(name.replace("#", "0")) for name in names}
    return {name: spec for name, spec in specs.items() if spec}


def _spec(found: Group) -> TensorSpec:
    spec = catalogue.look_up(found.pattern)
    assert spec is not None
    return spec


def _size(dimension: str, sizes: Mapping[str, int]) -> int | None:
    factor, _, name = dimension.rpartition("*")
    size = int(name) if name.isdecimal() else sizes.get(name)
    return size and size * int(factor or 1)


def _agreed_sizes(groups: Sequence[Group]) -> dict[str, int]:
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for found in groups:
        if len(_spec(found).shape) == len(found.shape):
            for dimension, size in zip(_spec(found).shape, found.shape, strict=True):
                if dimension.isidentifier():
                    votes[dimension][size] += 1
    most_experts = max((found.experts for found in groups), default=0)
    return {"experts": most_experts} | {name: tally.most_common(1)[0][0] for name, tally in votes.items()}


def _stated_sizes(config: Config) -> dict[str, int]:
    """Returns the catalogue's named sizes that the config states. A missing field is 0, and so drops its products."""
    lm, tower = _numbers(config, "llm_config", "text_config"), _numbers(config, "vision_config")
    top, sound = _numbers(config), _numbers(config, "sound_config", "audio_config")
    inner, state = lm["mamba_num_heads"] * lm["mamba_head_dim"], 2 * lm["n_groups"] * lm["ssm_state_size"]
    vit = tower["hidden_size"] or top["vit_hidden_size"] or top["vision_hidden_size"]
    patch = (tower["num_channels"] or 3) * tower["patch_size"] ** 2
    sizes = {
        "vocab": lm["vocab_size"],
        "hidden": lm["hidden_size"],
        "queries": lm["num_attention_heads"] * lm["head_dim"],
        "keys": lm["num_key_value_heads"] * lm["head_dim"],
        "mamba_heads": lm["mamba_num_heads"],
        "mamba_inner": inner,
        "mamba_conv": inner and state and inner + state,
        "mamba_in": inner and state and 2 * inner + state + lm["mamba_num_heads"],
        "mamba_kernel": lm["conv_kernel"],
        "mlp_inner": lm["intermediate_size"],
        "experts": min(lm["n_routed_experts"], MAX_COUNT),
        "expert_inner": lm["moe_intermediate_size"],
        "shared_inner": lm["moe_shared_expert_intermediate_size"],
        "latent": lm["moe_latent_size"] or lm["hidden_size"],
        "vit": vit,
        "patch": patch,
        "tubelet": patch * top["video_temporal_patch_size"],
        "positions": tower["patch_size"] and (tower["max_img_size"] // tower["patch_size"]) ** 2,
        "prefix": tower["num_cls_tokens"]
        and tower["num_registers"]
        and tower["num_cls_tokens"] + tower["num_registers"],
        "projector": top["projector_hidden_size"],
        "shuffled": 4 * vit if config.get("downsample_ratio") == 0.5 else 0,
        "sound": sound["hidden_size"],
        "sound_inner": sound["intermediate_size"],
        "sound_projector": sound["projection_hidden_size"],
    }
    return {name: size for name, size in sizes.items() if size}


def _stated_layers(config: Config) -> dict[tuple[str, str], set[int]]:
    """Returns the layer numbers that the config states, by the name's prefix and the catalogue's section."""
    layers = {}
    lm = _section(config, "llm_config", "text_config")
    if kinds := _kinds(lm.get("layers_block_type") or lm.get("hybrid_override_pattern") or ""):
        layers[_BACKBONE, "layer"] = set(range(len(kinds)))
        for section in set(_KINDS.values()):
            layers[_BACKBONE, section] = {n for n, kind in enumerate(kinds) if kind == section}
    # The released configs give only the name of timm's model.
    is_huge = str(_section(_section(config, "vision_config"), "args").get("model")).startswith("vit_huge_")
    if blocks := _numbers(config, "vision_config")["num_hidden_layers"] or (32 if is_huge else 0):
        layers[f"{catalogue.VIT}.blocks.", "block"] = set(range(min(blocks, MAX_COUNT)))
    sound = _numbers(config, "sound_config", "audio_config")
    if conformers := sound["num_hidden_layers"]:
        layers[f"{_SOUND}layers.", "conformer"] = set(range(min(conformers, MAX_COUNT)))
    if factor := sound["subsampling_factor"]:  # one convolution, then two for each further halving, between ReLUs
        halvings = factor.bit_length() - 1
        layers[f"{_SOUND}subsampling.layers.", "sound"] = {n for n in range(3 * halvings - 2) if n % 3 != 1}
    return layers


def _kinds(layers: object) -> list[str]:
    """Returns the catalogue's section for each layer of a config's pattern or list."""
    if not isinstance(layers, str | list) or any(str(kind) not in _KINDS for kind in layers):
        raise CheckpointError(f"config.json lists layers of unknown kinds: {printable(layers)[:200]}")
    return [_KINDS[kind] for kind in layers]


def _section(config: Config, *names: str) -> Config:
    return next((config[name] for name in names if isinstance(config.get(name), Mapping)), {})


def _numbers(config: Config, *names: str) -> Counter[str]:
    """Returns the positive whole numbers of a config, or of its first section in `names`. Any other field gives 0."""
    fields = _section(config, *names) if names else config
    return Counter({name: value for name, value in fields.items() if type(value) is int and value > 0})
