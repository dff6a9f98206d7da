"""Builds AutoModel's Nemotron-H language model, and runs it on embeddings that already hold the media."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from nemo_automodel.components.models.nemotron_omni import model as omni
from nemo_automodel.components.models.nemotron_v3 import layers
from nemo_automodel.components.models.nemotron_v3.model import NemotronHCausalLMOutputWithPast, NemotronHForCausalLM
from torch import Tensor

from ..insertion.packing import describe_documents
from ..insertion.text import IGNORE
from ..readback import upload
from . import experts, logprobs, replay
from .mamba import PortableMamba
from .packing import DocumentAttention, Documents

OPTIONS = (
    "num_nextn_predict_layers",
    "mtp_loss_scaling_factor",
    "mtp_use_repeated_layer",
    "moe_config",
    "moe_overrides",
)
_REFINEMENTS = {layers.NemotronV3Mamba2Mixer: PortableMamba, layers.NemotronV3Attention: DocumentAttention}
if experts.DETACHES_ROUTERS:
    _REFINEMENTS[experts.GroupedExperts] = experts.ExpertsThatTrainRouters


@dataclass
class CompositeOutput(NemotronHCausalLMOutputWithPast):
    """AutoModel's output with `logprobs`, float32 [batch, length]: each token's log-prob, or 0 if it is not scored."""

    logprobs: Tensor | None = None


def build(config: Any, backend: Any, **options: Any) -> Any:
    """Builds the language model with our Mamba and attention. It takes no classes, so they are swapped afterwards."""
    language_model = NemotronHForCausalLM(config, backend=backend, **options)
    for module in language_model.modules():
        if refined := _REFINEMENTS.get(type(module)):
            module.__class__ = refined
    return language_model


class Extras(NamedTuple):
    """A forward's optional inputs. `labels` give per-token log-probs if there is `sampling`, or else only a loss."""

    labels: Tensor | None
    sampling: tuple[float | Tensor, Tensor | None] | None  # the temperature and the mask
    routed_experts: Tensor | None

    def wanted(self, arguments: dict[str, Any], shape: tuple[int, int]) -> dict[str, Tensor]:
        """Returns the tensors that `run_rows` needs copied to the host, for ids of `shape` [batch, length]."""
        found = Documents.wanted(arguments, shape) | (logprobs.wanted(shape, *self.sampling) if self.sampling else {})
        if self.labels is not None:
            found["labels"] = self.labels
        if self.routed_experts is not None:
            found["experts"] = replay.highest_experts(self.routed_experts)
        return found


def run_rows(
    language_model: Any, embeds: Tensor, arguments: dict[str, Any], extras: Extras, host: Mapping[str, np.ndarray]
) -> CompositeOutput:
    """Runs whole rows of `embeds`, [batch, length, width]. `host` holds the copies of `extras.wanted`."""
    shape = (batch, length) = embeds.shape[0], embeds.shape[1]
    documents, (_, sampling, routed_experts) = Documents(host, shape), extras
    targets = documents.targets(host["labels"]) if "labels" in host else None
    arguments = documents.describe(arguments, language_model.backend.attn, embeds.device)
    if isinstance(keep := arguments["logits_to_keep"], Tensor) or keep:
        if targets is not None:
            raise ValueError("`labels` and `return_logprobs` need every position, so `logits_to_keep` must be 0.")
        if documents.packed:
            columns = keep if isinstance(keep, Tensor) else slice(-keep, None)
            arguments["logits_to_keep"] = (
                torch.arange(batch * length, device=embeds.device).view(shape)[:, columns].flatten()
            )
    if documents.packed:
        embeds = embeds.flatten(end_dim=1)[None]

    with ExitStack() as stack:
        if routed_experts is not None:
            stack.enter_context(replay.replaying(language_model.model, routed_experts, host["experts"], shape))
        if sampling is not None and targets is not None:
            wanted = logprobs.tokens_to_score(targets, host, sampling, language_model.config.vocab_size, embeds.device)
            stack.enter_context(logprobs.scoring(language_model.lm_head, wanted))
        futures = _futures(language_model, embeds, documents.starts.tolist())
        flat = language_model(None, *futures, inputs_embeds=embeds, **arguments)

    def rows(tensor: Tensor) -> Tensor:
        return tensor.reshape(batch, -1, tensor.shape[-1]) if documents.packed else tensor

    logits, scores, loss = rows(flat.logits), None, None
    if targets is not None and sampling is not None:
        scores = logits.reshape(shape).float()
        loss = -scores.sum() / max(len(wanted.tokens), 1)
    elif targets is not None:
        following = upload(np.roll(targets, -1), logits.device)
        total = F.cross_entropy(logits.flatten(end_dim=1).float(), following, reduction="sum")
        loss = total / max(int((targets != IGNORE).sum()), 1)
    return CompositeOutput(
        loss=loss,
        logits=logits if scores is None else None,
        logprobs=scores,
        hidden_states=flat.hidden_states and tuple(map(rows, flat.hidden_states)),
        mtp_per_depth_h=flat.mtp_per_depth_h and list(map(rows, flat.mtp_per_depth_h)),
        mtp_loss_scaling_factor=flat.mtp_loss_scaling_factor,
    )


def is_context_parallel(model: Any, arguments: dict[str, Any]) -> bool:
    """True if the sequence is split over ranks. AutoModel 0.5 shows that only on the mixers."""
    mixers = (layer.mixer for layer in model.language_model.model.layers.values())
    return (
        (model.cp_mesh is not None and model.cp_mesh.size() > 1)
        or int(arguments.get("cp_size") or 1) > 1
        or any(getattr(mixer, "cp", None) is not None for mixer in mixers)
    )


def run_shard(language_model: Any, embeds: Tensor, arguments: dict[str, Any], mesh: Any) -> Any:
    """Runs this context-parallel rank's tokens. Given a `mesh`, it first shards `embeds`, which are whole rows.

    AutoModel's sharders have prepared the other arguments for its backbone, so they go through as they are.
    """
    if describe_documents({**arguments, "position_ids": None}, embeds.shape[:-1].numel()):
        if language_model.backend.attn != "te":
            raise ValueError("Under context parallelism, only the attention backend 'te' keeps packed documents apart.")
        arguments["attention_mask"] = None
    if mesh is not None:
        embeds, _, _ = omni.shard_sequence_for_cp_round_robin(mesh, embeds, seq_dim=1)
    shifted = arguments.pop("mtp_per_depth_input_ids", None)  # shifted before they were sharded
    futures = map(language_model.get_input_embeddings(), shifted or ())
    rest = {name: value for name, value in arguments.items() if name not in ("seq_lens", "seq_lens_padded")}
    return language_model(None, *futures, inputs_embeds=embeds, **rest)


def _futures(language_model: Any, embeds: Tensor, starts: list[int]) -> list[Tensor]:
    """Returns, for each depth of the MTP head, the embeddings that many tokens ahead, or zeros past a document."""
    if language_model.mtp is None or not language_model.training:
        return []
    first = upload(starts, embeds.device)
    futures = [embeds]
    for _ in range(language_model.mtp_config.num_layers):
        futures.append(futures[-1].flatten(end_dim=1).index_fill(0, first, 0).roll(-1, 0).view(embeds.shape))
    return futures[1:]
