"""Every file is decoded by default, and once."""

import base64
import io
import json
import os
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from nemo_automodel_patch.tools.audit import decoding
from tests.support.audit import chat, codes, lines, responses
from tests.support.media_files import sound_file, video_file
from tests.support.vllm_images import data_url, encoded, logo, page, photo


@pytest.mark.parametrize("options", [(), ("--decode",)])
def test_damage_behind_a_header_is_found(audit, folder, options):
    whole = {"image": ("a.jpg", (folder / "big.jpg").read_bytes()), "video": ("a.webm", video_file(24, "webm"))}
    whole["audio"] = "a.flac", sound_file("FLAC", 16000, 1, seconds=5)
    config = json.loads((folder / "config.json").read_text()) | {"sound_config": {"num_mel_bins": 128}}
    (folder / "config.json").write_text(json.dumps(config))
    frame = {"type": "input_image", "image_url": "a.jpg", "_is_video_frame": True}
    content = lines(*({"prompt": "?", kind: name} for kind, (name, _) in whole.items()), {"input": [frame]})
    for share, found in ((1, []), (0.6, [1, 2, 3, 4])):
        for name, file in whole.values():
            (folder / name).write_bytes(file[: int(share * len(file))])
        report = audit(content, "--json", *options)[1]
        assert [(line, code) for line, _, code in codes(report)] == [(line, "unreadable") for line in found]


def damaged_files(number):
    chance, picture = random.Random(0), photo(100, 150)
    whole = [encoded(picture, kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP")]
    whole += [encoded(picture, "JPEG", progressive=True), encoded(picture.convert("CMYK"), "JPEG")]
    for _ in range(number):
        file = chance.choice(whole)
        at = chance.randrange(len(file) // 4, len(file))
        marker = bytes([255, chance.randrange(0xC0, 256)])
        yield chance.choice([file[:at], file[:at].ljust(len(file), b"\0"), file[:at] + marker + file[at + 2 :]])


def test_a_file_is_unreadable_exactly_where_a_trainers_pillow_fails(audit):
    def fails(file):
        try:
            Image.open(io.BytesIO(file)).convert("RGB")
        except Exception:
            return True
        return False

    files = list(damaged_files(300))
    expected = [line for line, file in enumerate(files, start=1) if fails(file)]
    report = audit(lines(*(chat(data_url(file)) for file in files)), "--json")[1]
    assert [line for line, _, code in codes(report) if code == "unreadable"] == expected and 50 < len(expected) < 250


def drawing(ink, underneath=(0, 0, 0, 0), filled=0):
    """A diagram with one red label. `filled` of its 12 boxes have a colour."""
    draw = ImageDraw.Draw(image := Image.new("RGBA", (640, 480), underneath))
    for index in range(12):
        left, top = 25 + 150 * (index % 4), 45 + 140 * (index // 4)
        draw.rectangle((left, top, left + 110, top + 90), "teal" if index < filled else None, ink, width=2)
    draw.text((20, 10), "Figure 1", "red", font_size=20)
    return image


def scan(scale, dtype=np.uint16, offset=0):
    return Image.fromarray((np.asarray(page(300, 400).convert("L"), float) * scale + offset).astype(dtype))


def losses(audit, folder, images, *options):
    for name, image in images.items():
        image.save(folder / name)
    report = audit(lines(*map(responses, images)), "--json", *options)[1]
    return {each["source"]: each["code"] for each in report["findings"] if "erased" in each["code"]}


def test_a_drawing_that_turns_blank_is_found(audit, folder):
    images = {"black.png": drawing("black"), "grey.png": drawing("black").convert("LA")}
    images |= {"palette.png": drawing("black").quantize(16), "half.png": drawing("black", filled=6)}
    images |= {"white.png": drawing("white"), "plot.png": drawing("black", (255, 255, 255, 0))}
    images |= {"filled.png": drawing("black", filled=12), "sign.png": Image.open(io.BytesIO(logo()))}
    (folder / "recipe.yaml").write_text("policy: {model_name: .}\ndata: {train: {dataset_name: NemoGymDataset}}")
    assert losses(audit, folder, images, "--config", folder / "recipe.yaml") == {
        **dict.fromkeys(("black.png", "grey.png", "palette.png"), "erased"),
        "half.png": "partly-erased",
    }
    del images["palette.png"]  # whether vLLM sees its transparency depends on Pillow's release
    assert losses(audit, folder, images) == {"white.png": "erased"}  # vLLM lays it over white


def test_a_scan_of_more_than_8_bits_that_turns_blank_is_found(audit, folder):
    blank = {"16.png": scan(200, offset=3000), "16.tif": scan(200, offset=3000), "32.tif": scan(9, np.int32, 300)}
    blank |= {"big-endian.tif": scan(200, ">u2", 3000), "float.tif": scan(1 / 255, np.float32)}
    blank |= {"negative.tif": scan(2, np.int32, -1000)}
    assert all(np.ptp(image.convert("RGB")) <= 1 for image in blank.values())
    legible = {"low.png": scan(1), "bytes.tif": scan(1, np.float32)}
    legible["two-level.png"] = Image.fromarray((np.asarray(scan(1)) > 128).astype(np.uint16) * 65535)
    assert losses(audit, folder, blank | legible) == dict.fromkeys(blank, "erased")


@pytest.mark.parametrize("workers", [1, 3])
def test_each_distinct_file_is_decoded_once_across_workers_and_datasets(audit, folder, monkeypatch, workers):
    def read(source, *more, real=decoding.read_header):
        with (folder / "decoded").open("a") as log:
            print(os.getpid(), hash(source), file=log)
        return real(source, *more)

    files = [encoded(photo(16, 16, seed)) for seed in range(30)]
    for index, file in enumerate(files[:20]):
        (folder / f"{index}.png").write_bytes(file)
    sources = [f"{index}.png" for index in range(21)] + [base64.b64encode(file).decode() for file in files[20:]]
    content = lines(*({"images": random.Random(seed).choices(sources, k=2)} for seed in range(600)))
    (folder / "more.jsonl").write_text(content)
    (folder / "data.jsonl").write_text(content)
    monkeypatch.setattr(decoding, "read_header", read)
    words = "--model", folder, "--max-model-len", 8192, "--workers", workers, "--json"
    report = audit(None, folder / "data.jsonl", folder / "more.jsonl", *words)[1]
    processes, decoded = zip(*map(str.split, (folder / "decoded").read_text().splitlines()), strict=True)
    assert len(decoded) == len(set(decoded)) == len(sources) and (str(os.getpid()) in processes) == (workers == 1)
    assert len(report["findings"]) == 2 * content.count('"20.png"')
