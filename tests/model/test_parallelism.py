"""The composite under AutoModel's FSDP, expert parallelism and context-parallel sharding."""

import inspect

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from tests.support import reference
from tests.support.composite import (
    assert_same_gradients,
    backbone_input,
    gradients,
    has_replay,
    load,
    padded,
    pictures,
    prompt,
    random_routes,
    slots,
)
from tests.support.ranks import RanksFailed, on_ranks

pytestmark = [pytest.mark.each_release, pytest.mark.ranks]


@pytest.mark.parametrize("experts_apart", [False, True])
def test_sharded_logprobs_and_gradients_equal_one_process(tmp_path, experts_apart):
    from tests.support.composite_jobs import rl_step

    torch.manual_seed(0)
    images = pictures((64, 96), (32, 64))
    batches = [
        {"input_ids": prompt(slots(images), 45)[None], "seq_lens": torch.tensor([[25, 20]]), **padded(images)},
        {"input_ids": prompt([], 12)[None], "temperature": torch.tensor(0.7)},
    ]
    if has_replay():
        batches = [batch | {"routed_experts": random_routes(batch["input_ids"].shape[1])} for batch in batches]
    folder, out = str(reference.toy_checkpoint("super")), str(tmp_path / "saved")
    ranks = on_ranks(rl_step, folder=folder, batches=batches, experts_apart=experts_apart, out=out)

    model = load().train()
    expected = [model(**batch, return_logprobs=True).logprobs for batch in batches]
    torch.testing.assert_close([scores for scores, _ in ranks], expected, atol=2e-5, rtol=0)
    # FSDP averages over ranks. Experts that are apart get the sum, which AutoModel's recipes scale afterwards.
    total = gradients(model, sum(scores.sum() for scores in expected))
    apart = [name for name in total if experts_apart and ".experts." in name]
    assert_same_gradients(ranks[0][1], {name: value / (1 if name in apart else 2) for name, value in total.items()})
    torch.testing.assert_close(type(model).from_pretrained(out).state_dict(), model.state_dict(), atol=0, rtol=0)


def stock_preparation():
    from nemo_automodel.components.models.nemotron_omni.model import NemotronOmniForConditionalGeneration

    return NemotronOmniForConditionalGeneration.prepare_model_inputs_for_cp


def test_context_parallel_ranks_get_their_share_of_the_inserted_embeddings():
    from tests.support.composite_jobs import context_shard

    model, images = load(), pictures((64, 128), (64, 64))
    batch = {"input_ids": prompt(slots(images), 24)[None], **padded(images)}
    whole = backbone_input(model, **batch)["inputs_embeds"]
    if "batch" not in inspect.signature(stock_preparation()).parameters:  # 0.5 shards what it is handed
        for prepared in (model(_pre_embed_only=True, **batch), model.prepare_model_inputs_for_cp(**batch)):
            assert torch.equal(prepared["inputs_embeds"], whole)
        return
    first, second = on_ranks(context_shard, folder=str(reference.toy_checkpoint("super")), batch=batch)
    torch.testing.assert_close(torch.cat([first[:, :6], second, first[:, 6:]], 1), whole)


def test_packed_context_parallel_ranks_get_their_own_features():
    model, images = load(), pictures((64, 128), (64, 64))
    ids = torch.cat([prompt([8], 16), prompt([4], 16)])
    batch = {"input_ids": ids[None], "qkv_format": "thd", "cu_seqlens": torch.tensor([0, 16, 32]), **padded(images)}
    if "batch" not in inspect.signature(stock_preparation()).parameters or "cp_sharder" in stock_preparation()(
        model, batch
    ):
        pytest.skip("this release does not shard packed ids")
    whole = backbone_input(model, **batch)["inputs_embeds"][0]
    batch |= model.prepare_model_inputs_for_cp(batch)
    model.backend.attn = "te"
    for rank in range(2):
        held = torch.arange(32).view(2, 4, 4)[:, [rank, 3 - rank]].flatten()  # Transformer Engine's partition
        local = batch | {"input_ids": ids[held], "cp_size": 2, "cp_rank": rank}
        assert torch.equal(backbone_input(model, **local)["inputs_embeds"], whole[held])
        with pytest.raises(AlignmentError):
            model(**local | padded(images[::-1]))


def test_a_policy_that_would_round_the_logprobs_is_refused(tmp_path):
    from tests.support.composite_jobs import rl_step

    job = {"folder": str(reference.toy_checkpoint("super")), "batches": [{"input_ids": prompt([], 12)[None]}] * 2}
    with pytest.raises(RanksFailed, match=r"would round the log-probs to torch\.bfloat16"):
        on_ranks(rl_step, **job, experts_apart=False, out=str(tmp_path / "saved"), output_dtype=torch.bfloat16)
