"""The pure parts of `parity`: which rows it takes, how it measures a gap, and how it words the verdict."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch.tools.audit.dataset import Dataset
from nemo_automodel_patch.tools.audit.loaders import GYM
from nemo_automodel_patch.tools.parity import page, picking, verdict
from nemo_automodel_patch.tools.parity.gaps import Gap, between, between_logprobs, between_routes
from nemo_automodel_patch.tools.parity.trace import Row
from tests.support.vllm_images import data_url, logo, phone_photo, url

SEEDS = st.integers(0, 2**16)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def picked(tmp_path, rows, wanted, **options):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return picking.unlike([picking.candidates(Dataset(str(path), **options), {}, True)], wanted, only_images=False)


def test_each_kind_of_row_comes_once_before_any_comes_twice_and_bad_rows_are_named(tmp_path):
    rare = [[data_url(logo())], [data_url(phone_photo())], [url(32, 32)] * 2, []]
    images = [*[[url(32, 32)]] * 50, ["gone.png"], *rare]
    rows, notes = picked(tmp_path, [{"prompt": "<image> what?", "images": each} for each in images], 5)
    assert {row.name for row in rows[:5]} == {f"rows.jsonl, line {number}" for number in (1, 52, 53, 54, 55)}
    assert len(rows) == 10 and rows[0].text == "what?"
    assert notes[0].startswith("1 row could not be used. The first: rows.jsonl, line 51: no such file")


def test_a_file_is_taken_as_it_is_unless_the_recipes_loader_changes_it(tmp_path):
    (tmp_path / "logo.png").write_bytes(logo())
    rows = [{"prompt": "", "image": "logo.png"}]
    assert picked(tmp_path, rows, 1)[0][0].files == [("image", logo())]
    assert picked(tmp_path, rows, 1, loader=GYM)[0][0].files[0][1][25] == 2  # a PNG's colour type: RGB


def rounded_twice(exact, seed):
    """Two computations in bfloat16 that round independently."""
    return [(exact * (1 + 2**-8 * noise(*exact.shape, seed=seed + n))).bfloat16() for n in (1, 2)]


@given(SEEDS, st.floats(-12, 12))
def test_rounding_is_noise_at_any_scale_and_a_fault_in_one_token_of_a_thousand_is_not(seed, scale):
    exact = noise(1000, 32, seed=seed) * 2**scale
    exact[0] *= 1000  # as a first token's activations are
    theirs, ours = rounded_twice(exact, seed)
    assert not Gap("layer", "", *between(theirs, [ours, exact])).differs
    theirs[1 + seed % 999] *= 1.3
    assert Gap("layer", "", *between(theirs, [ours, exact])).differs


@pytest.mark.parametrize("side", range(3))
def test_values_that_are_no_numbers_never_agree(side):
    values = [noise(4, 8) for _ in range(3)]
    values[side][0, 0] = torch.nan
    values[0][1] += 1  # the float32 run only measures the noise
    assert Gap("layer", "", *between(values[0], values[1:])).differs
    assert Gap(
        "decode", "", *between_logprobs(values[0].flatten(), values[1].flatten(), [v.flatten() for v in values[1:]])
    ).differs


@given(SEEDS)
def test_a_flip_at_a_near_tie_is_noise_and_a_rounded_bias_is_not(seed):
    def router(logits, bias):
        return (logits.float().sigmoid() + bias).topk(22).indices, logits.float().sigmoid(), bias

    def gap(logits, bias):
        experts, scores, _ = router(logits, bias)
        return experts, Gap("layer", "", *between_routes(experts, scores.gather(1, experts), ours))

    exact, bias = noise(64, 512, seed=seed), 40 + 0.1 * noise(512, seed=seed + 3)
    theirs, own = rounded_twice(exact, seed)
    ours = [router(own, bias), router(exact, bias)]
    experts, healthy = gap(theirs, bias)
    assert (experts.sort().values != ours[0][0].sort().values).any() and not healthy.differs
    assert gap(theirs, bias.bfloat16().float())[1].differs


def test_a_few_flipped_tokens_are_noise_and_one_that_is_far_off_is_not():
    exact = noise(100)
    theirs, ours = (each.float() for each in rounded_twice(exact, 0))
    theirs[:4] += 0.6
    assert not Gap("decode", "", *between_logprobs(theirs, ours, [ours, exact])).differs
    assert Gap("decode", "", *between_logprobs(theirs, exact, [exact])).differs  # float32 has no flips
    theirs[5] += 9
    assert Gap("decode", "", *between_logprobs(theirs, ours, [ours, exact])).differs


def report_of(gaps, name="row"):
    engine = {"model": "a", "vllm": "0", "dtype": "float32", "notes": []}
    engine["samples"] = [{"row": 0, "tokens": 3, "scored_tokens": 1, "traced_tokens": 3}]
    learner = {"learner": {"model": name, "class": "C", "device": "cpu"}, "gaps": gaps, "notes": [name]}
    learner["differences"] = [{"row": 0, "with_package": [0.0], "without_package": None}]
    return verdict.build([Row(name, "")], engine, learner, [])


PLACES = [("prompt", None), ("media", None), ("encoder", None), ("layer", 2), ("layer", 10), ("head", None)]
PLACES += [("decode", None)]


@given(st.permutations(PLACES), st.sets(st.sampled_from(PLACES)))
def test_the_verdict_is_the_first_place_that_differs_whatever_the_order_of_the_gaps(order, wrong):
    found = report_of([Gap(code, "p", float((code, layer) in wrong), row=0, layer=layer) for code, layer in order])
    first = next((each for each in PLACES if each in wrong), ("agree", None))
    assert (found["verdict"]["code"], found["verdict"]["layer"]) == first


def test_users_text_stays_text_on_the_page():
    gaps = [Gap("layer", "Mamba", 1.0, row=0, layer=0, detail="<script>"), Gap("layer", "MLP", 0.0, row=0, layer=1)]
    text = page.render(report_of(gaps, "<script>{layer}\x1b"))
    assert "<script" not in text and "\x1b" not in text and text.count("<circle") == 6
    assert "leaves out 1 row at which stock would stop" in text
