"""What tests/model/test_parallelism.py runs on each rank."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from nemo_automodel_patch import NemotronHOmniForCausalLM
from tests.support.composite import backbone_input, gradients


def rl_step(device, folder, batches, experts_apart, out, output_dtype=None):
    """One backward pass under AutoModel's MoE parallelizer, which makes the head an FSDP unit of its own."""
    from nemo_automodel.components.moe.parallelizer import parallelize_model

    from nemo_automodel_patch.model import logprobs

    logprobs.ROWS = 8  # so that the ranks' numbers of chunks differ, which would hang if each chunk gathered the head
    model = NemotronHOmniForCausalLM.from_pretrained(folder, device=device).train()
    mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("dp",))
    parallelize_model(
        model,
        mesh,
        init_device_mesh(device.type, (2,), mesh_dim_names=("ep",)) if experts_apart else None,
        dp_axis_names=("dp",),
        ep_axis_name="ep" if experts_apart else None,
        activation_checkpointing=True,
        reshard_after_forward=True,
        mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=output_dtype),
    )
    batch = {name: value.to(device) for name, value in batches[dist.get_rank()].items()}
    scores = model(**batch, return_logprobs=True).logprobs
    found = gradients(model, scores.sum())
    found = {
        name.replace("._checkpoint_wrapped_module", ""): value.full_tensor().cpu() for name, value in found.items()
    }
    model.save_pretrained(out)
    return scores.detach().cpu(), found


def context_shard(device, folder, batch):
    model = NemotronHOmniForCausalLM.from_pretrained(folder)
    model.cp_mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("cp",))
    assert "cp_sharder" in model.prepare_model_inputs_for_cp(batch)
    return backbone_input(model, **batch)["inputs_embeds"].detach()
