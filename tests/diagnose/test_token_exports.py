"""Prime-RL's token exports, which have a folder for each step and a file for each rank."""

import json

import pytest

from nemo_automodel_patch.cli.main import main
from tests.support import dumps


def exported(dump, folder, ranks=4):
    """Writes a dump of NeMo-RL's as Prime-RL would have, with each prompt's rollouts spread over the ranks."""
    folder.mkdir(parents=True)
    for number, line in enumerate(dump.read_text().splitlines()):
        row = {name: values[0] for name, values in json.loads(line).items() if isinstance(values, list)}
        fields = {"token_ids": row["token_ids"], "loss_mask": list(map(bool, row["token_loss_mask"]))}
        fields |= {"inference_logprobs": row["generation_logprobs"], "trainer_logprobs": row["prev_logprobs"]}
        fields |= {"env_name": "charts", "rl_weights": [None] * len(row["token_ids"])}
        with (folder / f"rank_{number % ranks}.jsonl").open("a") as file:
            print(json.dumps(fields), file=file)
    return folder


@pytest.mark.parametrize("fault", [0, 1.5])
def test_they_get_the_verdict_of_the_same_rollouts_in_a_dump(tmp_path, capsys, fault):
    rollouts = dumps.simulate(0, 0.05, faults=lambda index, has_media: fault * (index == 5))
    dump = dumps.write(tmp_path / "logs", rollouts)
    exported(dump, tmp_path / "run/token_exports/step_12")
    expected, found = dumps.diagnose(capsys, dump), dumps.diagnose(capsys, tmp_path / "run")
    assert found["verdict"]["code"] == expected["verdict"]["code"] == ("some-media-rows" if fault else "healthy")
    assert found["trained"] == pytest.approx(expected["trained"]) and found["status"] == expected["status"]
    assert found["steps"][0]["judged"]["with_media"] == pytest.approx(expected["steps"][0]["judged"]["with_media"])
    assert [step["step"] for step in found["steps"]] == [12] and list(found["by"]["agent"]) == ["charts"]
    assert found["worst"][0]["file"].endswith(".jsonl") and found["worst"][0]["step"] == 12


def test_another_models_tokens_are_left_out_and_damage_is_named(tmp_path, capsys):
    row = {"token_ids": [5, 6, 7, 8], "loss_mask": [False, True, True, True], "rl_weights": [1, 1, 0, 0]}
    row |= {"ref_kl_weights": [0, 0, 1, 0], "inference_logprobs": [0, -1, -1, 0], "trainer_logprobs": [0, -1, -1, -9]}
    (folder := tmp_path / "step_1").mkdir()
    (folder / "rank_0.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row)[:30]}")
    (folder / "rank_1.jsonl").write_text(f"{json.dumps(row)}\n")
    found = dumps.diagnose(capsys, folder)
    assert (found["trained"]["tokens"], found["trained"]["error"]) == (4, 1) and "cut off" in found["notes"][0]

    (folder / "rank_1.jsonl").write_text(json.dumps(row | {"loss_mask": [True]}) + "\n")
    assert main(["diagnose", str(folder)]) == 2 and "rank_1.jsonl, line 1: `loss_mask`" in capsys.readouterr().err
