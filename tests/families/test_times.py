"""The times of Qwen2.5-VL's images and video, which transformers computes otherwise than vLLM."""

import copy
import os
import random
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from nemo_automodel_patch.integrations.automodel import positions
from tests.support import processes
from tests.support.omni import stock
from tests.support.vision_models import TOYS, batch_of, run, shared

NAME = "qwen2.5-vl"
# Text, an image of 1 x 2 features, text, three frames of one feature that are 0.75 s apart, and text.
ROW = {
    "input_ids": torch.ones(1, 9, dtype=torch.long),
    "mm_token_type_ids": torch.tensor([[0, 0, 1, 1, 0, 2, 2, 2, 0]]),
    "image_grid_thw": torch.tensor([[1, 2, 4]]),
    "video_grid_thw": torch.tensor([[3, 2, 2]]),
    "second_per_grid_ts": torch.tensor([0.75]),
}
TIMES = [0, 1, 2, 2, 4, 5, 8, 11, 12]  # at the config's four positions a second

IN_OLD_TRANSFORMERS = """
import sys, torch, transformers
from tests.support.omni import stock
from tests.support.vision_models import build, run
assert transformers.__version__ == "5.5.0"
weights, batch, expected = torch.load(sys.argv[1])
model = build("qwen2.5-vl")
model.load_state_dict(weights)
torch.testing.assert_close(run(model, batch), expected, atol=1e-4, rtol=1e-4)
with stock():
    assert (run(model, batch) - expected).abs().max() > 0.01
"""


@pytest.mark.automodel
def test_images_under_transformers_5_5_give_the_logits_of_later_releases(tmp_path):
    model, batch = shared(NAME), dict(batch_of(NAME, [(24, 60), (50, 20)]))
    with stock():
        torch.save((model.state_dict(), batch, run(model, batch)), tmp_path / "case.pt")
    processes.run([*processes.python_in("nemo-rl-automodel"), "-c", ""])  # installs it
    path = os.pathsep.join([f"{processes.ROOT}/.venv/overlays/nemo-rl-automodel", os.environ["PYTHONPATH"]])
    command = [sys.executable, "-c", processes.QUICK_IMPORTS + IN_OLD_TRANSFORMERS, tmp_path / "case.pt"]
    processes.run(command, env={"PYTHONPATH": path}, cwd=processes.ROOT)


@pytest.mark.each_release
def test_a_video_has_its_times_in_a_copy_of_the_model_too():
    found, deltas = copy.deepcopy(shared(NAME)).model.get_rope_index(**ROW)
    assert found[0, 0].tolist() == TIMES and deltas.tolist() == [[TIMES[-1] + 1 - len(TIMES)]]
    with stock():
        assert shared(NAME).model.get_rope_index(**ROW)[0][0, 0].tolist() != TIMES


@pytest.mark.automodel
def test_automodels_packing_gets_the_same_times():
    from nemo_automodel.components.datasets.vlm.neat_packing_vlm import _compute_mrope_position_ids

    sample = ROW | {name: ROW[name][0] for name in ("input_ids", "mm_token_type_ids")}
    assert _compute_mrope_position_ids(sample, shared(NAME).model.get_rope_index)[0].tolist() == TIMES


@pytest.mark.automodel
def test_report_mode_counts_wrong_times_and_leaves_them(report_mode):
    base = shared(NAME).model
    run(shared(NAME), batch_of(NAME, [(24, 60)], []))
    assert torch.equal(base.get_rope_index(**ROW)[0], type(base).get_rope_index(base, **ROW)[0])
    assert report_mode == {("repair", "forward", "positions"): 1}


@pytest.mark.vllm
def test_times_are_vllms_over_random_images_and_videos():
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration as Served

    model, draw = transformers.Qwen2_5_VLModel(TOYS[NAME].config()), random.Random(0)
    positions.correct_times(model)
    served = SimpleNamespace(config=model.config)
    served.iter_mm_grid_thw = partial(Served.iter_mm_grid_thw, served)
    for _ in range(30):
        types, features, given = [0], [], {}
        for kind in draw.sample(["image", "video"] * 2, 4):
            frames = draw.randint(1, 9) if kind == "video" else 1
            data = {f"{kind}_grid_thw": torch.tensor([frames, 2 * draw.randint(1, 4), 2 * draw.randint(1, 4)])}
            length = int(data[f"{kind}_grid_thw"].prod()) // 4
            if kind == "video":
                data["second_per_grid_ts"] = torch.tensor(draw.uniform(0.1, 3))
            for name, value in data.items():
                given.setdefault(name, []).append(value)
            data = {name: SimpleNamespace(data=value) for name, value in data.items()}
            features.append(SimpleNamespace(modality=kind, mm_position=SimpleNamespace(offset=len(types)), data=data))
            types += [1 + (kind == "video")] * length + [0, 0]
        expected, delta = Served.get_mrope_input_positions(served, types, features)
        padded, mask = torch.tensor([[0, 0, *types]]), torch.tensor([[0, 0] + [1] * len(types)])
        given = {name: torch.stack(values) for name, values in given.items()}
        found, deltas = model.get_rope_index(padded, padded, attention_mask=mask, **given)
        assert torch.equal(found[:, 0, 2:], expected) and deltas.item() == delta
