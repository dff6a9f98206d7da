"""What each rank does in the sharded checkpoint tests."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from nemo_automodel_patch.checkpoint import refit_stream
from nemo_automodel_patch.checkpoint.model_io import load_into
from tests.support.checkpoints import checkpointer, composite, read
from tests.support.ranks import Collectives


def sharded(folder, device, ep):
    """The composite under AutoModel's MoE parallelizer, with its weights wiped. Returns it and the experts' mesh."""
    from nemo_automodel.components.moe.parallelizer import parallelize_model

    model, world = composite(folder).to(device), dist.get_world_size()
    note_keys(model)
    mesh = init_device_mesh(device.type, (world,), mesh_dim_names=("dp_shard_cp",))
    options, experts = {"activation_checkpointing": True}, None
    if ep > 1:
        experts = init_device_mesh(device.type, (world // ep, ep), mesh_dim_names=("ep_shard", "ep"))
        options |= {"ep_axis_name": "ep", "ep_shard_axis_names": ("ep_shard",)}
    parallelize_model(model, mesh, experts, dp_axis_names=("dp_shard_cp",), **options)
    assert all(isinstance(p, DTensor) for name, p in model.named_parameters() if name.endswith("_projs"))
    wipe(model)
    return model, experts


def note_keys(model):
    """As AutoModel's loader does, for the index of a consolidated save."""
    model._pre_shard_hf_state_dict_keys = model.state_dict_adapter.get_hf_state_dict_keys(model.state_dict())


@torch.no_grad()
def wipe(model):
    for tensor in model.state_dict().values():
        tensor.zero_()


def exported(model):
    return {name: tensor.cpu().clone() for name, tensor in refit_stream(model)}


def load_save_and_resume(device, folder, out, ep):
    model, experts = sharded(folder, device, ep)
    keeper = checkpointer(out, experts, model_repo_id=str(folder))
    keeper.load_model(model, str(folder), is_init_step=True)
    results = {"loaded": exported(model)}
    keeper.save_model(model, str(out))
    dist.barrier()
    wipe(model)
    keeper.load_model(model, str(out / "model"))
    results["resumed"] = exported(model)
    wipe(model)
    load_into(model, folder)
    results["filled"] = exported(model)
    if experts is not None:
        wipe(model)
        converted = model.state_dict_adapter.from_hf(read(folder), device_mesh=experts)
        stacks = {name: tensor for name, tensor in converted.items() if name.endswith("_projs")}
        model.load_state_dict(stacks, strict=False)
        results["from_hf"] = {name: tensor for name, tensor in exported(model).items() if ".experts." in name}
    return results


def refit(device, folder, ep):
    """The stream, and the most elements that were gathered between one tensor and the next."""
    model, _ = sharded(folder, device, ep)
    load_into(model, folder)
    tensors, most = {}, 0
    with Collectives() as seen:
        for name, tensor in refit_stream(model):
            gathered = dist.get_world_size() * sum(size for call, size in seen.calls if "all_gather" in call)
            tensors[name], most = tensor.cpu().clone(), max(most, gathered)
            seen.calls.clear()
    return {"tensors": tensors, "most": most}


def save_as(device, kind, folder, out, ep):
    model, experts = sharded(folder, device, ep)
    load_into(model, folder)
    keeper = checkpointer(out, experts, model_repo_id=str(folder), model_save_format=kind, save_consolidated=False)
    keeper.save_model(model, str(out / kind))


def save_lora(folder, out):
    """As docs/fine-tuning.md configures it."""
    import yaml
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    from tests.support.fine_tuning import PEFT

    model, fields = composite(folder), yaml.safe_load(PEFT)["peft"]
    settings = PeftConfig(target_modules=fields["target_modules"], dim=2)
    apply_lora_to_linear_modules(model, settings)
    checkpointer(out, is_peft=True).save_model(model, out, peft_config=settings)


def train_own_class(device, out, steps, opt_in=False, frozen=False, stock=False):
    """Steps 0 and 1 are of text alone, and the save follows them. A run from step 2 loads it. Sound never comes."""
    from torch.distributed.fsdp import fully_shard

    import nemo_automodel_patch
    from nemo_automodel_patch.tools.doctor import toy

    if stock:
        nemo_automodel_patch.revert()
    model = toy.build(sound=True, seed=steps[0]).train()
    model.vision_model.requires_grad_(not frozen)
    if opt_in:
        nemo_automodel_patch.enable_fsdp_vision(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model.language_model.model.layers.values(), model.vision_model, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    keeper = checkpointer(out, save_consolidated=False)
    if steps[0]:
        keeper.load_model(model, str(out / "model"))
        keeper.load_optimizer(optimizer, model, str(out))
    for step in steps:
        torch.manual_seed(2 * step + dist.get_rank())
        images = {"pixel_values": torch.randn(1, 3, 64, 64).bfloat16(), "image_flags": torch.ones(1, 1)}
        ids = torch.cat([toy.prompt([4] if step >= 2 else []), torch.randint(8, 16, (1, 5))], dim=1)
        model(input_ids=ids, **images if step >= 2 else {}).logits.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            keeper.save_model(model, str(out))
            keeper.save_optimizer(optimizer, model, str(out))
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each.data for name, each in model.named_parameters()
    }
