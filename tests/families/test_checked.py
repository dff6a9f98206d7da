"""Each checked family on its real class: misfits raise with their cause, and healthy batches keep stock's bits."""

import random
import re

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError
from tests.support.device_reads import DeviceReads
from tests.support.omni import stock
from tests.support.vision_models import TOYS, batch_of, media_of, patch_of, run, shared, text_of
from tests.support.vision_processors import ID

pytestmark = [pytest.mark.each_release, pytest.mark.parametrize("name", TOYS)]

SMALL, LARGE = (16, 16), (24, 60)


def cause_of(name, batch):
    with pytest.raises(AlignmentError) as raised:
        run(shared(name), batch)
    return raised.value.code


def outcome(name, batch):
    """The logits and all gradients."""
    model = shared(name)
    model.zero_grad()
    logits = run(model, batch)
    logits.square().sum().backward()
    return [logits, *(each.grad.clone() for each in model.parameters() if each.grad is not None)]


def skip_if_stock_takes_no_image(name):
    if name == "qwen2.5-omni" and pytest.importorskip("transformers").__version__.startswith("5.18"):
        with pytest.raises(AttributeError, match="'tuple' object has no attribute 'to'"):
            run(shared(name), batch_of(name, [SMALL]))
        pytest.skip("with this transformers, AutoModel's own forward fails on any image")


def test_excess_and_shortfall_raise(name):
    small, large = batch_of(name, [SMALL]), batch_of(name, [LARGE])
    tiled = name == "llama-nemotron-vl"
    more, fewer = text_of(small) | media_of(large), text_of(large) | media_of(small)
    assert cause_of(name, more) == ("placeholders-missing" if tiled else "resized")
    assert cause_of(name, fewer) == "resized"


def test_an_image_too_many_or_too_few_raises(name):
    one, two = batch_of(name, [SMALL]), batch_of(name, [SMALL], [SMALL])
    assert cause_of(name, text_of(one) | media_of(two)) == "placeholders-missing"
    assert cause_of(name, text_of(two) | media_of(one)) == "media-missing"


def test_traded_sizes_raise_and_stock_is_silent(name):
    traded = text_of(batch_of(name, [SMALL], [LARGE])) | media_of(batch_of(name, [LARGE], [SMALL]))
    if name == "llama-nemotron-vl":  # tiles are all alike, so only their counts can show it
        traded["num_patches_list"] = [len(batch_of(name, [size])["pixel_values"]) for size in (LARGE, SMALL)]
    if name != "qwen3.5-moe" and "qwen" in name:  # or stock may stumble over them while it computes positions
        traded["position_ids"] = torch.arange(traded["input_ids"].shape[1]).expand(3, 2, -1)
    assert cause_of(name, traded) == "reordered"
    skip_if_stock_takes_no_image(name)
    with stock():
        assert run(shared(name), traded).isfinite().all()


def test_missing_pixels_raise_and_stock_is_silent(name):
    lost = text_of(batch_of(name, [LARGE]))
    if "omni" in name:
        lost["position_ids"] = torch.arange(lost["input_ids"].shape[1]).expand(3, 1, -1)
    assert cause_of(name, lost) == "media-missing"
    with stock():
        assert run(shared(name), lost).isfinite().all()


def test_an_image_cut_at_any_token_raises(name):
    whole = batch_of(name, [(24, 32)])
    slots = (whole["input_ids"][0] == ID[TOYS[name].placeholder]).nonzero().flatten().tolist()
    for end in range(slots[0] + 2, slots[-1] + 1):
        cut = {key: value[:, :end] for key, value in text_of(whole).items()} | media_of(whole)
        if (cut["input_ids"] == ID[TOYS[name].placeholder]).sum() > 1:  # Kimi K2.5 would expand a single one
            assert cause_of(name, cut) == "truncated", end


def test_healthy_batches_give_stocks_logits_and_gradients(name, warnings):
    skip_if_stock_takes_no_image(name)
    draw = random.Random(name)
    shapes = [[1], [0], [2, 0, 1], [1, 1]]
    batches = [
        batch_of(name, *[[(draw.randint(8, 70), draw.randint(8, 70)) for _ in range(images)] for images in shape])
        for shape in shapes
    ]
    for batch in batches if name == "qwen3.5-moe" else ():  # its own are wrong on stock
        described = {key: value for key, value in batch.items() if key != "pixel_values"}
        batch["position_ids"] = shared(name).model.get_rope_index(**described)[0]
    with stock():
        expected = [outcome(name, batch) for batch in batches]
    for batch, wanted in zip(batches, expected, strict=True):
        found = outcome(name, batch)
        assert len(found) == len(wanted) > 5 and all(map(torch.equal, found, wanted))
    status = nemo_automodel_patch.status()[patch_of(name).name]
    assert (status.state, status.detail, warnings()) == ("live", "", "")


def test_the_device_is_read_once(name):
    skip_if_stock_takes_no_image(name)
    model, batch = shared(name), batch_of(name, [SMALL], [LARGE])
    with DeviceReads(only="nemo_automodel_patch") as reads:
        run(model, batch)
    assert reads.calls == ["cpu"]


def test_report_mode_counts_a_misfit_and_gives_stocks_result(name, report_mode):
    skip_if_stock_takes_no_image(name)
    traded = text_of(batch_of(name, [SMALL, LARGE])) | media_of(batch_of(name, [LARGE, SMALL]))
    if name == "llama-nemotron-vl":  # its tiles are all alike, so it cannot tell that two images traded places
        traded = text_of(batch_of(name, [SMALL])) | media_of(batch_of(name, [LARGE]))
    shared(name)  # built by the patched loader
    if name.endswith("-omni"):  # stock fails on this batch by itself
        with stock(), pytest.raises((ValueError, RuntimeError)) as own:
            outcome(name, traded)
        with pytest.raises(own.type, match=re.escape(str(own.value))):
            outcome(name, traded)
    else:
        with stock():
            expected = outcome(name, traded)
        torch.testing.assert_close(outcome(name, traded), expected, rtol=0, atol=0)
    assert any(verb == "refuse" for verb, _, _ in report_mode)


@pytest.mark.parametrize("fault", ["lost", "shifted"])
def test_token_types_that_misplace_an_image_raise_unless_the_result_is_right(name, fault, monkeypatch):
    model, batch = shared(name), batch_of(name, [LARGE])
    if "mm_token_type_ids" not in batch:
        pytest.skip("its processor gives no types")
    if "gemma" in name:
        monkeypatch.setattr(model.config.text_config, "use_bidirectional_attention", "vision")
    expected, types = run(model, batch), batch.pop("mm_token_type_ids")
    batch |= {"mm_token_type_ids": types.roll(1, 1)} if fault == "shifted" else {}
    if name == "qwen3.5-moe":  # its positions come from the ids
        assert torch.equal(run(model, batch), expected)
    elif (name, fault) == ("qwen3-vl-moe", "lost"):  # it fails by itself
        with pytest.raises(TypeError):
            run(model, batch)
    else:
        with pytest.raises(AlignmentError, match="`mm_token_type_ids` is"):
            run(model, batch)
    if "qwen" in name and name != "qwen3.5-moe" and fault == "shifted":
        with stock():
            assert not torch.allclose(run(model, batch), expected)


@pytest.mark.parametrize("axes", [(), (3,), (4,)], ids=["one axis", "three equal axes", "four equal axes"])
def test_positions_that_number_an_image_as_text_are_computed_again(name, axes, warnings):
    if "qwen" not in name:
        pytest.skip("its images have no positions of their own")
    skip_if_stock_takes_no_image(name)
    batch = batch_of(name, [LARGE], [SMALL, LARGE])
    flat = batch | {"position_ids": torch.arange(batch["input_ids"].shape[1]).expand(*axes, 2, -1)}
    real = batch["attention_mask"] == 1
    expected = run(shared(name), batch)[real]
    assert torch.equal(run(shared(name), flat)[real], expected) and not warnings()
    with stock():
        assert not torch.allclose(run(shared(name), flat)[real], expected, atol=1e-3)


def test_generate_with_a_negative_prompt_runs_as_on_stock(name):
    if name != "gemma4":
        pytest.skip("one family shows it")
    batch = batch_of(name, [SMALL])
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "guidance_scale": 1.5,
        "negative_prompt_ids": batch["input_ids"],
    }
    with stock():
        expected = shared(name).generate(**batch, **options)
    assert torch.equal(shared(name).generate(**batch, **options), expected)
