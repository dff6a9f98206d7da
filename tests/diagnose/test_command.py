"""The command, on dumps as jobs leave them."""

import gzip
import json
import math
import re
import tracemalloc
from html.parser import HTMLParser

import pytest

from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.logprobs import evidence
from tests.support.dumps import diagnose, prompt, rollout, write
from tests.support.processes import run_python
from tests.support.vllm_images import photo

ROWS = [rollout(prompt(8, words=[1000 + index]), [0.001 * index] * 20) for index in range(8)]


def refusal(capsys, *arguments):
    assert main(["diagnose", *map(str, arguments)]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    return printed.err


def test_it_ends_with_the_verdict_and_needs_no_torch(tmp_path):
    done = run_python(f"""
        import sys
        from nemo_automodel_patch.cli.main import main
        assert main(["diagnose", "{write(tmp_path, ROWS)}", "--html", "{tmp_path}/page.html"]) == 0
        assert "torch" not in sys.modules
    """)
    assert re.search(r"\nVerdict: healthy.\n(.+\n){1,2}Next: .*\n$", done.stdout)


def test_a_file_is_read_up_to_a_cut_anywhere(tmp_path, capsys):
    path = write(tmp_path, ROWS[:2])
    whole = path.read_bytes()
    second = whole.index(b"\n") + 1
    for end in [*range(second + 1, len(whole) - 1, 37), len(whole) - 2]:
        path.write_bytes(whole[:end])
        found = diagnose(capsys, path)
        assert found["rows"] == 1 and found["notes"] == [f"{path} is cut off after 1 whole row."]
    path.write_bytes(whole + bytes(100))
    assert diagnose(capsys, path)["rows"] == 2


def test_a_last_row_that_is_whole_but_damaged_is_not_called_cut(tmp_path, capsys):
    path = write(tmp_path, ROWS)
    path.write_text(path.read_text().rstrip() + ",\n")
    assert "line 8: not a row" in refusal(capsys, path)


def test_an_empty_last_dump_is_a_note_and_nothing_else_is_an_error(tmp_path, capsys):
    write(tmp_path, ROWS)
    (empty := tmp_path / "train_data_step2.jsonl").touch()
    assert diagnose(capsys, tmp_path)["notes"] == [f"{empty} is empty."]
    assert "no row to read" in refusal(capsys, empty)


def test_a_byte_order_mark_and_windows_lines_change_nothing(tmp_path, capsys):
    path = write(tmp_path, ROWS)
    clean = diagnose(capsys, path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert diagnose(capsys, path) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prev_logprobs": [[0.0]]}, "`prev_logprobs` has 1 values"),
        ({"prev_logprobs": [["high"]]}, "`prev_logprobs` must hold numbers"),
        ({"token_loss_mask": [[1], [1]]}, "`token_loss_mask` must hold the numbers of one rollout"),
        ({"token_loss_mask": None}, "`token_loss_mask` must hold the numbers of one rollout"),
        ('{"content": [["distilled"]], "input_lengths": [4], "idx": 1}', "distillation"),
        ('{"token_ids": [[1, 2', "not a row of JSON Lines"),
        ({"token_ids": [[-1] * 32]}, "`token_ids` must be from 0"),
        ("[1]", "JSON object"),
    ],
)
def test_damage_before_the_end_is_refused_with_its_line(tmp_path, capsys, change, message):
    path = write(tmp_path, ROWS)
    lines = path.read_text().splitlines()
    lines[1] = change if isinstance(change, str) else json.dumps(json.loads(lines[1]) | change)
    path.write_text("\n".join(lines))
    error = refusal(capsys, path)
    assert f"{path}, line 2: " in error and message in error


def test_a_line_of_3_gib_is_refused_without_being_read(tmp_path, capsys):
    with write(tmp_path, ROWS).open("ab") as file:
        file.truncate(3 << 30)
    assert "a line of over 512 MiB" in refusal(capsys, tmp_path)


def test_paths_that_cannot_work_are_refused(tmp_path, capsys):
    assert "should_log_nemo_gym_responses" in refusal(capsys, tmp_path)
    assert "missing.jsonl" in refusal(capsys, tmp_path / "missing.jsonl")
    first, second = write(tmp_path, ROWS), write(tmp_path, ROWS, 2)
    assert "would overwrite" in refusal(capsys, "--html", first, second)  # as `--html *.jsonl` expands
    assert "folder that exists" in refusal(capsys, first, "--html", tmp_path / "no" / "page.html")


def test_log_probs_that_nemo_rl_never_computed_are_no_evidence(tmp_path, capsys):
    zeroed = [row._replace(learner=[0.0] * len(row.ids)) for row in ROWS]
    found = diagnose(capsys, write(tmp_path, zeroed))
    assert (found["status"], found["worst"]) == (3, []) and "force_on_policy_ratio" in found["notes"][0]
    found = diagnose(capsys, write(tmp_path, ROWS + [row._replace(weight=0.0) for row in zeroed]))
    assert (found["status"], found["masked_rows"], found["worst_masked"]) == (0, 8, [])


def test_a_dump_without_ids_or_content_is_measured(tmp_path, capsys):
    found = diagnose(capsys, write(tmp_path, ROWS, without=["token_ids", "content"]))
    assert found["trained"]["tokens"] == 160 and "no `token_ids` in 8 rows" in found["notes"][0]


@pytest.mark.parametrize("value", [math.nan, -math.inf, -9999.0])
def test_a_log_prob_beyond_measure_heads_the_list_and_leaves_the_json_valid(tmp_path, capsys, value):
    found = diagnose(capsys, write(tmp_path, [*ROWS, rollout(prompt(), [0, value])]), "--html", tmp_path / "page.html")
    assert found["worst"][0]["index"] == 8 and 1e30 < found["trained"]["error"] < math.inf
    assert any("no number" in note for note in found["notes"]) != math.isfinite(value)


def test_text_from_a_dump_stays_text(tmp_path, capsys):
    text = '<script>alert(1)</script><img src="x"> \x1b[2J \ud800 猫'
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": f"<image><image>{text}"}]
    path = write(tmp_path, [rollout(prompt(4), [0.1], content=parts)] * 2, agent_ref=[{"name": text}, {"name": "b"}])
    path = path.rename(tmp_path / "<b>.jsonl")
    assert diagnose(capsys, path)["worst"][0]["text"] == f"<image>{text} an answer"
    main(["diagnose", str(path), "--html", str(tmp_path / "page.html")])
    assert "\x1b" not in capsys.readouterr().out

    tags, words, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.extend([tag, *dict(attributes)]), words.append
    page.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "svg" in tags and not {"script", "img", "src", "href"} & set(tags)
    assert "<b>.jsonl" in words and any("<script>alert(1)</script>" in each and "猫" in each for each in words)


def test_memory_does_not_grow_with_the_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(evidence, "_WINDOW", 16)
    peaks = []
    for copies in (1, 8, 64):  # the first pays for the imports
        path = write(tmp_path, ROWS * copies)
        tracemalloc.start()
        assert diagnose(capsys, path)["trained"]["rows"] == 8 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_the_worst_rows_files_are_named_and_shown_where_they_exist(tmp_path, capsys):
    photo(48, 64).save(file := tmp_path / "<b>.png")
    parts = [{"type": "image", "image": each} for each in (str(file), "gone.png", "<PIL.Image.Image at 0x1>")]
    write(tmp_path, [rollout(prompt(8, 8, 8), [2.0] * 4, content=[*parts, {"type": "text", "text": "What?"}])])
    found = diagnose(capsys, tmp_path, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert found["worst"][0]["media"] == [str(file), "gone.png"]
    assert page.count("<img") == 1 and "<b>.png" not in page and "gone.png" in page


def test_a_gzipped_dump_is_read_up_to_its_cut_and_parquet_is_named(tmp_path, capsys):
    plain = write(tmp_path, [rollout(prompt(8), [0.01] * 20)] * 300, step=2)
    expected, packed = diagnose(capsys, tmp_path)["trained"], gzip.compress(plain.read_bytes())
    plain.rename(zipped := tmp_path / f"{plain.name}.gz").write_bytes(packed)
    (tmp_path / "train_data_parquet/step-3").mkdir(parents=True)
    found = diagnose(capsys, tmp_path)
    assert found["trained"] == expected and "as Parquet, which are not read" in found["notes"][-1]
    zipped.write_bytes(packed[:-200])
    assert "is cut off after" in diagnose(capsys, tmp_path)["notes"][0]
    zipped.unlink()
    assert main(["diagnose", str(tmp_path)]) == 2 and "train_data_parquet" in capsys.readouterr().err
