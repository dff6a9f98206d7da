"""A new modality is one short class and a place in the registry. Everything else follows."""

from pathlib import Path

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.fit import Media
from nemo_automodel_patch.core.runs import Tokens
from nemo_automodel_patch.families.family import Family
from nemo_automodel_patch.insertion.check import check
from nemo_automodel_patch.media.registry import MODALITIES
from nemo_automodel_patch.rollout import Level, Record, plan, reproduce, verify
from tests.media import toy_modality
from tests.media.toy_modality import ChartModality, ChartSettings, items_of
from tests.support.omni import framed, rows

CHART, SOURCES, SETTINGS = 40, [[1, 2, 3], [3, 0, 1]], ChartSettings(height=4)


class Charts(Family):
    """A model that takes charts."""

    name, strict, media_arguments = "charts", True, ("pixel_values", "charts")
    tokens = {"image": Tokens(18, 19, 20), "chart": Tokens(CHART, CHART + 1, CHART + 2)}  # noqa: RUF012

    def items(self, given, host):
        if "charts" not in given:
            return []
        charts = given["charts"] if isinstance(given["charts"], torch.Tensor) else torch.cat(given["charts"])
        return [Media("chart", items_of(charts), [charts.shape[3]] * len(charts), charts)]


@pytest.fixture
def batch():
    MODALITIES.append(ChartModality())
    yield reproduce(SOURCES, [3, 3], SETTINGS)
    MODALITIES.pop()


def test_it_is_short():
    assert len(Path(toy_modality.__file__).read_text().splitlines()) < 80


def test_it_is_planned_reproduced_verified_and_stored(batch):
    assert plan([(3,)], SETTINGS) == [3]
    assert batch.pixel_values[0, 0].tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert verify(batch.pixel_values, None, [3, 3], SETTINGS, images=SOURCES) == batch.levels == [Level.GEOMETRY] * 2
    record = Record.from_tensor(Record.from_json(batch.record.to_json()).to_tensor())
    assert torch.equal(reproduce(SOURCES, [3, 3], ChartSettings(), record).pixel_values, batch.pixel_values)
    with pytest.raises(AlignmentError, match="chart 0: its source is the generator's chart 1"):
        reproduce(SOURCES[::-1], [3, 3], SETTINGS, record)
    with pytest.raises(AlignmentError, match="chart 1: 4 placeholders"):
        reproduce(SOURCES, [3, 4], SETTINGS)


def test_forward_checks_its_seal(batch):
    def forward(charts):
        given = {"charts": charts, "image_record": batch.record.to_tensor()}
        return check(Charts(), rows(framed(3, 3, token=CHART)), given)

    assert [span.position for span in forward(batch.pixel_values)[0].spans] == [2, 8]
    with pytest.raises(AlignmentError, match="row 0, chart 0: these are the values of the generator's chart 1"):
        forward(batch.pixel_values.flip(0))
