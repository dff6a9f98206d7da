"""Qwen's 3-D positions, against transformers' own model and vLLM."""

import copy
import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from nemo_automodel_patch import AlignmentError
from tests.support import vision_processors
from tests.support.omni import stock
from tests.support.vision_models import (
    PER_TOKEN,
    TOYS,
    batch_of,
    build,
    media_of,
    module_of,
    qwen35_moe,
    run,
    shared,
    text_of,
)
from tests.support.vision_processors import ID

NAME = "qwen3.5-moe"
ROWS = [[(24, 60)], [], [(50, 20), (32, 32)]]


def positions_used(model, batch):
    """What reaches the language model."""

    class Seen(Exception):
        pass

    def stop(module, args, kwargs):
        raise Seen(kwargs["position_ids"])

    language = getattr(model.model, "language_model", model.model)
    with language.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Seen) as seen:
        model(**batch)
    return seen.value.args[0]


def reference(batch):
    model = transformers.Qwen3_5MoeModel(qwen35_moe())
    return model.get_rope_index(**{key: value for key, value in batch.items() if "pixel" not in key})[0]


@pytest.mark.each_release
def test_log_probs_and_gradients_are_those_of_transformers_model_and_stocks_are_not():
    ours, batch = shared(NAME), batch_of(NAME, *ROWS)
    theirs = transformers.Qwen3_5MoeForConditionalGeneration(qwen35_moe())
    theirs.load_state_dict(ours.state_dict_adapter.to_hf(copy.deepcopy(ours.state_dict())))

    def outcome(model):
        model.zero_grad()
        log_probs = run(model, batch | {"use_cache": False}).log_softmax(-1)[batch["attention_mask"] == 1]
        log_probs[:, 5].sum().backward()
        return log_probs, model.model.visual.patch_embed.proj.weight.grad.clone()

    expected = outcome(theirs)
    torch.testing.assert_close(outcome(ours), expected, atol=1e-4, rtol=1e-4)
    with stock():
        assert (outcome(ours)[0] - expected[0]).abs().max() > 0.01


@pytest.mark.each_release
def test_positions_are_transformers_over_random_sizes_and_either_padding():
    draw = random.Random(0)
    for index in range(20):
        rows = [[(draw.randint(8, 70), draw.randint(8, 70)) for _ in range(images)] for images in (1, 0, 3)]
        batch = batch_of(NAME, *rows)
        if index % 2:
            order = batch["attention_mask"].argsort(dim=1, stable=True)
            batch |= {key: value.gather(1, order) for key, value in text_of(batch).items()}
        assert torch.equal(positions_used(shared(NAME), batch), reference(batch))


@pytest.mark.automodel
def test_a_video_has_transformers_positions_too():
    processor = vision_processors.qwen_processor("Qwen3VLProcessor")
    text = f"a <|vision_start|><|video_pad|><|vision_end|> b {vision_processors.QWEN_IMAGE} c"
    options = {"do_sample_frames": False, "do_rescale": False, "return_tensors": "pt"}
    batch = dict(processor(text=[text], images=[torch.rand(3, 40, 16)], videos=[torch.rand(6, 3, 16, 24)], **options))
    assert batch["video_grid_thw"][0, 0] == 3
    assert torch.equal(positions_used(shared(NAME), batch), reference(batch))


@pytest.mark.each_release
@pytest.mark.parametrize("form", ["attention_mask", "_packed_seq_ids", "cu_seqlens", "seq_lens"])
def test_each_packed_document_has_the_positions_that_it_has_alone(form):
    documents = [batch_of(NAME, row) for row in ROWS]
    lengths = [each["input_ids"].shape[1] for each in documents]
    numbers = torch.repeat_interleave(torch.arange(1, 4), torch.tensor(lengths))[None]
    described = {
        "cu_seqlens": {"cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)])},
        "seq_lens": {"seq_lens": torch.tensor([[*lengths, -1000]])},
    }.get(form, {form: numbers})
    packed = {"input_ids": torch.cat([each["input_ids"] for each in documents], dim=1)} | described
    language = shared(NAME).model
    with mock.patch.object(language, "forward", side_effect=StopIteration) as inner, pytest.raises(StopIteration):
        shared(NAME)(**packed, **media_of(batch_of(NAME, *ROWS)))
    assert torch.equal(inner.call_args.kwargs["position_ids"], torch.cat(list(map(reference, documents)), dim=2))


@pytest.mark.automodel
def test_offsets_that_leave_out_padding_start_no_document():
    batch = batch_of(NAME, *ROWS)
    offsets = torch.tensor([0, *batch["attention_mask"].sum(dim=1).cumsum(0)])
    with mock.patch.object(shared(NAME).model, "forward", side_effect=KeyError) as inner, pytest.raises(KeyError):
        shared(NAME)(**batch, cu_seqlens=offsets)
    assert torch.equal(inner.call_args.kwargs["position_ids"], reference(batch))


@pytest.mark.each_release
def test_a_packed_row_gives_each_documents_own_logits():
    from nemo_automodel.components.datasets.utils import _indexed_mask_to_4d_block_causal

    documents = [batch_of(NAME, row) for row in ROWS]
    packed = {
        key: torch.cat([each[key] for each in documents if key in each], dim=int(key in PER_TOKEN))
        for key in documents[0]
    }
    numbers = torch.cat([each["attention_mask"] * number for number, each in enumerate(documents, 1)], dim=1)
    packed |= {"attention_mask": _indexed_mask_to_4d_block_causal(numbers), "_packed_seq_ids": numbers}
    if hasattr(module_of(NAME), "prepare_gated_delta_packed_metadata"):  # from 0.7 on, the dataset must give these
        packed |= {"packed_token_indices": torch.arange(numbers.numel()), "cu_seqlens": numbers[0].bincount().cumsum(0)}
    alone = torch.cat([run(shared(NAME), each) for each in documents], dim=1)
    torch.testing.assert_close(run(shared(NAME), packed), alone)


@pytest.mark.automodel
def test_a_dummy_image_moves_no_position():
    batch = batch_of(NAME, [(56, 56)], [(24, 60)])
    frame = torch.tensor([ID[word] for word in ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")])
    batch["attention_mask"][0] *= ~torch.isin(batch["input_ids"][0], frame)
    expected = reference(batch | {"image_grid_thw": batch["image_grid_thw"][1:]})
    assert torch.equal(positions_used(shared(NAME), batch), expected)


@pytest.mark.each_release
def test_they_hold_while_multi_token_prediction_trains():
    model, batch = build(NAME, qwen35_moe(mtp_num_hidden_layers=1)).train(), batch_of(NAME, *ROWS)
    assert model.mtp is not None and torch.equal(positions_used(model, batch), reference(batch))
    with stock():
        expected = model(**batch, position_ids=reference(batch)).mtp_per_depth_h[0]
    assert torch.equal(model(**batch).mtp_per_depth_h[0], expected)


def packed_by_automodel(documents):
    """As its recipe packs them when it finds no `get_rope_index`, which 0.5 never does."""
    from nemo_automodel.components.datasets.vlm import collate_fns, neat_packing_vlm

    samples = []
    for document in documents:
        rows = {key: value[0] for key, value in text_of(document).items()}
        samples.append(media_of(document) | rows | {"labels": rows["input_ids"]})
    pack = neat_packing_vlm._build_packed_vlm_sample(samples, 512, 0)
    batch = collate_fns.neat_packed_vlm_collater([pack])
    return {key: value for key, value in batch.items() if key not in ("labels", "n_images_per_sample")}


@pytest.mark.each_release
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl-hf"])
def test_a_pack_that_automodel_numbered_as_text_gives_each_documents_own_logits(name):
    documents = [batch_of(name, row) for row in ROWS]
    for document in documents[::2]:  # as the collator rounds them
        document["pixel_values"] = document["pixel_values"].bfloat16()
    batch, model = packed_by_automodel(documents) | {"use_cache": False}, shared(name)
    with stock():
        alone = torch.cat([run(model, each) for each in documents], dim=1)
        assert (run(model, batch) - alone).abs().max() > 0.01
    torch.testing.assert_close(run(model, batch), alone)
    batch = {key: value for key, value in batch.items() if key not in ("attention_mask", "_packed_seq_ids")}
    torch.testing.assert_close(run(model, batch), alone)  # only the positions now tell the documents apart


@pytest.mark.automodel
def test_positions_that_are_not_the_texts_keep_their_values():
    batch = batch_of(NAME, *ROWS)
    own, dummy = reference(batch) + 7, reference(batch) * (batch["input_ids"] != ID["<|image_pad|>"])
    for given in (own, dummy):  # AutoModel's packing puts all of a dummy image at 0
        assert positions_used(shared(NAME), batch | {"position_ids": given}) is given


def with_video(processor):
    text = "a <|vision_start|><|video_pad|><|vision_end|> b"
    options = {"do_sample_frames": False, "do_rescale": False, "return_tensors": "pt"}
    made = vision_processors.qwen_processor(processor)(text=[text], videos=[torch.rand(4, 3, 16, 24)], **options)
    return dict(made), torch.arange(made["input_ids"].shape[1])[None]


@pytest.mark.automodel
def test_a_video_that_is_numbered_as_text_is_repaired_or_stops():
    batch, as_text = with_video("Qwen3VLProcessor")
    assert torch.equal(positions_used(shared("qwen3.5"), batch | {"position_ids": as_text})[1:], reference(batch))
    batch, as_text = with_video("Qwen2_5_VLProcessor")
    run(shared("qwen2.5-vl"), batch)
    with pytest.raises(AlignmentError, match="frames by their times"):
        run(shared("qwen2.5-vl"), batch | {"position_ids": as_text})


@pytest.mark.automodel
def test_qwen_omni_gets_them_without_an_attention_mask():
    name = "qwen2.5-omni"
    batch = batch_of(name, ROWS[2])
    bare = {key: value for key, value in batch.items() if key != "attention_mask"}
    with stock():
        expected = run(shared(name), batch)
        assert (run(shared(name), bare) - expected).abs().max() > 0.01
    assert torch.equal(run(shared(name), bare), expected)


@pytest.mark.automodel
@pytest.mark.parametrize("name", ["qwen3.5", NAME])
def test_where_they_cannot_be_given_the_job_stops(name, monkeypatch):
    model, batch = build(name), batch_of(name, ROWS[0])
    with monkeypatch.context() as patched:
        patched.setattr(model, "cp_mesh", SimpleNamespace(size=lambda: 2))
        with pytest.raises(AlignmentError, match="holds only a shard"):
            run(model, batch)
    model._vlm_pixel_values_chunks, model._vlm_image_grid_hws_chunks = ([each] for each in media_of(batch).values())
    with pytest.raises(AlignmentError, match="later stages never see the ids") as raised:
        run(model, text_of(batch))
    assert raised.value.code == "text-positions"


@pytest.mark.automodel
def test_generate_stops_if_it_would_go_on_from_the_positions_of_text():
    model, batch = shared("qwen2.5-vl"), batch_of("qwen2.5-vl", ROWS[0])
    model.generate(**batch, max_new_tokens=1)
    del batch["mm_token_type_ids"]
    with pytest.raises(AlignmentError, match="the processor's `mm_token_type_ids`"):
        model.generate(**batch, max_new_tokens=1)


@pytest.mark.automodel
def test_report_mode_counts_positions_and_leaves_them(report_mode):
    batch = batch_of("qwen2.5-vl", ROWS[0])
    flat = batch | {"position_ids": torch.arange(batch["input_ids"].shape[1])[None]}
    run(shared("qwen2.5-vl"), batch)
    assert positions_used(shared("qwen2.5-vl"), flat) is flat["position_ids"]
    assert report_mode == {("repair", "forward", "positions"): 1}


@pytest.mark.each_release
@pytest.mark.parametrize("name", [name for name in TOYS if "qwen" in name and name != NAME])
def test_no_sibling_loses_them_on_stock(name):
    model, batch = shared(name), batch_of(name, *ROWS)
    if "omni" in name:  # 0.7's Qwen2.5-Omni fails on pixels, and the grids decide
        del batch["pixel_values"]
    with stock():
        found = positions_used(model, batch)
    real, expected = batch["attention_mask"] == 1, reference(batch_of(NAME, *ROWS))
    assert torch.equal(found[-3:].long()[:, real], expected[:, real])


@pytest.mark.vllm
def test_positions_are_vllms():
    import numpy as np
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

    from nemo_automodel_patch.integrations.automodel.positions import offsets_of, positions

    batch = TOYS[NAME].process([[vision_processors.picture(*size) for size in [(24, 60), (50, 20), (32, 32)]]])
    ids, grids = batch["input_ids"][0].numpy(), batch["image_grid_thw"]
    slots = np.split(np.flatnonzero(ids == ID["<|image_pad|>"]), (grids.prod(1) // 4).cumsum(0)[:-1].tolist())
    features = [
        SimpleNamespace(
            modality="image",
            mm_position=SimpleNamespace(offset=int(own[0]), length=len(own), is_embed=None),
            data={"image_grid_thw": SimpleNamespace(data=grid)},
        )
        for own, grid in zip(slots, grids, strict=True)
    ]
    expected, _ = Qwen3VLForConditionalGeneration._get_mrope_input_positions(ids.tolist(), features, qwen35_moe())
    pictures = [(own, offsets_of(*(grid[1:] // 2).tolist())) for own, grid in zip(slots, grids, strict=True)]
    assert np.array_equal(positions(pictures, np.ones(len(ids), dtype=bool), np.array([0])), expected)
