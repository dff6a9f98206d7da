"""A new family is one short class, an entry in the registry and one in the table of patches."""

import importlib
import inspect
import sys

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation.table import PATCHES, Patch
from nemo_automodel_patch.core.fit import Item, Media
from nemo_automodel_patch.core.runs import Tokens
from nemo_automodel_patch.families.family import Family
from nemo_automodel_patch.families.registry import FAMILIES
from tests.support.omni import stock

# Somebody else's model, which makes one feature of each column of a strip and cuts them to fit.
UPSTREAM = """
import torch

class StripModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.columns = torch.nn.Embedding(10, 4), torch.nn.Linear(3, 4)

    def get_input_embeddings(self):
        return self.words

    def forward(self, input_ids, strips=None, widths=None):
        embeds = self.words(input_ids)
        if strips is not None:
            features = torch.cat([self.columns(strip[:width]) for strip, width in zip(strips, widths)])
            embeds = embeds.masked_scatter((input_ids == 7)[..., None], features)
        return embeds
"""


class Strips(Family):
    name = pattern = "strip"
    strict = True
    model_classes = ("StripModel",)
    media_arguments = ("strips", "widths")
    small_arguments = ("widths",)
    tokens = {"image": Tokens(placeholder=7, start=3, end=9)}  # noqa: RUF012

    def items(self, given, host):
        if "strips" not in given:
            return []
        widths = host["widths"].tolist()
        items = [Item(width, (1, width), entries=(index,)) for index, width in enumerate(widths)]
        return [Media("image", items, rows=widths, data=given["strips"])]

    def encode(self, model, media, embeds):
        return [model.columns(strip[:width]) for strip, width in zip(media.data, media.rows, strict=True)]


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "strip_model.py").write_text(UPSTREAM)
    monkeypatch.syspath_prepend(tmp_path)
    FAMILIES.append(Strips)
    PATCHES.append(Patch("strips", target="strip_model", family="strip", model="StripModel", reason="", retire=""))
    yield importlib.import_module("strip_model").StripModel()
    PATCHES.pop()
    FAMILIES.pop()
    del sys.modules["strip_model"]


def test_a_family_of_under_40_lines_gets_strict_insertion(model):
    assert len(inspect.getsourcelines(Strips)[0]) < 40 and nemo_automodel_patch.status()["strips"].state == "live"
    ids, strips = torch.tensor([[1, 3, 7, 7, 9, 3, 7, 7, 7, 9]]), torch.randn(2, 3, 3)
    healthy, traded = ({"strips": strips, "widths": torch.tensor(widths)} for widths in ([2, 3], [3, 2]))
    with stock():
        expected = model(ids, **healthy)
        assert model(ids, **traded).shape == model(ids).shape == expected.shape  # silent
    assert torch.equal(model(ids, **healthy), expected)

    with pytest.raises(AlignmentError, match=r"row 0, image 0: 2 placeholders at 2\.\.3, but 1x3 pixels give 3"):
        model(ids, **traded)
    with pytest.raises(AlignmentError, match="0 images for 2 runs"):
        model(ids)
    with pytest.raises(AlignmentError, match="1 image for 2 runs"):
        model(ids, **healthy, num_tokens=[5])
