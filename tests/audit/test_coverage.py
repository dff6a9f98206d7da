"""`audit` never passes what it did not see."""

import csv
import io
import json
import socket
import tarfile
import threading
import time

import pytest
from PIL import Image, ImageDraw

from nemo_automodel_patch.tools.audit import files
from tests.support.audit import chat, codes, lines, responses
from tests.support.media_files import sound_file, video_file, voice_memo
from tests.support.vllm_images import data_url, phone_photo

KNOWN = {"prompt": "?", "image": "small é.png"}
SHOT = {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": "phone.jpg"}}
BESIDE = {
    "three spaces": ({"prompt": "?", "file": "a b c d.jpg"}, "unread"),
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
    (folder / "a b c d.jpg").write_bytes(phone_photo())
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


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        for name, content in {"0.jpg": phone_photo(), "0.txt": b"What?"}.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("form", ["rows [1].csv", "rows.tsv", "shard.tar", "shards"])
def test_tables_and_webdatasets_are_read(audit, folder, form):
    if "shard" in form:
        (folder / "shards").mkdir()
        write_tar(folder / form if "." in form else folder / form / "train-0.tar")
    else:
        with (folder / form).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter="," if "csv" in form else "\t").writerows(
                [["image", "prompt"], ["phone.jpg", 'NA,\n"x"']]
            )
    assert codes(audit(folder / form, "--json")[1]) == [(1, 0, "rotated")]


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
    (folder / "first.jsonl").write_text(lines(chat("phone.jpg")))
    (folder / "cut.json").write_text(json.dumps([chat("logo.png")] * 40)[:-9])
    words = "--model", folder, "--max-model-len", 8192, "--json", "--drop-list", folder / "drop.jsonl", "--workers", 1
    assert audit(None, folder / "first.jsonl", folder / "cut.json", *words)[0] == 2
    report = json.loads(audit.printed.out)
    assert report["summary"]["rows_by_code"] == {"rotated": 1} and "cut.json" in report["error"]
    assert (folder / "drop.jsonl").read_text().count("\n") == 1


def test_decode_finds_damage_behind_a_header(audit, folder):
    whole = {"a.jpg": (folder / "big.jpg").read_bytes(), "a.webm": video_file(24, "webm")}
    whole["a.flac"] = sound_file("FLAC", 16000, 1, seconds=5)
    config = json.loads((folder / "config.json").read_text()) | {"sound_config": {"num_mel_bins": 128}}
    (folder / "config.json").write_text(json.dumps(config))
    content = lines(
        *({"prompt": "?", kind: name} for kind, name in zip(("image", "video", "audio"), whole, strict=True))
    )
    for share, found in ((1, []), (0.6, [1, 2, 3])):
        for name, file in whole.items():
            (folder / name).write_bytes(file[: int(share * len(file))])
        assert audit(content)[0] == 0
        assert [
            line for line, _, code in codes(audit(content, "--decode", "--json")[1]) if code == "unreadable"
        ] == found


def test_decode_finds_a_drawing_that_the_recipes_loader_erases(audit, folder):
    ImageDraw.Draw(drawing := Image.new("RGBA", (64, 64))).line((0, 0, 60, 60), "black")
    drawing.save(folder / "lines.png")
    (folder / "rows.jsonl").write_text(lines(responses("lines.png"), responses("logo.png")))
    data = {"train": {"dataset_name": "NemoGymDataset", "data_path": "rows.jsonl"}}
    recipe = {"policy": {"model_name": str(folder), "max_total_sequence_length": 8192}, "data": data}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    assert audit(None, "--config", folder / "recipe.yaml")[0] == 0
    assert codes(audit(None, "--config", folder / "recipe.yaml", "--decode", "--json")[1]) == [(1, 0, "erased")]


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
