"""Context parallelism in one process. test_torch_fsdp.py has it on real ranks."""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from tests.support.device_reads import DeviceReads
from tests.support.omni import IMAGE, SOUND, WORD, embeddings, framed, noise, padded, rows, sound_as_in_vllm, stock

pytestmark = pytest.mark.each_release

RANKS = 2


@pytest.fixture
def pre_embedding(omni):
    if "pixel_values" not in inspect.signature(omni.prepare_model_inputs_for_cp).parameters:
        pytest.skip("only AutoModel 0.5 embeds before it shards")
    return {
        "method": lambda **inputs: omni.prepare_model_inputs_for_cp(**inputs)["inputs_embeds"],
        "thin wrapper": omni.prepare_inputs_embeds_for_cp,
        "forward": lambda **inputs: omni(**inputs, _pre_embed_only=True)["inputs_embeds"],
    }


@pytest.mark.parametrize("way", ["method", "thin wrapper", "forward"])
def test_the_second_copy_of_the_insertion_is_strict_too(pre_embedding, way):
    embed, images = pre_embedding[way], padded((64, 64), (32, 64))
    with stock():
        expected = embed(input_ids=rows(framed(4, 2)), **images)
        cut = embed(input_ids=rows(framed(2, 2)), **images)[rows(framed(2, 2)) == IMAGE]
    assert torch.equal(cut, expected[0, 2:6]), "stock fills both runs from the first image"
    assert torch.equal(embed(input_ids=rows(framed(4, 2)), **images), expected)
    with pytest.raises(AlignmentError):
        embed(input_ids=rows(framed(2, 2)), **images)


@pytest.fixture
def shard(omni, monkeypatch):
    """Shards a packed batch with AutoModel's own code. Transformer Engine needs a GPU, so PyTorch partitions."""
    if not hasattr(omni, "_select_local_media_features"):
        pytest.skip("packed context parallelism came with AutoModel 0.7")
    from nemo_automodel.components.distributed.context_parallel.utils import make_cp_batch_for_te
    from torch.distributed.tensor.experimental._context_parallel._load_balancer import _PerDocumentHeadTailLoadBalancer

    def partition(cu_seqlens, tokens, ranks, rank):
        balancer = _PerDocumentHeadTailLoadBalancer([cu_seqlens.diff().tolist()], ranks, "cpu")
        return balancer._generate_indices()[0].chunk(ranks)[rank]

    monkeypatch.setitem(sys.modules, "transformer_engine_torch", SimpleNamespace(thd_get_partitioned_indices=partition))

    def make(documents, media, rank):
        lengths = torch.tensor([[len(document) for document in documents]])
        documents = [document + [0] * (-len(document) % (2 * RANKS)) for document in documents]
        ids = torch.tensor([[token for document in documents for token in document]])
        batch = {"input_ids": ids, "labels": ids, "position_ids": torch.zeros_like(ids), "qkv_format": "thd", **media}
        batch |= {"seq_lens": lengths, "seq_lens_padded": torch.tensor([list(map(len, documents))])}
        batch |= omni.prepare_model_inputs_for_cp(batch)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda group=None: rank)
        return make_cp_batch_for_te(SimpleNamespace(size=lambda: RANKS, get_group=lambda: None), batch)

    omni.eval()
    yield make
    omni.train()


DOCUMENTS = [framed(16, 3), [WORD] * 5, framed(6) + framed(5, token=SOUND)]
MEDIA = padded((128, 128), (32, 96), (64, 96)) | {"sound_features": noise(1, 40, 16)}


@pytest.mark.parametrize("rank", range(RANKS))
def test_packed_shards_get_stocks_features(omni, shard, rank):
    with stock(), sound_as_in_vllm(omni):
        stocks_batch = shard(DOCUMENTS, MEDIA, rank)
        expected, expected_arguments = embeddings(omni, **stocks_batch)
    found, arguments = embeddings(omni, **shard(DOCUMENTS, MEDIA, rank))
    assert torch.equal(found, expected)
    assert arguments.keys() == expected_arguments.keys()
    with pytest.raises(AlignmentError):  # without the whole batch's ids, a shard must not pass for the batch
        omni(**stocks_batch)


def test_a_packed_shard_is_read_once(omni, shard):
    batch = shard([framed(16)], padded((128, 128)), 0)
    with DeviceReads() as reads:
        embeddings(omni, **batch)
    assert len(reads.calls) == 1


@pytest.mark.parametrize("rank", range(RANKS))
def test_every_rank_refuses_excess_features(omni, shard, rank):
    with stock():
        assert embeddings(omni, **shard([framed(4)], padded((128, 128)), rank))[0].isfinite().all()
    with pytest.raises(AlignmentError, match=r"4 placeholders at 2\.\.5"):
        omni(**shard([framed(4)], padded((128, 128)), rank))


def test_a_loose_placeholder_in_a_packed_shard_is_text(omni, shard):
    found, _ = embeddings(omni, **shard([framed(4), [IMAGE] * 4], padded((64, 64)), 0))
    assert torch.equal(found[-2:], omni.get_input_embeddings()(torch.tensor([IMAGE] * 2)))


def test_a_partition_that_we_do_not_know_is_refused(omni, shard):
    batch = shard(DOCUMENTS, MEDIA, 0) | {"cp_rank": 1}
    with pytest.raises(UnsupportedUpstreamError, match="rank 1 does not hold"):
        omni(**batch)
