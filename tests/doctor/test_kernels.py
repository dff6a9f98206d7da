"""`doctor --device`."""

import json

import pytest
import torch

from nemo_automodel_patch.cli.main import main
from tests.support.flash import flash_on_the_cpu

pytestmark = pytest.mark.automodel


def report(capsys, device, code):
    assert main(["doctor", "--device", device, "--json"]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_packed_path_agrees_with_the_plain_one(capsys, device):
    found = report(capsys, device, 0)
    assert found["agrees"] and not found["slow"] and len(found["gaps"]) == 2
    assert all(0 < gap["rounding"] < 0.1 for gap in found["gaps"])


def test_a_kernel_that_lets_sequences_see_each_other_is_found(capsys, monkeypatch):
    from nemo_automodel_patch.model import attention

    real = attention._by_length
    monkeypatch.setattr(attention, "_by_length", lambda q, k, v, _, *rest: real(q, k, v, [len(q)], *rest))
    assert main(["doctor", "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "the composite, packed, outputs: DIFFER" in output


def test_a_kernel_that_fails_is_a_finding(capsys):
    with flash_on_the_cpu(refusal=torch.OutOfMemoryError("no room")):
        failures = report(capsys, "cpu", 1)["failures"]
    assert failures == ["the composite does not run: OutOfMemoryError: no room"]


def test_a_kernel_that_declines_is_named_and_is_no_failure(capsys):
    with flash_on_the_cpu(refusal=RuntimeError("needs Ampere")):
        (slow,) = report(capsys, "cpu", 0)["slow"]
    assert slow.endswith("needs Ampere")


@pytest.mark.parametrize("device", ["cuda", "gpu"])
def test_a_device_that_is_not_there_is_named(capsys, device):
    assert main(["doctor", "--device", device]) == 2
    assert f"cannot use the device {device!r}" in capsys.readouterr().err
