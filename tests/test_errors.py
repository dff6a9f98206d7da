import copy
import pickle

import pytest

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.fit import Item, fit
from nemo_automodel_patch.core.runs import Run
from nemo_automodel_patch.errors import Misfit


@pytest.fixture
def error():
    runs = [Run(row, 2, 100, True, True) for row in range(1000)]
    with pytest.raises(AlignmentError) as raised:
        fit(runs, [Item(400, (640, 640))] * 1000)
    return raised.value


def test_a_thousand_misfits_are_all_fields_and_a_short_message(error):
    assert len(error.misfits) == 1000
    assert len(str(error).splitlines()) == 12
    assert "and 992 more" in str(error)
    assert str(error).endswith(f"Likely cause: {error.likely_cause}\nFix: {error.remedy}")


@pytest.mark.parametrize("clone", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_it_survives_pickling(error, clone):
    twin = clone(error)
    assert isinstance(twin, AlignmentError) and isinstance(twin, ValueError)
    assert (str(twin), vars(twin)) == (str(error), vars(error))


@pytest.mark.parametrize(
    ("misfit", "text"),
    [
        (Misfit(row=1, positions=(3, 3), placeholders=1), "row 1: 1 placeholder at 3..3, but no image"),
        (Misfit("clip", 2, features=5, size=(40,)), "clip 2: no placeholders, but 40 frames give 5 features"),
        (
            Misfit(item=0, placeholders=6, features=8, size=(64, 64), tiles=2),
            "image 0: 6 placeholders, but 2 tiles of 64x64 pixels give 8 features",
        ),
        (Misfit(item=1, sample=7, turn=2, detail="it was replaced"), "sample 7, turn 2, image 1: it was replaced"),
    ],
)
def test_each_kind_of_misfit_reads_as_a_sentence(misfit, text):
    assert str(misfit) == text
