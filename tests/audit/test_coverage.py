"""`audit` never passes what it did not see."""

import csv
import io
import json
import os
import socket
import tarfile
import threading
import time

import pytest

from nemo_automodel_patch.tools.audit import files
from tests.support.audit import chat, codes, lines, responses
from tests.support.media_files import voice_memo
from tests.support.vllm_images import data_url, logo, phone_photo

KNOWN = {"prompt": "?", "image": "small é.png"}
SHOT = {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": "phone.jpg"}}
BESIDE = {
    "three spaces": ({"prompt": "?", "file": "a b c d.jpg"}, "rotated"),
    "spaces under any name": ({"prompt": "?", "scan": "a b c d.jpg"}, "rotated"),
    "forty spaces, deep down": ({"prompt": "?", "meta": {"scan": f"{'a ' * 40}.jpg"}}, "rotated"),
    "spaces in a lost file's name": ({"prompt": "?", "file_name": "Screenshot 2 at 9 AM.png"}, "unreadable"),
    "a sentence": ({"prompt": "?", "hint": "It is like the one in b.jpg"}, None),
    "an answer that is a name": ({"prompt": "?", "reward_model": {"ground_truth": "out.png"}}, "unread"),
    "a tool's arguments": ({"input": [{"type": "function_call", "arguments": {"page": "phone.jpg"}}]}, "unread"),
    "a second column": ({**KNOWN, "meta": {"reference": [data_url(phone_photo())]}}, "unread"),
    "Gym's sound": ({"responses_create_params": {"input": "?", "metadata": {"audio_path": "gone.wav"}}}, "unreadable"),
    "a screenshot": ({"input": [SHOT]}, "rotated"),
    "a part's value": (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "value": "phone.jpg"}]}]},
        "rotated",
    ),
    "a name that is no file": ({**KNOWN, "original": "elsewhere.jpg", "caption": "It is like the one in b.jpg"}, None),
    "a copy of the name": ({**KNOWN, "id": "phone.jpg", "meta": {"from": "https://a.example/small é.png"}}, None),
}


@pytest.mark.parametrize("case", BESIDE)
def test_media_beside_a_known_row_are_read_or_are_a_finding(audit, folder, case):
    for name in ("a b c d.jpg", f"{'a ' * 40}.jpg"):
        (folder / name).write_bytes(phone_photo())
    row, code = BESIDE[case]
    assert [each[2] for each in codes(audit(lines(KNOWN, row), "--json")[1])] == [code] * bool(code)


def test_rows_without_media_and_the_spread_of_lengths_are_always_given(audit):
    content = lines(*[{"prompt": "word" * 10}] * 97, *[{"prompt": "", "image": "big.jpg"}] * 3)
    status, text = audit(content)
    assert status == 0 and "97 rows had no media." in text and "half up to 10, 90% up to 10, 99% up to 3074" in text
    assert audit(content, "--json")[1]["summary"]["prompt_tokens"]["most"] == 3074


def test_media_that_fill_the_context_leave_no_room(audit):
    content = lines(chat("big.jpg", "big.jpg", "big.jpg"))
    report = audit(content, "--json", context=8112)[1]
    assert (1, None, "no-room") in codes(report) and audit(content, context=report["summary"]["context"])[0] == 0


GRADERS = [
    {"verifier_metadata": {"check": {"result": {"path": "/vm/desk/square.png", "dest": "square.png"}}}},
    {"verifier_metadata": {"expected": ["phone.jpg", "https://a.example/gold.png"], "audio_path": "/vm/a.wav"}},
    {"reference_image": "logo.png"},
    {"output_file": "a film.mp4"},
]


@pytest.mark.parametrize("more", GRADERS)
def test_a_graders_files_are_no_finding_and_are_named_as_not_read(audit, more):
    status, report = audit(lines(responses() | more, responses("big.jpg") | more), "--json", "--offline")
    assert (status, report["summary"]["images"], report["datasets"][0]["passed_over"]) == (0, 1, list(more))


def test_a_gym_rows_own_column_is_read_on_request(audit):
    report = audit(lines(responses() | {"screen": "phone.jpg"}), "--json", "--image-column", "screen")[1]
    assert codes(report) == [(1, 0, "rotated")]


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix.endswith("gz") else "w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz", "shard.tgz", "shards/train-0.tar"])
def test_a_webdataset_is_read_whatever_its_later_samples_hold(audit, folder, name):
    plain, files = (folder / "big.jpg").read_bytes(), {}
    for index in range(40):
        files |= {f"./a.b/{index}.jpg": plain, f"./a.b/._{index}.jpg": b"macOS", f"./a.b/{index}.txt": b"What?"}
    files |= {"40.PNG": logo(), "40.json": b'{"question": "<image>?", "url": "https://a.example/1.png"}'}
    files |= {"41.left.jpg": plain, "41.right.jpg": phone_photo(), "42.jpg": plain, "42.json": b"{", "43.webp": b"RIFF"}
    (folder / "shards").mkdir()
    write_tar(folder / name, files)
    report = audit(folder / name.partition("/")[0], "--json")[1]
    assert codes(report) == [(41, 0, "transparent"), (42, 1, "rotated"), (43, None, "bad-row"), (44, 0, "unreadable")]
    assert [report["findings"][0][key] for key in ("id", "prompt")] == ["40", "<image>?"]


def test_a_tar_that_was_cut_off_is_no_pass(audit, folder):
    write_tar(path := folder / "shard.tar", {f"{index}.jpg": (folder / "big.jpg").read_bytes() for index in range(3)})
    path.write_bytes(path.read_bytes()[:-20_000])
    status, message = audit(path)
    assert status == 2 and "cannot be read as a tar" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "separator"), [("a [1].csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
def test_a_table_is_read_as_spreadsheets_save_it(audit, folder, name, separator, encoding):
    with (folder / name).open("w", encoding=encoding, newline="") as file:
        rows = [["id", "image", "prompt"], [7, "phone.jpg", 'NA, or;\n"x"'], [], ["007", "logo.png", "Où, où, où?"]]
        csv.writer(file, delimiter=separator).writerows(rows)
    report = audit(folder / name, "--json")[1]
    assert [(each["id"], each["code"]) for each in report["findings"]] == [(7, "rotated"), ("007", "transparent")]
    assert report["findings"][0]["prompt"] == 'NA, or; "x"'
    assert ("separated by" in str(report["datasets"][0]["quirks"])) == (name == "a.csv")


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ('image,prompt\nbig.jpg,"What?\nphone.jpg,Which?\n', 2, "a quotation mark is never closed"),
        ("image,image\nphone.jpg,big.jpg", 2, "has `image` twice"),
        ("prompt,image\nWhat?,big.jpg\nThis, or that?,phone.jpg", 2, "line 3 has a cell under no header"),
        ("My images,\nprompt,image\nWhat?,big.jpg", 2, "the header must be the first line"),
        ("sep=;\n;prompt;image;;\n0;What?;phone.jpg;;", 1, "Findings in 1 of 1 row"),
        ("", 2, "has no rows"),
    ],
)
def test_an_ambiguous_table_is_no_pass(audit, folder, text, status, words):
    (folder / "rows.csv").write_text(text)
    found = audit(folder / "rows.csv")
    assert found[0] == status and words in found[1]


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_what_is_no_regular_file_is_a_finding_and_is_not_opened(audit, folder, kind):
    os.mkfifo(pipe := folder / "pipe.jpg")
    (folder / "link.jpg").symlink_to(pipe)
    rows = [{"prompt": "?", kind: name} for name in ("pipe.jpg", "link.jpg", pipe.as_uri(), os.devnull, str(folder))]
    found = audit(lines(*rows), "--json")[1]["findings"]
    assert [(each["code"], "not a regular file" in each["detail"]) for each in found] == [("unreadable", True)] * 5


@pytest.mark.parametrize(
    "text", ["ID,Question,Image\nq1,Which?,phone.jpg", "id , question ,image\nq1, Which?, phone.jpg"]
)
def test_a_header_as_people_type_it_still_gives_the_id_and_the_prompt(audit, folder, text):
    (folder / "rows.csv").write_text(text)
    (found,) = audit(folder / "rows.csv", "--json")[1]["findings"]
    assert (found["id"], found["prompt"], found["code"]) == ("q1", "Which?", "rotated")


def test_automodels_list_of_datasets_and_its_recipe_are_read(audit, folder):
    (folder / "train.jsonl").write_text(
        lines({"talk": [{"role": "user", "content": "<image>"}], "files": ["phone.jpg"]})
    )
    listed = {"file_name": "train.jsonl", "media_dir": str(folder), "columns": {"messages": "talk", "images": "files"}}
    (folder / "datasets.json").write_text(json.dumps({"receipts": listed}))
    recipe = {"model": {"pretrained_model_name_or_path": str(folder)}, "dataset": {"path_or_dataset": "datasets.json"}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"dataloader": {"collate_fn": {"max_length": 4096}}}))
    for report in (
        audit(folder / "datasets.json", "--json"),
        audit(None, "--config", folder / "recipe.yaml", "--json"),
    ):
        assert codes(report[1]) == [(1, 0, "rotated")]


def test_several_inputs_keep_their_results_when_one_cannot_be_read(audit, folder):
    (folder / "first.jsonl").write_text(lines(chat("gone.jpg")))
    (folder / "cut.json").write_text(json.dumps([chat("gone.png")] * 40)[:-9])
    words = "--model", folder, "--max-model-len", 8192, "--json", "--drop-list", folder / "drop.jsonl", "--workers", 1
    assert audit(None, folder / "first.jsonl", folder / "cut.json", *words)[0] == 2
    report = json.loads(audit.printed.out)
    assert report["summary"]["rows_by_code"] == {"unreadable": 1} and "cut.json" in report["error"]
    assert (folder / "drop.jsonl").read_text().count("\n") == 1


ROW = json.dumps({"prompt": "Où?", "image": "big.jpg"}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (ROW.encode("latin-1"), "not UTF-8"),
        (ROW.encode("utf-16"), "UTF-16"),
        (f"[{ROW},]", "a comma"),
        (f"[{ROW}, {ROW}]", ""),
    ],
)
def test_what_a_trainers_loader_would_reject_is_said(audit, content, said):
    status, text = audit(content)
    assert status == 0 and said in text and ("may reject it" in text) == bool(said)


def test_a_live_recording_is_measured_by_decoding_it():
    from nemo_automodel_patch.media.sound.sources import header

    assert header(voice_memo("webm", "libopus", 48000, live=True)).samples == pytest.approx(24000, abs=1000)


def test_a_server_that_trickles_meets_a_deadline(audit, monkeypatch):
    def trickle():
        with server.accept()[0] as client, pytest.raises(OSError):
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                client.sendall(b"x")
                time.sleep(0.02)

    monkeypatch.setattr(files, "TIMEOUT", 0.5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=trickle, daemon=True).start()
        report = audit(lines(chat(f"http://127.0.0.1:{server.getsockname()[1]}/a.png")), "--json", "--workers", 1)[1]
    assert codes(report) == [(1, 0, "remote")] and "it sent only" in report["findings"][0]["detail"]


def test_a_huge_prompt_never_reaches_the_tokenizer(audit, folder):
    (folder / "tokenizer.json").write_text("it would fail to load")
    assert codes(audit(lines(KNOWN | {"prompt": "a " * 2**20}), "--json")[1]) == [(1, None, "too-long")]
