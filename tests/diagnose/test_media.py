"""Media are found from the ids alone."""

import pytest

from tests.support.dumps import diagnose, prompt, rollout, write

QWEN_TURN = 151_644  # <|im_start|>


def media_tokens(tmp_path, capsys, row, *options):
    return diagnose(capsys, write(tmp_path, [row]), *options)["worst"][0]["media_tokens"]


@pytest.mark.parametrize(
    ("model", "names"),
    [
        *(
            (model, f"vision_start_token_id {kind}_token_id vision_end_token_id")
            for model in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
            for kind in ("image", "video")
        ),
        ("qwen2_5_omni_thinker", "audio_start_token_id audio_token_index audio_end_token_id"),
        ("gemma3", "boi_token_index image_token_index eoi_token_index"),
        ("gemma4", "boi_token_id image_token_id eoi_token_id"),
        ("gemma4", "boi_token_id video_token_id eoi_token_id"),
        ("gemma4", "boa_token_id audio_token_id eoa_token_index"),
    ],
)
def test_the_placeholders_are_those_of_transformers_configs(tmp_path, capsys, model, names):
    from transformers import AutoConfig

    config = AutoConfig.for_model(model)
    frame = [getattr(config, name) for name in names.split()]
    assert media_tokens(tmp_path, capsys, rollout(prompt(4, 9, frame=frame), [0.1])) == [4, 9]


def test_qwens_digits_are_not_nemotrons_image(tmp_path, capsys):
    number = prompt(20)  # 43333333333333333333335
    assert media_tokens(tmp_path, capsys, rollout(number, [0.1])) == [20]
    assert media_tokens(tmp_path, capsys, rollout([QWEN_TURN, *number], [0.1])) == []


def test_a_placeholder_that_is_loose_or_sampled_is_text(tmp_path, capsys):
    row = rollout([1, 18, 1001], [0.1] * 3)
    row.ids[-3:] = [19, 18, 20]
    assert media_tokens(tmp_path, capsys, row) == []


def test_a_long_run_needs_no_frame(tmp_path, capsys):
    assert media_tokens(tmp_path, capsys, rollout([1, *[18] * 256, 1001], [0.1])) == [256]


def test_another_models_placeholder_is_an_option_that_a_note_names(tmp_path, capsys):
    row = rollout([1, 32_000, 32_000, 1001], [0.1])
    assert "--placeholder" in diagnose(capsys, write(tmp_path, [row]))["notes"][0]
    assert media_tokens(tmp_path, capsys, row, "--placeholder", 32_000) == [2]
