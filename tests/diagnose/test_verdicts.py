"""Verdicts on simulated runs of real length and noise. tests/test_end_to_end.py has those on a model's own."""

import math

import pytest

from nemo_automodel_patch.logprobs.verdict import FAULTS as FAULT_CODES
from tests.support.dumps import NOISY, QUIET, diagnose, joined, prompt, rollout, simulate, write

FAULTS = {
    "healthy": lambda index, has_media: 0,
    "some-media-rows": lambda index, has_media: 1.5 * (index == 5),
    "all-media-rows": lambda index, has_media: 0.8 * has_media,
    "everything": lambda index, has_media: 0.8,
}


def verdict(tmp_path, capsys, *steps, options=()):
    for number, rows in enumerate(steps, 1):
        write(tmp_path, rows, number)
    found = diagnose(capsys, tmp_path, *options)
    assert found["status"] == {"healthy": 0, "too-little-evidence": 3, "above-the-limit": 3}.get(
        found["verdict"]["code"], 1
    )
    return found["verdict"]["code"], found


@pytest.mark.parametrize("noise", [QUIET, NOISY])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_at_both_ends_of_healthy_noise(tmp_path, capsys, fault, noise):
    code, found = verdict(tmp_path, capsys, *(simulate(seed, noise, faults=FAULTS[fault]) for seed in (0, 1)))
    is_above = fault == "healthy" and found["trained"]["error"] > 1.06
    assert code == ("above-the-limit" if is_above else fault)
    if fault == "healthy":
        assert found["trained"]["error"] == pytest.approx(1.03 if noise == QUIET else 1.06, abs=0.006)
    if fault == "some-media-rows":
        assert {row["index"] // 8 for row in found["worst"]} == {5}


def test_half_of_the_media_being_wrong_is_not_the_encoder(tmp_path, capsys):
    assert verdict(tmp_path, capsys, simulate(2, NOISY, faults=lambda index, _: index % 2))[0] == "some-media-rows"


def test_lone_tokens_that_blow_up_nemo_rls_error_are_named_and_blamed_on_nothing(tmp_path, capsys):
    rows = simulate(3, NOISY)
    for row in rows[::20]:
        row.learner[-1] -= 12
    code, found = verdict(tmp_path, capsys, rows)
    assert (
        code == "above-the-limit" and found["trained"]["error"] > 10 and "13 lone tokens" in found["verdict"]["reason"]
    )


def spoiled(rows, by, every, which):
    for row in (row for number, row in enumerate(rows) if which(number // 8, 18 in row.ids)):
        for position in range(row.sampled.index(1), len(row.ids), every):
            row.learner[position] -= by
    return rows


RARE = {
    "all-media-rows": lambda prompt, has_media: has_media,
    "some-media-rows": lambda prompt, has_media: has_media and prompt % 3 == 0,
    "everything": lambda prompt, has_media: True,
}


@pytest.mark.parametrize(("by", "every"), [(12, 333), (math.nan, 10**6)], ids=["12 nats", "one NaN a row"])
@pytest.mark.parametrize("fault", RARE)
def test_rare_large_errors_enter_the_verdict(tmp_path, capsys, fault, by, every):
    code, found = verdict(tmp_path, capsys, spoiled(simulate(9, QUIET, length=600), by, every, RARE[fault]))
    assert code == fault and found["trained"]["typical_error"] < 1.04
    assert found["steps"][0]["judged"]["with_media"]["share_of_large_errors"] > 2e-4


@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_called_healthy_above_the_limit(tmp_path, capsys, seed):
    code, found = verdict(tmp_path, capsys, simulate(seed, 0.15 + 0.015 * seed))
    assert (code == "healthy") == (found["trained"]["error"] <= 1.06) == (found["steps"][0]["verdict"] == "healthy")


def test_tokens_that_top_p_left_out_are_named_as_the_cause(tmp_path, capsys):
    rows = simulate(10, QUIET)
    for row in rows:
        row.learner[:] = [0.0 if sampled < -4 else own for sampled, own in zip(row.generator, row.learner, strict=True)]
    code, found = verdict(tmp_path, capsys, rows)
    assert code == "top-p" and "top-p or top-k" in found["notes"][0] and found["trained"]["error"] > 1.5


def test_a_short_answer_that_all_rollouts_share_counts_once(tmp_path, capsys):
    unlucky = [rollout(prompt(64), [-4.0, 0.0])] * 16
    assert verdict(tmp_path, capsys, simulate(4, QUIET) + unlucky)[0] == "healthy"


def test_rows_that_were_masked_for_their_error_still_tell(tmp_path, capsys):
    rows = simulate(5, QUIET, faults=FAULTS["some-media-rows"])
    rows[40:48] = [row._replace(weight=0.0) for row in rows[40:48]]
    code, found = verdict(tmp_path, capsys, rows)
    assert code == "some-media-rows" and "Masking kept" in found["verdict"]["reason"]
    assert found["trained"]["error"] < 1.04


def test_wrong_rows_that_are_as_common_without_media_are_not_blamed_on_them(tmp_path, capsys):
    rows = simulate(6, QUIET, faults=lambda index, _: 1.5 * (index in (4, 5)))
    assert verdict(tmp_path, capsys, rows)[0] == "everything"


def test_healthy_steps_do_not_hide_a_late_fault(tmp_path, capsys):
    steps = [simulate(7, QUIET, length=30)] * 11 + [simulate(8, QUIET, faults=lambda *_: 1.5, length=30)]
    code, found = verdict(tmp_path, capsys, *steps)
    assert code == "everything" and found["trained"]["typical_error"] < 1.06
    assert "1 of 12 dumps" in found["verdict"]["reason"] and "step12" in found["verdict"]["reason"]


def test_a_healthy_first_step_does_not_make_the_rest_look_like_some_wrong_rows(tmp_path, capsys):
    later = simulate(1, QUIET, faults=lambda _, has_media: 2 * has_media, length=40)
    assert verdict(tmp_path, capsys, simulate(0, QUIET, length=40), later)[0] == "all-media-rows"


def test_one_unlucky_step_among_many_is_no_fault(tmp_path, capsys):
    def step(error):
        return [rollout(prompt(words=[1000 + index]), [error] * 25) for index in range(4)]

    assert verdict(tmp_path, capsys, step(0.11))[0] == "everything"
    assert verdict(tmp_path, capsys, step(0.11), *[step(0.04)] * 50)[0] == "healthy"


def test_only_text_that_could_be_off_clears_the_language_model(tmp_path, capsys):
    off = simulate(9, QUIET, faults=FAULTS["everything"], text_every=0, prompts=16, length=60)
    assert verdict(tmp_path, capsys, off)[0] == "encoder-or-everything"

    certain = rollout(prompt(), [0.0] * 50)
    certain = certain._replace(generator=[0.0] * len(certain.ids), learner=[-1e-6] * len(certain.ids))
    assert verdict(tmp_path, capsys, off + [certain] * 16)[0] == "encoder-or-everything"

    first_turn = rollout(prompt(), [0.01] * 20)  # sampled before the row's first image
    assert verdict(tmp_path, capsys, [joined(first_turn, row) for row in off])[0] == "all-media-rows"


def test_a_few_rows_are_too_little(tmp_path, capsys):
    assert verdict(tmp_path, capsys, simulate(0, QUIET)[8:11])[0] == "too-little-evidence"
    assert verdict(tmp_path, capsys, simulate(0, QUIET)[:10])[0] == "too-little-evidence"  # two have media


def test_a_model_with_less_noise_can_be_held_to_less(tmp_path, capsys):
    assert verdict(tmp_path, capsys, simulate(0, NOISY), options=["--healthy-error", 1.02])[0] == "everything"


def test_media_are_judged_against_the_runs_own_text(tmp_path, capsys):
    rows = simulate(11, 0.028, faults=lambda _, has_media: 0.15 * has_media, spikes=0)
    code, found = verdict(tmp_path, capsys, rows)
    errors = [found["by"]["media"][name]["error"] for name in ("with media", "without media")]
    assert code == "all-media-rows" and errors == pytest.approx([1.039, 1.009], abs=0.003)

    alone = [row for row in rows if 18 in row.ids]
    code, found = verdict(tmp_path, capsys, alone)
    assert code == "too-little-evidence" and found["verdict"]["headline"] == "cannot tell"
    assert verdict(tmp_path, capsys, alone, options=["--healthy-error", 1.05])[0] == "healthy"


def test_a_jump_far_below_the_limit_points_to_the_refit(tmp_path, capsys):
    steps = [simulate(seed, 0.02, faults=lambda *_, seed=seed: 0.1 * (seed == 2), length=30) for seed in range(4)]
    code, found = verdict(tmp_path, capsys, *steps)
    assert code == "everything" and found["steps"][2]["trained"]["error"] < 1.04
    assert "step3" in found["verdict"]["reason"] and "refit" in found["verdict"]["reason"]


@pytest.mark.parametrize("length", [3, 30])
@pytest.mark.parametrize("seed", range(3))
def test_twice_the_runs_noise_is_never_healthy_and_its_noise_is_never_a_fault(tmp_path, capsys, seed, length):
    def step(number, fault):
        return simulate(100 + 2 * seed + number, 0.02, faults=fault, length=length, spikes=0)

    first = step(0, lambda *_: 0)
    assert verdict(tmp_path, capsys, first, step(1, lambda *_: 0))[0] not in FAULT_CODES
    doubled = []
    for fault in (lambda *_: 0.065, lambda _, has_media: 0.065 * has_media, lambda index, _: 0.25 * (index % 8 == 1)):
        code, found = verdict(tmp_path, capsys, first, step(1, fault))
        before, after = (each["with_media"]["error"] - 1 for each in found["steps"])
        if after >= 2 * before:
            doubled.append(code)
    assert len(doubled) >= 2 and "healthy" not in doubled


def test_the_tokens_that_carry_the_error_are_named(tmp_path, capsys):
    rows = simulate(12, QUIET, length=40)
    for row in rows:
        row.ids[-1], row.learner[-1] = 11, row.learner[-1] - 3  # as if the template ended a turn otherwise
    code, found = verdict(tmp_path, capsys, rows)
    assert code in FAULT_CODES and next(iter(found["by"]["token"])) == "11"
    assert (
        "The turns' last token has" in found["verdict"]["reason"] and "The token 11 has" in found["verdict"]["reason"]
    )


def test_stale_weights_show_in_four_prompts_however_unevenly_they_hit(tmp_path, capsys):
    def step(*errors):
        return [rollout(prompt(8, words=[row // 4]), [errors[row // 4]] * 32) for row in range(16)]

    # The mean `abs(d)` of each prompt in a whole NeMo-RL job, before and after a refit that came too early.
    steps = step(0.007, 0.019, 0.007, 0.007), step(0.52, 0.43, 0.044, 0.055), step(0.18, 0.066, 0.004, 0.38)
    _, found = verdict(tmp_path, capsys, *steps)
    assert [each["verdict"] for each in found["steps"][1:]] == ["encoder-or-everything"] * 2
    assert "refit" in found["verdict"]["reason"]


def test_a_lone_token_in_the_only_prompt_of_text_is_no_fault(tmp_path, capsys):
    def step(first):
        return [rollout(prompt(), [first] + [0.005] * 24)] * 8

    assert verdict(tmp_path, capsys, step(0.005), step(0.9))[0] not in FAULT_CODES


def test_steps_that_are_high_by_chance_do_not_add_up_to_a_fault(tmp_path, capsys):
    def step(*errors):
        return [rollout(prompt(words=[1000 + row]), [error] * 25) for row, error in enumerate(errors)]

    steps = [*[step(0.005, 0.005, 0.005, 0.005)] * 3, step(0.005, 0.01, 0.018, 0.019)] * 60
    assert verdict(tmp_path, capsys, *steps)[0] not in FAULT_CODES
