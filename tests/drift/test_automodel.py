"""Whichever one name AutoModel's real Omni module changes, a batch gives stock's right result, or we refuse it."""

import importlib.util
import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch.activation import installing
from tests.support import drift
from tests.support.omni import SOUND, framed, noise, padded, rows, sound_as_in_vllm
from tests.support.stand_in import MODULE

pytestmark = pytest.mark.each_release

OURS = [drift.PACKAGE / name for name in ("families/nemotron_omni.py", "integrations/automodel/forward.py")]
SOUNDS = {"sound_features": noise(1, 40, 16)}
HEALTHY = {"input_ids": rows(framed(4) + framed(5, token=SOUND)), **padded((64, 64)), **SOUNDS}
MISFITS = [
    {"input_ids": rows(framed(2)), **padded((64, 64))},
    {"input_ids": rows(framed(4))},
    {"input_ids": rows(framed(3, token=SOUND)), **SOUNDS},
    {"input_ids": rows(framed(5, token=SOUND))},
    {"input_ids": rows(framed(3, 5)), "pixel_values_videos": noise(4, 3, 64, 64)},
]


def results(model, name):
    """The logits of each batch, or its `described` error."""
    found = []
    for batch in [HEALTHY, *MISFITS]:
        try:
            with torch.no_grad():
                found.append(model(**{drift.renamed(key, name): value for key, value in batch.items()}).logits)
        except Exception as error:
            found.append(drift.described(error))
    return found


def refused(result):
    return isinstance(result, str) and result.startswith("refused")


def stock_and_patched(name, source):
    """None if the module does not work under the new name, because it is not the module's own."""
    from nemo_automodel_patch.tools.doctor import toy

    module = importlib.util.module_from_spec(ModuleSpec(MODULE, None))
    # What the module imports keeps its name at home.
    source = drift.renamed(source, name).replace("import drifted\n", f"import {name} as drifted\n")
    source = source.replace("\n    drifted,\n", f"\n    {name} as drifted,\n")
    with pytest.MonkeyPatch.context() as changes:  # only this module is put back: extensions cannot be imported twice
        changes.setitem(sys.modules, MODULE, module)
        changes.setattr(toy, "CLASS", "ModelClass")
        try:
            exec(compile(source, MODULE, "exec"), vars(module))
            model = toy.build(layers="-", sound=True).eval()
            encoder = getattr(model, drift.renamed("sound_encoder", name))
        except Exception:
            return None
        with sound_as_in_vllm(SimpleNamespace(sound_encoder=encoder, training=False)) if encoder else nullcontext():
            before = results(model, name)
        installing.install_patches(module)
        return None if isinstance(before[0], str) else (before, results(model, name))


def test_no_single_change_lets_a_batch_through_wrongly():
    path = Path(importlib.import_module(MODULE).__file__)
    names = drift.looked_up(OURS) & drift.defined([path])
    try:
        found = {name: stock_and_patched(name, path.read_text()) for name in ["nothing_at_all", *sorted(names)]}
    finally:
        nemo_automodel_patch.revert()
        nemo_automodel_patch.apply()

    found = {name: pair for name, pair in found.items() if pair is not None}
    assert {"NemotronOmniForConditionalGeneration", "sound_context_token_id", "extract_feature"} <= found.keys()
    assert len(found) > 15 and torch.is_tensor(found["nothing_at_all"][1][0])
    for name, (before, after) in found.items():
        assert sum(map(torch.is_tensor, before[1:])) >= 3, f"stock should be silent: {name}"
        assert all(map(refused, after[1:])), (name, after[1:])
        assert refused(after[0]) or (torch.is_tensor(after[0]) and torch.equal(after[0], before[0])), (name, after[0])
    for name in {"cp_mesh", "cp_dispatcher_suspended"} & found.keys():  # ring attention would take the encoders
        assert refused(found[name][1][0])
