"""Which columns hold the media, and whether a prompt fits them and the context."""

import base64
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.audit import chat, codes, lines
from tests.support.vllm_images import data_url, phone_photo

ROTATED = [(1, 0, "rotated")]


@pytest.mark.parametrize(
    "cells",
    [
        {"image_path": "phone.jpg"},
        {"image_paths": ["phone.jpg"]},
        {"computer_screenshot": "phone.jpg"},
        {"computer_screenshot": base64.b64encode(phone_photo()).decode()},
        {"imgFile": " phone.jpg "},
        {"Image": "phone.jpg"},
        {"image_1": "phone.jpg", "image_2": None},
        {"images": '["phone.jpg"]'},
        {"images": None, "image_path": "phone.jpg"},
        {"file_name": "phone.jpg"},
        {"observation": data_url(phone_photo())},
        {"metadata": {"image_path": "phone.jpg", "image_size": [480, 640]}},
        {"image": "phone.jpg", "id": "0001.jpg", "image_id": "7", "image_caption": "A cat", "has_image": True},
        {"image_path": "phone.jpg", "image_url": "s3://bucket/original.jpg", "video": None},
        {"image": "phone.jpg", "video": "dQw4-w9_Wg"},
    ],
    ids=lambda cells: "+".join(cells),
)
def test_columns_are_found(audit, cells):
    report = audit(lines({"question": "<image> What?", **cells}), "--json")[1]
    assert (codes(report), report["summary"]["images"]) == (ROTATED, 1)


def test_the_columns_that_were_and_were_not_read_are_named(audit):
    content = lines({"image": "big.jpg", "thumbnail_image": "phone.jpg"})
    (dataset,) = audit(content, "--json")[1]["datasets"]
    assert (dataset["columns"], dataset["passed_over"]) == (["image"], ["thumbnail_image"])
    assert "not read, as copies or a grader's: `thumbnail_image`" in audit.printed.err
    both = audit(content, "--json", "--image-column", "thumbnail_image", "--image-column", "image")[1]
    assert (codes(both), both["summary"]["images"]) == (ROTATED, 2)


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_finding_no_media_is_no_pass(audit, folder, options):
    (folder / "phone").write_bytes(phone_photo())
    content = lines({"prompt": "What?", "state": {"seen": "phone"}})
    status, message = audit(content, *options, "--drop-list", folder / "drop.jsonl")
    assert status == 2 and "--image-column NAME" in message and "`prompt`, `state`" in message
    assert not (folder / "drop.jsonl").exists()
    if options:
        assert json.loads(audit.printed.out) == {"version": 1, "error": message.removeprefix("error: ").strip()}
    else:
        assert not audit.printed.out
    assert codes(audit(content, "--json", "--image-column", "state.seen")[1]) == ROTATED


def test_naming_a_column_ends_the_search(audit):
    assert audit(lines({"image": "big.jpg", "video": "gone.mp4"}), "--image-column", "image")[0] == 0


def test_a_misspelt_column_is_an_error_though_others_have_media(audit):
    status, message = audit(lines(chat("big.jpg")), "--image-column", "imgaes")
    assert status == 2 and "has media in `imgaes`" in message


def test_text_rows_may_stand_among_the_others(audit):
    text = [{"question": "Is <video> a tag?"}, {"image": None, "id": "7.png"}, '{"prompt": "Hi", "image": NaN}']
    assert audit(lines({"image": "big.jpg"}, *text))[0] == 0


def turns(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def parts(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("row", "numbers"),
    [
        ({"prompt": "<image> or <image>?", "images": ["big.jpg"]}, (2, 1)),
        ({"prompt": "<image>", "images": ["big.jpg"] * 2}, (1, 2)),
        ({"prompt": "<image>", "images": []}, (1, 0)),
        ({"conversations": turns("<image>", "Yes", "And <image>?", "No"), "image": "big.jpg"}, (2, 1)),
        ({"messages": parts({"type": "image"}), "images": ["big.jpg"] * 2}, (1, 2)),
        ({"messages": parts({"type": "image", "image": "big.jpg"}, {"type": "text", "text": "<image>" * 2})}, (2, 1)),
        ({"prompt": "Which?", "images": ["big.jpg"] * 2}, None),
        ({"conversations": turns("<image>", "Write <image>.", "Why?", "<image>"), "image": "big.jpg"}, None),
        ({"messages": parts({"type": "image", "image": "big.jpg"}, {"type": "text", "text": "<image>"})}, None),
    ],
)
def test_tags_and_files_must_be_as_many(audit, row, numbers):
    findings = audit(lines(row, {"image": "big.jpg"}), "--json")[1]["findings"]
    assert [each["code"] for each in findings] == ["placeholders"] * bool(numbers)
    assert not numbers or [int(word) for word in findings[0]["detail"].split() if word.isdigit()] == list(numbers)


def test_text_is_counted_with_the_checkpoints_tokenizer(audit, folder):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(10)
    tokenizer.save(str(folder / "tokenizer.json"))
    room = 8192 - 3072 - 2
    content = lines(
        {"prompt": "extraordinarily " * (room - 1), "image": "big.jpg"},
        {"prompt": "a " * room, "image": "big.jpg"},
        {"prompt": "a " * 8192},
        {"conversations": turns("Go on.", "a " * 9000)},
    )
    report = audit(content, "--json")[1]
    assert codes(report) == [(1, None, "no-room"), (2, None, "too-long"), (3, None, "too-long")]
    assert report["findings"][1]["detail"] == f"{room} tokens of text and 3074 of media fill the context of 8192"
    assert audit(content, context=report["summary"]["context"])[0] == 0


def test_without_a_tokenizer_the_length_is_said_to_be_an_estimate(audit):
    status, text = audit(lines({"prompt": "word " * 20_000, "image": "big.jpg"}))
    assert status == 1 and "too-long: about 25000 tokens of text (the checkpoint has no tokenizer.json)" in text


def test_a_finding_names_its_row_and_the_list_names_each_row_once(audit, folder):
    row = {"uid": "a\x1b[2J", "question": "What\n is  this? " * 9, "images": ["phone.jpg", "gone.png", "phone.jpg"]}
    text = audit(lines(chat("big.jpg"), "", row), "--drop-list", folder / "drop.jsonl")[1]
    assert '[id a\\x1b[2J: "What is this? What is this? What is this? What is this? What..."]' in text
    assert json.loads((folder / "drop.jsonl").read_text()) == {
        "version": 1,
        "dataset": str(folder / "data.jsonl"),
        "row": 1,
        "line": 3,
        "id": "a\x1b[2J",
        "codes": ["rotated", "unreadable"],
    }
    assert "would overwrite" in audit(lines(row), "--drop-list", folder / "data.jsonl")[1]
    assert "would overwrite" in audit(lines(row), "--drop-list", folder / "out", "--html", folder / "out")[1]


def test_the_drop_list_holds_only_rows_that_cannot_train(audit, folder):
    trains = [chat("phone.jpg"), chat("logo.png"), chat(*["big.jpg"] * 3), chat("s3://bucket/cat.png")]
    trains += [{"image": "big.jpg", "meta": {"other": "phone.jpg"}}]
    cannot = ["{", chat("gone.png"), chat(*["small é.png"] * 40), {"prompt": "<image>" * 2, "image": "big.jpg"}]
    cannot += [{"prompt": "word " * 20_000}]
    report = audit(lines(*trains, *cannot), "--json", "--drop-list", folder / "drop.jsonl")[1]
    assert report["summary"]["rows_with_findings"] == 10 and "5 other rows with findings" in audit.printed.err
    assert [json.loads(line)["row"] for line in (folder / "drop.jsonl").read_text().splitlines()] == [5, 6, 7, 8, 9]
