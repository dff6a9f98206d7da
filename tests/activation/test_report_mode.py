"""What `wrap` guarantees in report mode, and what the mode does to AutoModel's own class."""

from types import SimpleNamespace

import pytest
import torch

from nemo_automodel_patch import AlignmentError, enable_fsdp_vision, reporting, settings
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.activation.wrapping import wrap
from nemo_automodel_patch.errors import refusal
from nemo_automodel_patch.tools.doctor import toy
from tests.support import stand_in
from tests.support.omni import SOUND, assert_same_bits, framed, logits_and_gradients, noise, padded, rows, stock
from tests.support.processes import run_python


@pytest.fixture
def wrapped(report_mode):
    """Wraps a function that inverts a number, and keeps its arguments."""

    def make(report):
        owner = SimpleNamespace(calls=[])
        owner.invert = lambda number: owner.calls.append(number) or 1 / number
        wrap(Edits(), owner, "invert", lambda call: pytest.fail("the correction ran"), report=report)
        return owner

    return make


def raises(error, after):
    def handler(call):
        if after:
            call()
        raise error

    return handler


@pytest.mark.parametrize("after", [False, True], ids=["before the call", "after it"])
@pytest.mark.parametrize("error", [KeyError("bug"), MemoryError(), AlignmentError("misfit"), refusal("it", "drift")])
def test_no_error_of_ours_reaches_the_job_and_the_original_runs_once(wrapped, error, after, warnings):
    owner = wrapped(raises(error, after))
    assert owner.invert(4) == 0.25 and owner.calls == [4] and "report mode" in warnings()


@pytest.mark.parametrize("handler", [None, lambda call: call(), raises(KeyError("bug"), after=False)])
def test_the_originals_own_error_reaches_the_job_and_is_not_counted(wrapped, handler, report_mode):
    owner = wrapped(handler)
    with pytest.raises(ZeroDivisionError):
        owner.invert(0)
    assert owner.calls == [0] and not report_mode


def test_the_first_cases_are_named_and_then_each_tenfold_total(report_mode, warnings):
    for row in range(1200):
        reporting.would("repair", "tubelet", "resized", f"row {row}")
    lines = [line.partition("mode: ")[2] for line in warnings().splitlines()]
    assert lines[:3] == [f"would repair 1 video (resized): row {row}" for row in range(3)]
    assert lines[3:] == [f"so far, this process would repair {n} videos (resized)" for n in (10, 100, 1000)]


def test_a_process_ends_with_its_totals():
    code = "from nemo_automodel_patch import reporting; reporting.would('refuse', 'image', 'truncated', 'row 1', 2)"
    assert run_python(code).stderr.endswith("in all, this process\n  would refuse 2 images (truncated)\n")


def test_a_model_whose_patch_does_not_fit_still_runs(tmp_path):
    stand_in.write(tmp_path, "class Renamed:\n    def forward(self):\n        return 'ran'")
    code = f"import {stand_in.MODULE} as model; print(model.Renamed().forward())"
    assert run_python(code, env={"PYTHONPATH": str(tmp_path), settings.MODE: "report"}).stdout == "ran\n"


BATCHES = {
    "healthy": (lambda: {"input_ids": rows(framed(4, 6)), **padded((64, 64), (64, 96))}, {}),
    "shrunk": (
        lambda: {"input_ids": rows(framed(4, 4)), **padded((64, 96), (64, 96))},
        {("refuse", "image", "resized"): 2},
    ),
    "sound": (
        lambda: {"input_ids": rows(framed(3, token=SOUND)), "sound_features": noise(1, 24, 16)},
        {("repair", "sound", "sound-encoder"): 1},
    ),
}


@pytest.mark.each_release
@pytest.mark.parametrize("name", BATCHES)
def test_forward_gives_stocks_logits_and_gradients_and_counts(name, report_mode, monkeypatch):
    batch, counts = BATCHES[name]
    with stock():
        expected = logits_and_gradients(toy.build(sound=True).train(), **batch())
    for opt_in in (settings.FAST_VISION, settings.FSDP_VISION, settings.FEATURE_CACHE_MB):
        monkeypatch.setenv(opt_in, "1")
    enable_fsdp_vision(model := toy.build(sound=True).train())
    assert_same_bits(logits_and_gradients(model, **batch()), expected)
    assert report_mode == counts


@pytest.mark.automodel
def test_a_bug_in_the_check_stops_no_forward(report_mode, monkeypatch, warnings):
    model, batch = toy.build(), BATCHES["healthy"][0]()
    expected = model(**batch).logits
    monkeypatch.setattr("nemo_automodel_patch.insertion.check.find_runs", None)
    assert torch.equal(model(**batch).logits, expected) and "this package failed in `forward`" in warnings()
