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
    assert len(rows) == 10 and rows[0].turns == [("user", "<image> what?")]
    assert notes[0].startswith("1 row could not be used. The first: rows.jsonl, line 51: no such file")


def test_a_file_is_taken_as_it_is_unless_the_recipes_loader_changes_it(tmp_path):
    (tmp_path / "logo.png").write_bytes(logo())
    rows = [{"prompt": "", "image": "logo.png"}]
    assert picked(tmp_path, rows, 1)[0][0].files == [("image", logo())]
    assert picked(tmp_path, rows, 1, loader=GYM)[0][0].files[0][1][25] == 2  # a PNG's colour type: RGB


def test_the_longest_row_comes_first_and_whole(tmp_path):
    rows = [{"prompt": "a", "image": url(32, 32)}, {"prompt": "b" * 3000}, {"prompt": "c" * 30_000}]
    assert picked(tmp_path, rows, 1)[0][0].turns == [("user", "c" * 30_000)]


PICTURE = url(32, 32)
OPENAI = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": "u"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": [{"type": "text", "text": "v"}, {"type": "image_url", "image_url": {"url": PICTURE}}]},
]
SHARED = [("human", "u"), ("gpt", "a"), ("human", "v\n<image>"), ("gpt", "the answer")]
LAYOUTS = {
    "chat": {"rejected": [{"role": "user", "content": "other"}], "messages": OPENAI},
    "a list": OPENAI,
    "turns with other keys": {"messages": [turn | {"image_count": 1} for turn in OPENAI]},
    "a table's cell": {"prompt": json.dumps(OPENAI)},
    "Gym": {"responses_create_params": {"instructions": "s", "input": OPENAI[1:]}},
    "ShareGPT": {"system": "s", "conversations": [{"from": a, "value": b} for a, b in SHARED], "image": PICTURE},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_keeps_its_turns_and_its_images_place(layout, tmp_path):
    (row,), left_out = picked(tmp_path, [LAYOUTS[layout]], 1)
    assert row.turns == [("system", "s"), ("user", "u"), ("assistant", "a"), ("user", "v\n<image>")]
    assert len(row.files) == 1 and not left_out


def test_the_recipes_prompt_file_is_applied_and_tools_are_named(tmp_path):
    rows = [{"prompt": "<image>what?", "image": PICTURE, "tools": [{"name": "zoom"}]}]
    (row,), left_out = picked(tmp_path, rows, 1, template="Think: {} Go.")
    assert row.turns == [("user", "<image>\nThink: what? Go.")] and "tool definitions" in left_out[0]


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
    assert (
        between_logprobs("", (values[0] - values[1]).flatten(), (values[1] - values[2]).flatten()).differs or side == 2
    )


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


def logprob_gap(seed, tokens, fault, size=0.02):
    """Both sides round independently by `size`. `fault` changes the differences in place."""
    theirs, ours = (size * noise(tokens, seed=seed + n) for n in (1, 2))
    fault(differences := theirs - ours)
    return between_logprobs("", differences, ours)


@given(SEEDS, st.sampled_from([4, 64, 384, 3000]))
def test_rounding_and_a_flip_that_only_one_side_has_are_noise(seed, tokens):
    assert not logprob_gap(seed, tokens, lambda differences: differences[0].add_(1.5 * (tokens > 4))).differs


LOGPROB_FAULTS = {
    "one token of 500 far off": lambda differences: differences[::500].add_(12),
    "one token of 500 off by 4": lambda differences: differences[::500].sub_(4),
    "a token in 25 off by 1.9": lambda differences: differences[::25].add_(1.9),
    "every token twice as far off": lambda differences: differences.mul_(2),
}


@pytest.mark.parametrize("fault", LOGPROB_FAULTS)
@given(seed=SEEDS, size=st.sampled_from([1e-4, 0.005, 0.03]))
def test_whatever_doubles_the_error_counts_however_rare_it_is(fault, seed, size):
    assert logprob_gap(seed, 1500, LOGPROB_FAULTS[fault], size).differs


def test_a_flip_in_the_learners_own_run_excuses_nothing():
    rounding = (0.02 * noise(384)).index_fill(0, torch.tensor(0), 30)
    assert between_logprobs("", 0.1 * noise(384, seed=1), rounding).differs


def report_of(gaps, name="row", differences=(), **more):
    engine = {"model": "a", "vllm": "0", "dtype": "float32", "notes": []} | more
    engine["samples"] = [{"row": 0, "tokens": 3, "scored_tokens": 1, "traced_tokens": 3}]
    learner = {"learner": {"model": name, "class": "C", "device": "cpu"}, "gaps": gaps, "notes": [name]}
    learner["differences"] = [{"row": 0, "with_package": [0.0], "without_package": None}]
    return verdict.build([Row(name, [])], engine, learner, {"differences": differences})


PLACES = [("prompt", None), ("media", None), ("encoder", None), ("layer", 2), ("layer", 10), ("head", None)]
PLACES += [("decode", None)]


@given(st.permutations(PLACES), st.sets(st.sampled_from(PLACES)))
def test_the_verdict_is_the_first_place_that_differs_whatever_the_order_of_the_gaps(order, wrong):
    found = report_of([Gap(code, "p", float((code, layer) in wrong), row=0, layer=layer) for code, layer in order])
    first = next((each for each in PLACES if each in wrong), ("agree", None))
    assert (found["verdict"]["code"], found["verdict"]["layer"]) == first


def test_nothing_is_called_agreement_beside_a_differing_file_or_a_part_that_was_not_compared():
    agreeing, unrun = [Gap("decode", "", 0.0)], {"asked": {"not_compared": ["Megatron <b>"]}}
    assert report_of(agreeing, differences=["`x` differs"])["verdict"]["code"] == "checkpoint"
    assert (found := report_of(agreeing, **unrun))["verdict"]["code"] == "partial"
    assert "Not compared: Megatron &lt;b&gt;" in page.render(found) and "they agree" not in page.render(found)
    assert report_of([Gap("decode", "", 1.0)], **unrun)["verdict"]["not_compared"] == ["Megatron <b>"]


def test_users_text_stays_text_on_the_page():
    gaps = [Gap("layer", "Mamba", 1.0, row=0, layer=0, detail="<script>"), Gap("layer", "MLP", 0.0, row=0, layer=1)]
    text = page.render(report_of(gaps, "<script>{layer}\x1b"))
    assert "<script" not in text and "\x1b" not in text and text.count("<circle") == 6
    assert "leaves out 1 row at which stock would stop" in text
