"""Checkpoints for the conversion tests, read and written by the safetensors library alone."""

import json
import textwrap
import types

import torch
from safetensors.torch import load_file, save_file

from tests.support import reference

VIT = "vision_model.radio_model.model"
LAYERS = "language_model.backbone.layers"
INDEX = "model.safetensors.index.json"
CPU = {"attn": "sdpa", "linear": "torch", "rms_norm": "torch_fp32", "dispatcher": "torch", "experts": "torch"}
FLOAT32 = (".A_log", ".D", ".dt_bias", ".e_score_correction_bias")


def read(folder):
    """What a trainer sees: both load every *.safetensors file."""
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def write(folder, tensors, config=None, shards=2):
    folder.mkdir(parents=True)
    names = sorted(tensors)
    homes = {name: f"model-{n % shards + 1:05d}-of-{shards:05d}.safetensors" for n, name in enumerate(names)}
    for file in set(homes.values()):
        members = {name: tensors[name].contiguous().clone() for name in names if homes[name] == file}
        save_file(members, folder / file, metadata={"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_rank_file(folder, tensors):
    """What AutoModel's checkpointer writes on one rank."""
    folder.mkdir(parents=True)
    offsets = {name: {"saved_offsets": [0] * tensor.dim()} for name, tensor in tensors.items()}
    notes = {"format": "pt", "DCP_SHARDING_INFO": json.dumps(offsets)}
    save_file(tensors, folder / "shard-00001-model-00001-of-00001.safetensors", notes)
    return folder


def write_adapter(folder, tensors, **options):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | options))
    return folder


def as_released(kind):
    """transformers' toy save, changed in each way that the released checkpoints differ from one."""
    saved, noise = read(reference.toy_checkpoint(kind)), torch.Generator().manual_seed(0)
    tensors = {
        name.replace("vision_final_layernorm", "vision_projector.vision_final_layernorm"): tensor
        for name, tensor in saved.items()
        if "layer_scale" not in name and "summary_idxs" not in name
    }
    added = {f"vision_model.radio_model.input_conditioner.norm_{part}": (3, 1, 1) for part in ("mean", "std")}
    if kind == "super":
        head = "language_model.mtp.layers"
        for number, model in enumerate((f"{LAYERS}.2.", f"{LAYERS}.1.")):
            added |= {n.replace(model, f"{head}.{number}."): t.shape for n, t in saved.items() if n.startswith(model)}
        added |= {f"{head}.{name}.weight": (64,) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
        added[f"{head}.0.eh_proj.weight"] = (64, 128)
        tensors["vision_model.summary_idxs"] = saved["vision_model.radio_model.summary_idxs"]
    else:
        featurizer = "sound_encoder.encoder.feature_extractor.featurizer"
        added |= {f"{featurizer}.fb": (1, 16, 257), f"{featurizer}.window": (400,)}
    tensors |= {name: torch.randn(shape, generator=noise) for name, shape in added.items()}
    return {n: t if n.endswith(FLOAT32) or not t.is_floating_point() else t.bfloat16() for n, t in tensors.items()}


def released_folder(folder, kind="super"):
    return write(folder, as_released(kind), reference.toy_config(kind))


def bits(tensors):
    """Equal only when names, dtypes, shapes and bytes are, NaNs and signed zeros included."""
    return {
        name: (tensor.dtype, tuple(tensor.shape), hash(tensor.detach().flatten().view(torch.uint8).numpy().tobytes()))
        for name, tensor in tensors.items()
    }


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def probe():
    """A prompt with one 64×96 image, as transformers' class takes it, and as AutoModel's does."""
    ids = torch.tensor([[31, reference.IMAGE_START, *[reference.IMAGE] * 6, reference.IMAGE_END, 40, 41, 42]])
    pixels = torch.randn(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    patches = torch.nn.functional.unfold(pixels, 16, stride=16)[0].T
    return (
        {"input_ids": ids, "pixel_values": patches, "image_grid_hw": torch.tensor([[4, 6]])},
        {"input_ids": ids, "pixel_values": pixels, "imgs_sizes": torch.tensor([[64, 96]])},
    )


def transformers_logits(folder, adapter=None):
    """Fails if transformers finds a weight missing or unexpected."""
    return reference.reference_results(folder, {"probe": probe()[0]}, adapter)["probe"]["logits"]


def composite(folder, **options):
    from nemo_automodel_patch import NemotronHOmniForCausalLM

    return NemotronHOmniForCausalLM.from_pretrained(folder, dtype=torch.float32, backend=CPU, **options)


def checkpointer(folder, moe_mesh=None, **options):
    from nemo_automodel.components.checkpoint.checkpointing import Checkpointer, CheckpointingConfig

    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    settings = {"model_cache_dir": str(folder), "model_repo_id": None, "save_consolidated": True} | options
    return Checkpointer(CheckpointingConfig(checkpoint_dir=str(folder), **settings), rank, 0, 0, moe_mesh)


# Super's remote code is not public here. This has its module names around transformers' RADIO, and is never run.
REMOTE_TOWER = textwrap.dedent(
    """
    from torch import nn
    from transformers.models.radio import modeling_radio

    class RadioModel(modeling_radio.RadioModel):
        def __init__(self, config):
            super().__init__(config)
            for layer in self.encoder.layer:
                new = layer.attention
                inner = nn.ModuleDict(dict(query=new.q_proj, key=new.k_proj, value=new.v_proj))
                layer.attention = nn.ModuleDict(dict(attention=inner, output=nn.ModuleDict(dict(dense=new.o_proj))))
    """
)


def automodel_class(folder, tower):
    """AutoModel's real Omni class for a released folder. Its legacy tower is remote code, so timm's blocks stand in."""
    from nemo_automodel.components.models.nemotron_omni import model as omni

    from nemo_automodel_patch.model.pretrained import load_config

    ours, stored = load_config(folder), json.loads((folder / "config.json").read_text())
    if tower == "legacy":
        vision = _timm_tower_config()
    else:
        from transformers import RadioConfig

        vision = RadioConfig(**stored["vision_config"])
    ours.llm_config.dtype = torch.bfloat16
    config = omni.NemotronOmniConfig(
        llm_config=ours.llm_config,
        vision_config=vision,
        sound_config=types.SimpleNamespace(**stored["sound_config"]) if "sound_config" in stored else None,
        name_or_path=str(folder),
        **{key: stored[key] for key in ("architectures", "vit_hidden_size", "projector_hidden_size")},
        video_temporal_patch_size=2,
    )
    return omni.NemotronOmniForConditionalGeneration(config, backend=omni.BackendConfig(**CPU))


def _timm_tower_config():
    from timm.models.vision_transformer import Block
    from torch import nn
    from transformers import AutoModel, PretrainedConfig, PreTrainedModel

    class TimmTowerConfig(PretrainedConfig):
        model_type = "timm_radio_for_tests"
        layer_norm_eps = 1e-6

    class TimmTower(PreTrainedModel):
        config_class = TimmTowerConfig

        def __init__(self, config):
            super().__init__(config)
            patches = nn.Module()
            patches.patch_size, patches.embed_dim, patches.embedder = 16, 32, nn.Linear(768, 32, bias=False)
            patches.pos_embed = nn.Parameter(torch.zeros(1, 64, 32))
            patches.cls_token = nn.ParameterDict({"token": torch.zeros(10, 32)})
            blocks = nn.Sequential(*(Block(32, 4, qkv_bias=True) for _ in range(2)))
            self.radio_model = nn.ModuleDict({"model": nn.ModuleDict({"patch_generator": patches, "blocks": blocks})})
            self.radio_model.make_preprocessor_external = lambda: None

    AutoModel.register(TimmTowerConfig, TimmTower, exist_ok=True)
    return TimmTowerConfig()


def knows_split_towers():
    from nemo_automodel.components.models.nemotron_omni import state_dict_adapter

    return hasattr(state_dict_adapter, "_radio_legacy_to_native")
