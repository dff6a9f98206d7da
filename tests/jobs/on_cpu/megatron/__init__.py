"""What Megatron needs on a CPU besides `on_cpu.device`."""

import sys
from importlib import import_module

from ..imports import after_import, placeholder, provide_empty


def start():
    # For Megatron-Bridge alone: megatron-core and transformers must go on finding them absent.
    provide_empty("modelopt", "diffusers", "fla", "transformer_engine", importer="megatron.bridge")
    after_import("megatron.bridge.peft.lora_layers", _forget_transformer_engine)
    after_import("megatron.bridge.models.gpt_full_te_layer_autocast_spec", _forget_transformer_engine)

    after_import("nemo_rl.models.policy", _later("device", "swap"))
    after_import("megatron.core.tensor_parallel.random", _later("device", "use_cpu_random_state"))
    after_import("megatron.core.ssm.mamba_mixer", _later("device", "allow_packing"))
    after_import("megatron.core.transformer.transformer_config", _later("device", "drop_fused_kernels"))
    after_import("megatron.core.extensions.transformer_engine", _later("layers", "install"))
    after_import("megatron.core.transformer.moe.moe_layer", _later("layers", "allow_latent_experts"))
    after_import("megatron.bridge.models.nemotron_omni.nemotron_omni_provider", _later("toy", "shrink_encoders"))

    after_import("megatron.core.datasets.utils", _unused("compile_helpers"))  # C++ for pre-training data
    # NeMo-RL pins a commit after megatron-core 0.19.2. These names of it serve Megatron-FSDP, which is off.
    fsdp = _unused("FullyShardedDataParallelV1", "FullyShardedDataParallelV2")
    after_import("megatron.core.distributed.fsdp.mcore_fsdp_adapter", fsdp)


def _later(module, function):
    """Our modules here import torch and Megatron, so each is loaded only when its turn comes."""
    return lambda loaded: getattr(import_module(f"{__name__}.{module}"), function)(loaded)


def _unused(*names):
    return lambda module: vars(module).update({name: placeholder(name) for name in names})


def _forget_transformer_engine(_):
    for name in list(sys.modules):
        if name.partition(".")[0] == "transformer_engine":
            del sys.modules[name]
