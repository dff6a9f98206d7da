"""Small training jobs, run on FSDP ranks and in one process: float32 weights, mixed precision, AdamW."""

import logging
import os
import sys
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import nemo_automodel_patch
from tests.support.omni import SOUND, WORD, count_calls, framed, noise, padded, rows
from tests.support.ranks import Collectives

SIZES = [(64, 64), (32, 96), (96, 64)]

# Steps of microbatches. For each rank: a number of images, "video", "sound", or "all" in one row.
SCHEDULE = (
    [(0, 2)],
    [(1, 3)],
    [(0, 0)],
    [(2, 0), (0, 0)],
    [("video", 1), (0, "sound")],
    [("all", 0)],
    [(0, 2)],
)


@dataclass(frozen=True)
class Job:
    wrapping: str = "dense"  # "moe", "plain"
    frozen: tuple = ()  # attributes of the model
    schedule: tuple = SCHEDULE
    opt_in: str | None = "call"  # "setting"
    checkpoint: str | None = None  # the composite's folder; AutoModel's own class otherwise
    recompute: bool = False
    from_meta: bool = False
    resume_in: str | None = None  # save there after the second step, and go on with a new model
    replicas: int = 1
    compute: torch.dtype = torch.bfloat16
    cache_megabytes: int = 0


def build(job, seed=0):
    if job.checkpoint:
        model = nemo_automodel_patch.NemotronHOmniForCausalLM.from_pretrained(job.checkpoint, dtype=torch.float32)
    else:
        from nemo_automodel_patch.tools.doctor import toy

        model = toy.build(layers="*E-", sound=True, seed=seed).float()
    for name in job.frozen:
        getattr(model, name).requires_grad_(False)
    return model.train()


def microbatch(media, seed, device):
    if media == "video":
        inputs = {"input_ids": rows(framed(4, 4)), "pixel_values_videos": noise(4, 3, 64, 64, seed=seed)}
    elif media == "all":
        inputs = padded(*[(64, 64)] * 3, (32, 96)) | {"num_frames": torch.tensor([3, 1])}
        inputs["input_ids"] = rows(framed(4, 4, 3) + framed(5, token=SOUND))
        inputs["sound_features"] = noise(1, 40, 16, seed=seed)
    elif media == "sound":
        inputs = {"input_ids": rows(framed(5, token=SOUND)), "sound_features": noise(1, 40, 16, seed=seed)}
    elif media:
        inputs = padded(*SIZES[:media]) | {"input_ids": rows(framed(*(h * w // 1024 for h, w in SIZES[:media])))}
        inputs["pixel_values"] *= noise(*inputs["pixel_values"].shape, seed=seed)
    else:
        inputs = {"input_ids": rows([WORD, 40 + seed % 20, WORD, 41])}
    return {name: value.to(device) for name, value in inputs.items()}


def loss_of(model, inputs):
    return model(**inputs).logits.float().log_softmax(-1)[..., WORD].mean().neg()


def optimiser_of(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, weight_decay=0.1)


class OnShards:
    """The same AdamW on each rank's own shards. Stepping DTensors is slow to start, so only resumed jobs do it."""

    def __init__(self, model):
        self.model, self.optimiser = model, None

    def step(self):
        weights = [p for p in self.model.parameters() if p.requires_grad]
        if self.optimiser is None:  # not earlier: FSDP moves the shards in its first forward
            self.shards = torch.nn.ParameterList(local(p).detach() for p in weights)
            self.optimiser = optimiser_of(self.shards)
        for shard, weight in zip(self.shards, weights, strict=True):
            shard.grad = local(weight.grad)
        self.optimiser.step()

    def zero_grad(self):
        self.model.zero_grad()


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def parameters_of(model):
    return {name.replace("_checkpoint_wrapped_module.", ""): p for name, p in model.named_parameters()}


def snapshot(model, of=lambda parameter: parameter):
    """This rank's shard of each parameter, or of `of(parameter)` where that is not None."""
    tensors = {name: of(parameter) for name, parameter in parameters_of(model).items()}
    return {name: local(tensor).detach().cpu().clone() for name, tensor in tensors.items() if tensor is not None}


def with_whole_tensors(ranks, replicas):
    """The results of `train_on_ranks`, with the shards of each replica group's weights and gradients joined.

    Gathering them on the ranks would take many times as many collectives as the training does.
    """

    def joined(own, group, dims):
        assert all(other.keys() == own.keys() for other in group)
        return own | {name: torch.cat([other[name] for other in group], dims[name]) for name in own.keys() & dims}

    results, size = [], len(ranks) // replicas
    for rank, own in enumerate(ranks):
        group, dims = ranks[rank - rank % size :][:size], own["sharded dims"]
        steps = zip(own["gradients"], *(each["gradients"] for each in group), strict=True)
        gradients = [joined(mine, others, dims) for mine, *others in steps]
        weights = joined(own["weights"], [each["weights"] for each in group], dims)
        results.append(own | {"gradients": gradients, "weights": weights})
    return results


def wrap(model, job, device):
    from nemo_automodel.components.distributed.parallelizer import fsdp2_strategy_parallelize
    from nemo_automodel.components.moe.parallelizer import parallelize_model

    shape = job.replicas, dist.get_world_size() // job.replicas, 1, 1
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp_replicate", "dp_shard", "cp", "tp"))
    mesh["dp_shard", "cp"]._flatten("dp_shard_cp")
    policy = MixedPrecisionPolicy(param_dtype=job.compute, reduce_dtype=torch.float32)
    options = {"mp_policy": policy, "activation_checkpointing": job.recompute}
    if job.wrapping == "dense":
        fsdp2_strategy_parallelize(model, mesh, **options)
    elif job.wrapping == "moe":
        parallelize_model(model, mesh, None, dp_axis_names=("dp_shard_cp",), reshard_after_forward=True, **options)
    else:
        tower = model.vision_model
        for unit in (*tower.radio_model.model.blocks, tower, *model.language_model.model.layers.values(), model):
            torch.distributed.fsdp.fully_shard(unit, mesh=mesh["dp_shard"], mp_policy=policy)
    return model


def sharded(job, device, seed=0):
    model = build(job, seed)
    if job.opt_in == "call":
        nemo_automodel_patch.enable_fsdp_vision(model)
    os.environ["NEMO_AUTOMODEL_PATCH_FSDP_VISION"] = str(int(job.opt_in == "setting"))
    os.environ["NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB"] = str(job.cache_megabytes)
    if not job.from_meta:
        return wrap(model.to(device), job, device)
    weights, buffers = model.state_dict(), dict(model.named_buffers())
    wrap(model.to("meta"), job, device).to_empty(device=device)
    set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))
    for name, buffer in model.named_buffers():
        if name in buffers.keys() - weights.keys():
            buffer.copy_(buffers[name])
    return model


def resumed(job, device, model, optimiser):
    # Saved as it stands: `get_state_dict` would invent state for the parameters that have had no gradient yet.
    dcp.save({"model": model.state_dict(), "optimiser": optimiser.state_dict()["state"]}, checkpoint_id=job.resume_in)
    model, layout = sharded(job, device, seed=1), optimiser.state_dict()
    layout["state"] = {i: {k: torch.zeros_like(v) for k, v in state.items()} for i, state in layout["state"].items()}
    dcp.load({"model": model.state_dict(), "optimiser": layout["state"]}, checkpoint_id=job.resume_in)
    optimiser = optimiser_of(model)
    optimiser.load_state_dict(layout)
    return model, optimiser


def train_on_ranks(device, job, log=None):
    model, rank = sharded(job, device), dist.get_rank()
    optimiser, collectives = (optimiser_of if job.resume_in else OnShards)(model), Collectives(log)
    result = {"losses": [], "scores": [], "gradients": []}
    result["tower calls"] = count_calls(model.vision_model.radio_model.model.patch_generator)
    for step, microbatches in enumerate(job.schedule):
        with collectives:
            with torch.no_grad():  # a log-prob pass, with the ranks' media the other way round
                result["scores"].append(loss_of(model, microbatch(microbatches[0][::-1][rank], step, device)).item())
            for index, media in enumerate(microbatches):
                model.set_requires_gradient_sync(index == len(microbatches) - 1)
                loss = loss_of(model, microbatch(media[rank], 10 * step + rank, device))
                loss.backward()
                result["losses"].append(loss.item())
        result["gradients"].append(snapshot(model, lambda parameter: parameter.grad))
        optimiser.step()
        optimiser.zero_grad()
        if job.resume_in and step == 1:
            model, optimiser = resumed(job, device, model, optimiser)
    replicas = [name for name, parameter in model.named_parameters() if not isinstance(parameter, DTensor)]
    result["sharded dims"] = {
        n: p.placements[-1].dim for n, p in parameters_of(model).items() if isinstance(p, DTensor)
    }
    return result | {"weights": snapshot(model), "collectives": collectives.calls, "replicas": replicas}


def train_in_one_process(device, job):
    """The same job with no FSDP: a copy in the compute dtype runs, and the float32 weights take the mean gradient."""
    weights, model = build(job).to(device), build(job).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(job.compute)
    pairs = list(zip(weights.parameters(), model.parameters(), strict=True))
    optimiser, world = optimiser_of(weights), len(job.schedule[0][0])
    losses, scores, gradients = [[] for _ in range(world)], [[] for _ in range(world)], []
    for step, microbatches in enumerate(job.schedule):
        for rank in range(world):
            with torch.no_grad():
                scores[rank].append(loss_of(model, microbatch(microbatches[0][::-1][rank], step, device)).item())
            own = {}
            for media in microbatches:
                loss = loss_of(model, microbatch(media[rank], 10 * step + rank, device))
                if loss.requires_grad:
                    loss.backward()
                losses[rank].append(loss.item())
                for weight, copy in pairs:
                    if copy.grad is not None:
                        own[weight], copy.grad = own.get(weight, 0) + copy.grad.float(), None
            for weight, gradient in own.items():  # summed in FSDP's order: over microbatches, then over ranks
                weight.grad = gradient / world + (0 if weight.grad is None else weight.grad)
        gradients.append(snapshot(weights, lambda parameter: parameter.grad))
        optimiser.step()
        optimiser.zero_grad()
        for weight, copy in pairs:
            copy.data.copy_(weight)
    return {"losses": losses, "scores": scores, "gradients": gradients, "weights": snapshot(weights)}


def train_stock(device, job, log=None):
    nemo_automodel_patch.revert()
    return train_on_ranks(device, job, log)


def units(model):
    """Everything that a wrapping decides: which modules are units, and how each parameter is laid out."""
    layouts = [(name, str(getattr(parameter, "placements", None))) for name, parameter in model.named_parameters()]
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)], layouts


def wrap_stock_and_patched(device, job, other_model):
    """How a model that has not opted in is wrapped, with the patch and without, and what is logged."""

    def model():
        if not other_model:
            return build(job)
        from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision, text = CLIPVisionConfig(image_size=32, **sizes), LlamaConfig(vocab_size=64, **sizes)
        return LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text))

    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("nemo_automodel_patch").addHandler(handler)
    os.environ["NEMO_AUTOMODEL_PATCH_FSDP_VISION"] = str(int(other_model))
    patched = units(wrap(model().to(device), job, device))
    nemo_automodel_patch.revert()
    return {"patched": patched, "stock": units(wrap(model().to(device), job, device)), "logged": logged}


def gathered_in_a_forward(device, job):
    """How many values the third forward gathers, and how many the language model has."""
    model, inputs = sharded(job, device), microbatch(1, 0, device)
    for _ in range(2):
        loss_of(model, inputs).backward()
    with Collectives() as collectives:
        loss_of(model, inputs)
    language = sum(parameter.numel() for parameter in model.language_model.parameters())
    return sum(size for name, size in collectives.calls if "gather" in name), language


def misuse(device, how):
    job = Job("plain", frozen=("vision_model",) if how == "unfreeze" else ())
    if how == "no root":
        nemo_automodel_patch.enable_fsdp_vision(model := build(job).bfloat16().to(device))
        torch.distributed.fsdp.fully_shard(model.vision_model)
    elif how == "too late":
        nemo_automodel_patch.enable_fsdp_vision(model := sharded(Job(opt_in=None), device))
    else:
        model = sharded(job, device).requires_grad_(True)
    loss_of(model, microbatch(0, 0, device))


def without_the_wrapping_patch(device, job, when):
    """Shards and runs a model after the installer of fsdp-vision has failed. Returns the refusal."""
    from nemo_automodel_patch.errors import UnsupportedUpstreamError

    nemo_automodel_patch.revert()
    with mock.patch.dict(sys.modules, {"nemo_automodel_patch.fsdp.wrapping": None}):
        assert nemo_automodel_patch.apply()["fsdp-vision"].state == "failed"
    try:
        model = sharded(job, device)
        if when == "run":
            loss_of(model, microbatch(1, 0, device))
    except UnsupportedUpstreamError as error:
        return str(error)
    return "it ran"


def context_parallel(device):
    """Logits and gradients of this rank's shard, with the patch and without, through AutoModel's own sharding."""
    from nemo_automodel_patch.tools.doctor import toy
    from tests.support.omni import logits_and_gradients, stock

    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("cp",))
    # Ring attention has no CPU kernel. The tower's attention runs in both cases, and the ring must leave it alone.
    model = toy.build(layers="*-E" if device.type == "cuda" else "-E").to(device)

    def run():
        batch = microbatch(3, 0, device)
        batch["labels"] = batch["input_ids"].clone()
        if hasattr(model, "cp_mesh"):
            model.cp_mesh = mesh
            context, batch, _ = model.prepare_model_inputs_for_cp(batch)["cp_sharder"].shard_batch(mesh, None, batch)
        else:
            from nemo_automodel.components.distributed.cp_utils import make_cp_batch_and_ctx

            labels = batch.pop("labels")
            with torch.no_grad():
                batch = model(**batch, _pre_embed_only=True) | {"labels": labels}
            context, batch = make_cp_batch_and_ctx(mesh, batch)
        with context():
            del batch["labels"]
            return {name: tensor.cpu() for name, tensor in logits_and_gradients(model, **batch).items()}

    with stock():
        expected = run()
    return run(), expected
