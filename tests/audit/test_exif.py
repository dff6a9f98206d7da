"""Damaged EXIF blocks, as vLLM and transformers really read them."""

import io
import random

import numpy as np
import pytest
from PIL import Image

from tests.support.audit import chat, codes, lines
from tests.support.vllm_images import data_url, encoded, photo


def damaged_files(number):
    exif, chance = Image.Exif(), random.Random(0)
    exif.update({0x010F: "Maker", 0x0112: 6, 0x011A: 72.0})
    exif.get_ifd(0x8769)[0x9003] = "2020:01:01 00:00:00"
    for _ in range(number):
        block = bytearray(exif.tobytes())
        block[chance.randrange(6, 60)] = chance.choice([0, 1, 2, 3, 5, 7, 255])
        yield encoded(photo(8, 16), chance.choice(["JPEG", "PNG", "WEBP"]), exif=bytes(block))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_block_that_is_no_exif_at_all(audit, kind):
    content = encoded(photo(8, 16), kind, exif=b"Exif\0\0not a TIFF header")
    assert codes(audit(lines(chat(data_url(content))), "--json")[1]) == [(1, 0, "damaged-exif")]


@pytest.mark.vllm
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_there_is_a_finding_exactly_where_the_readers_differ(audit):
    from transformers.image_utils import load_image
    from vllm.multimodal.media.image import ImageMediaIO

    def difference(content):
        try:
            learner = Image.open(io.BytesIO(content)).convert("RGB")
        except OSError:  # some releases of Pillow do not open such a JPEG
            return "unreadable"
        try:
            load_image(learner)
        except Exception:
            return "damaged-exif"
        return None if np.array_equal(ImageMediaIO().load_bytes(content).media, learner) else "rotated"

    files = list(damaged_files(400))
    expected = [(line, 0, code) for line, code in enumerate(map(difference, files), start=1) if code]
    assert {code for _, _, code in expected} >= {"damaged-exif", "rotated"} and len(expected) < len(files)
    assert codes(audit(lines(*(chat(data_url(each)) for each in files)), "--json")[1]) == expected
