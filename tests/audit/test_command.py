import base64
import contextlib
import gzip
import io
import json
import os
import sys
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.media.image import sources
from nemo_automodel_patch.rollout import ImageSettings
from nemo_automodel_patch.tools.audit import decoding, json_files
from nemo_automodel_patch.tools.audit.files import Files, read_header
from tests.support import audit as support
from tests.support.audit import chat, chunk, codes, lines, png_header, responses
from tests.support.omni import framed
from tests.support.processes import run
from tests.support.vllm_images import awkward_files, data_url, encoded, logo, photo

audit, folder = support.audit, support.folder


def test_it_says_which_rows_why_and_what_context_avoids_it(audit):
    content = lines(chat("small é.png"), chat(*["big.jpg"] * 3), responses("phone.jpg", data_url(logo())))
    status, report = audit(content, "--json")
    assert status == 1
    assert codes(report) == [*((2, index, "resized") for index in range(3)), (3, 0, "rotated"), (3, 1, "transparent")]
    assert (report["findings"][0]["generator_tokens"], report["findings"][0]["learner_tokens"]) == (2700, 3072)
    assert 3 * 2700 <= report["summary"].pop("prompt_tokens")["most"] < 8192
    assert report["summary"] == {
        "rows": 3,
        "without_media": 0,
        "images": 6,
        "rows_with_findings": 2,
        "rows_by_code": {"resized": 1, "rotated": 1, "transparent": 1},
        "context": 9226,
    }
    assert "resized" not in audit(content, "--json", context=9226)[1]["summary"]["rows_by_code"]
    text = audit(content)[1]
    assert "line 2, image 0 (big.jpg): resized: 1536x2048 pixels (height x width) get 2700 tokens in the" in text
    assert "--max-model-len 9226" in text


def test_a_clean_dataset_passes(audit, folder):
    photo(40, 40).convert("RGBA").save(folder / "opaque.png")
    content = lines(
        chat("big.jpg", (folder / "opaque.png").as_uri()), {"messages": [{"role": "user", "content": "Hi"}]}
    )
    status, text = audit(content)
    assert status == 0
    assert text.startswith("No findings in 2 rows with 2 images, at a context of 8192.\n1 row had no media.\n")
    assert audit(content, "--json")[1]["findings"] == []


@pytest.mark.parametrize(
    "row",
    [
        chat("phone.jpg")["messages"],
        {"body": chat("phone.jpg")},
        {"input": responses("phone.jpg")["responses_create_params"]["input"]},
        {"prompt": [{"role": "user", "content": [{"type": "image", "image": "phone.jpg"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}], "images": [{"path": "phone.jpg"}]},
        {"conversations": [{"from": "human", "value": "<image>"}], "image": "phone.jpg"},
        {"messages": json.dumps(chat("phone.jpg")["messages"])},
        responses() | {"response": {"output": [{"output": [{"type": "input_image", "image_url": "phone.jpg"}]}]}},
    ],
)
def test_common_layouts(audit, row):
    assert codes(audit(lines(row), "--json")[1]) == [(1, 0, "rotated")]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode().replace("ù".encode(), b"\xf9"),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "gzip", "latin-1 prose"],
)
def test_ordinary_files(audit, save):
    report = audit(save(lines(chat("small é.png"), " ", chat("phone.jpg"))), "--json")[1]
    assert (codes(report), report["summary"]["rows"]) == ([(3, 0, "rotated")], 2)


def test_a_terminal_gets_progress_beside_clean_json(audit, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert audit(lines(chat("phone.jpg")), "--json")[1]["summary"]["rows"] == 1
    assert "%|" in terminal.getvalue()


def test_accents_in_names(audit, folder):
    assert "another Unicode form" in audit(lines(chat("small e\u0301.png")))[1]
    audit(lines(chat("small é.png")))
    command = [sys.executable, "-m", "nemo_automodel_patch", "audit", "data.jsonl", "--model", ".", "--max-model-len"]
    in_ascii = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "No findings" in run([*command, 8192], cwd=folder, env=in_ascii).stdout


def test_a_path_that_is_not_utf_8_still_finds_its_file(audit, folder):
    (folder / "phone.jpg").rename(folder / os.fsdecode("é.jpg".encode("latin-1")))
    assert codes(audit(lines(chat("é.jpg")).encode("latin-1"), "--json")[1]) == [(1, 0, "rotated")]


def test_a_dump_is_judged_by_its_own_ids(audit):
    def dump(*counts):
        return responses("big.jpg") | {"response": {"output": [{"prompt_token_ids": framed(*counts)}]}}

    report = audit(lines(dump(3072), dump(2700), dump(3072, 5), chat("big.jpg") | {"prompt_token_ids": "x"}), "--json")[
        1
    ]
    assert codes(report) == [(2, 0, "resized"), (3, None, "placeholders"), (4, None, "bad-row")]
    assert report["findings"][0]["context"] is None  # it came from the cache


def test_faults_are_reported_with_their_line_and_stop_nothing(audit, folder, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW", 300_000)
    (folder / "huge.png").write_bytes(png_header(20_000, 20_000))
    (folder / "thin.png").write_bytes(encoded(Image.new("1", (300_000, 8))))
    (folder / "cut.png").write_bytes(encoded(photo(64, 64))[:900])
    faults = {
        "bad-row": ['{"messages": [', "7", {"answer": "?"}, chat(None), "[" * 100_000, "x" * 700_000, [chat()]],
        "unreadable": [chat(name) for name in ("missing.png", "config.json", "cut.png", ".", "a\0b", "x" * 5000)],
        "remote": [chat("s3://bucket/cat.png")],
        "oversized": [chat("huge.png")],
        "refused": [chat("thin.png"), chat(*["small é.png"] * 40)],
        "rotated": [chat("phone.jpg")],
    }
    expected = [code for code, rows in faults.items() for _ in rows]
    report = audit(lines(*(row for rows in faults.values() for row in rows)), "--json")[1]
    first_of_each_line = {line: code for line, _, code in reversed(codes(report))}
    assert first_of_each_line == dict(enumerate(expected, start=1))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "has no rows"),
        ("[]", "has no rows"),
        ("// rows\n" + json.dumps([chat("big.jpg")], indent=2), "neither JSON Lines nor a JSON array"),
        (b"PAR1....", "cannot be read as Parquet"),
        (b"PK\x03\x04....", "ZIP"),
        (gzip.compress(b"{}" * 9999)[:30], "compressed file is damaged"),
        (json.dumps([chat("big.jpg")] * 2)[:-9], "row 1: the file ends before"),
        (json.dumps([chat("big.jpg")] * 2)[:-1], "before its array does"),
        ('[{"image": "big.jpg"}, {image: "big.jpg", "prompt": "What?"}]', "row 1: not valid JSON"),
        ('[{"image": "big.jpg"}] [', "more follows"),
    ],
)
def test_another_kind_of_file_is_refused(audit, content, words):
    status, message = audit(content)
    assert status == 2 and words in message and "data.jsonl" in message


def test_an_images_description_tells_what_each_side_gets(tmp_path):
    files = awkward_files()
    exif = Image.Exif()
    exif[0x0112] = 8
    plain = encoded(photo(30, 50))
    files["late-exif.png"] = plain[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:]
    for name, content in files.items():
        header = read_header(data_url(content), Files((tmp_path,)))
        generator, learner = (
            sources.load(0, content, ImageSettings(color_key=True)),
            np.asarray(Image.open(io.BytesIO(content)).convert("RGB")),
        )
        assert (header.size, header.stored_size) == (generator.shape[:2], learner.shape[:2]), name
        assert (header.orientation != 1 or header.transparent) == (not np.array_equal(generator, learner)), name


@pytest.mark.parametrize("form", [lambda rows: lines(*rows), json.dumps], ids=["lines", "array"])
def test_memory_does_not_grow_with_the_file(folder, monkeypatch, form):
    def peak(rows):
        data = folder / "many.json"
        data.write_text(form([chat("phone.jpg") | {"note": "x" * 10_000}] * rows))
        tracemalloc.start()
        try:
            main(["audit", str(data), "--model", str(folder), "--max-model-len", "8192", "--json", "--workers", "2"])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(decoding, "MOST_ROWS", 16)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        peak(40)  # imports
        assert peak(600) < 3_000_000  # the file has 6 MB


def test_the_page_shows_both_views_and_keeps_text_as_text(audit, folder):
    name = '<b onclick="x">\x1b[2J.png'
    (folder / name).write_bytes(logo())
    text = audit(lines(chat(*["big.jpg"] * 3), chat("phone.jpg", name)), "--html", folder / "report.html")[1]
    assert "\x1b" not in text and "\\x1b[2J" in text

    attributes, parser = [], HTMLParser()
    parser.handle_starttag = lambda _, found: attributes.extend(found)
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert not {"onclick", "href"} & {key for key, _ in attributes}
    urls = [value for key, value in attributes if key == "src"]
    shown = [Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))) for url in urls]
    assert [image.size for image in shown[:2]] == [(360, 480), (480, 360)]  # the worst row comes first
    assert [image.getpixel((0, 0)) for image in shown[2:4]] == [(255, 255, 255), (0, 0, 0)]
    assert [image.width for image in shown[4:]] == [450, 480] * 3


def test_the_page_cannot_replace_the_dataset(audit, folder):
    content = lines(chat("phone.jpg"))
    assert "would overwrite" in audit(content, "--html", folder / "data.jsonl")[1]
    assert (folder / "data.jsonl").read_text() == content
    assert "folder that exists" in audit(content, "--html", folder / "none" / "report.html")[1]


def test_a_checkpoint_that_contradicts_itself(audit, folder):
    (folder / "config.json").write_text(
        json.dumps({"norm_mean": [0.5] * 3, "vision_config": {"min_num_patches": 1024, "max_num_patches": 0}})
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"norm_mean": [0.4] * 3, "max_num_patches": 4096}))
    report = audit(lines(chat("big.jpg")), "--json")[1]
    assert (codes(report), report["summary"]["context"]) == ([(1, 0, "resized"), (1, 0, "normalisation")], None)
