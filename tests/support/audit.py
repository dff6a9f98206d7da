"""Rows, files and fixtures for the audit's tests."""

import json
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image

from nemo_automodel_patch.cli.main import main
from tests.support.vllm_images import logo, phone_photo, photo


def chat(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "Où?"}, *parts]}]}


def responses(*urls):
    parts = [{"type": "input_image", "image_url": url} for url in urls]
    return {"responses_create_params": {"input": [{"role": "user", "content": parts}]}}


def lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_header(height, width):
    start = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + start + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


def codes(report):
    return [(finding["line"], finding["image"], finding["code"]) for finding in report["findings"]]


@pytest.fixture
def folder(tmp_path):
    """A checkpoint with the released limits, and a few images."""
    config = {"vision_config": {"args": {"min_num_patches": 1024, "max_num_patches": 13312}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    Image.new("RGB", (2048, 1536), "teal").save(tmp_path / "big.jpg")
    photo(48, 64).save(tmp_path / "small é.png")
    (tmp_path / "phone.jpg").write_bytes(phone_photo())
    (tmp_path / "logo.png").write_bytes(logo())
    return tmp_path


@pytest.fixture
def audit(folder, capsys):
    """Audits a path, or a file with the given content; with neither, only the options count.

    Gives the exit status, and the report or the error.
    """

    def command(content, *options, context=8192):
        data = content if isinstance(content, Path) else folder / "data.jsonl"
        if isinstance(content, str | bytes):
            data.write_bytes(content.encode() if isinstance(content, str) else content)
        given = [] if content is None else [data, "--model", folder, "--max-model-len", context]
        capsys.readouterr()
        status = main(["audit", *map(str, [*given, *options])])
        command.printed = printed = capsys.readouterr()
        return status, printed.err if status == 2 else json.loads(printed.out) if "--json" in options else printed.out

    return command
