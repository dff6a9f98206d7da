"""`parity` with what NVIDIA's container for NeMo-RL lacks: the composite's AutoModel, a new openai, OpenCV and PyAV."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.tools.parity import halves
from tests.support import parity, vllm_checkpoints
from tests.support.vllm_images import photo

DECODER = "nemo_rl.models.generation.vllm.video_utils"


@pytest.fixture
def old_automodel(monkeypatch):
    """Like AutoModel 24b47e856: the composite does not import, and Omni's class has no `lm_head` of its own."""
    from nemo_automodel.components.models.nemotron_omni.model import NemotronOmniForConditionalGeneration

    monkeypatch.delattr(NemotronOmniForConditionalGeneration, "lm_head")
    monkeypatch.setitem(sys.modules, "nemo_automodel_patch.model.composite", None)
    for name in ("hollow", "omni"):
        monkeypatch.delitem(sys.modules, f"nemo_automodel_patch.tools.parity.{name}", raising=False)


def rows(*kinds):
    """The rows of the usual dataset that have these columns."""
    data = parity.dataset()
    lines = data.read_text().splitlines()
    data.write_text("\n".join(next(line for line in lines if kind in json.loads(line)) for kind in kinds))
    return data


@pytest.mark.one_vllm
@pytest.mark.parametrize("label", ["Nano_Omni", "Super_Omni"])
def test_without_the_composite_automodels_own_class_is_the_learner(label, old_automodel):
    generator = parity.model("nano", "bfloat16")
    model = parity.changed(
        parity.with_own_code(generator),
        config=lambda config: config.update(architectures=[f"NemotronH_{label}_Reasoning_V3"]),
    )
    found = parity.report(rows("images"), "--model", model, "--generator-model", generator, "--tokens", 4)
    assert (found["verdict"]["code"], found["learner"]["class"]) == ("agree", "NemotronOmniForConditionalGeneration")
    assert ("Nano Omni's took its place" in " ".join(found["notes"])) == (label == "Super_Omni")


def refusal(capsys, *words):
    """The command's error. Its learner runs in this process, and its engine must not be started."""
    from nemo_automodel_patch.tools.parity import learner

    def run(half, python, job, progress):
        assert half == "learner", "the engine was started"
        return learner.main(job, progress)

    with mock.patch.object(halves, "run", run):
        assert main(["parity", str(rows("images")), *map(str, words), "--json"]) == 2
    return json.loads(capsys.readouterr().out.splitlines()[-1])["error"]


@pytest.mark.automodel
@pytest.mark.parametrize(
    ("options", "said"),
    [([], "needs --trust-remote-code"), (["--trust-remote-code", "--dtype", "float32"], "needs --dtype bfloat16")],
)
def test_a_learner_that_cannot_be_built_is_said_before_the_engine_starts(options, said, old_automodel, capsys):
    message = refusal(capsys, "--model", parity.with_own_code(parity.model("nano", "bfloat16")), *options)
    assert "vLLM was not started" in message and said in message and "needs AutoModel 0.5" in message


@pytest.mark.automodel
def test_a_layer_that_cannot_run_is_said_before_the_engine_starts(capsys):
    """The container's AutoModel runs its experts on a CUDA stream, whatever their device."""
    with mock.patch("nemo_automodel.components.moe.layers.MoE.forward", side_effect=RuntimeError("no NVIDIA driver")):
        message = refusal(capsys, "--model", parity.model())
    assert "experts layers cannot run on cpu" in message and "no NVIDIA driver" in message


@pytest.mark.automodel
def test_a_missing_tensor_is_said_before_the_engine_starts(capsys):
    model = parity.changed(parity.model(), lambda tensors: tensors.pop("mlp1.0.weight"))
    assert "missing: vision_projector.norm.weight" in refusal(capsys, "--model", model)


def test_a_qwen_without_its_processor_is_said_before_the_engine_starts(capsys):
    from tests.support.nemo_rl_checked import Checkpoint

    Checkpoint("qwen2.5-vl", folder := vllm_checkpoints.new_folder())
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    message = refusal(capsys, "--model", folder)
    assert "vLLM was not started" in message and "the processor of" in message


def test_nemo_rl_prepares_vllm_before_it_is_imported(tmp_path, monkeypatch, capsys):
    """A vLLM that imports only once NeMo-RL has edited it. Its engine says that it was reached."""
    (tmp_path / "vllm.py").write_text("from openai.types.responses import NoSuchTool")
    mended = "def LLM(**options): raise RuntimeError('the engine was reached')"
    (package := tmp_path / "nemo_rl/models/generation/vllm").mkdir(parents=True)
    (tmp_path / "nemo_rl/__init__.py").touch()
    edit = f"with open({str(tmp_path / 'vllm.py')!r}, 'w') as file: file.write({mended!r})"
    (package / "patches.py").write_text(f"def ensure_vllm_source_compat():\n    {edit}")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["NemotronH_Omni_Reasoning_V3"]}))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "abc"}')
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    words = tmp_path / "rows.jsonl", "--model", tmp_path, "--half", "engine", "--trace", tmp_path / "trace"
    assert main(["parity", *map(str, words)]) == 2
    assert "the engine was reached" in capsys.readouterr().err


@pytest.mark.one_vllm
def test_without_opencv_both_sides_get_the_frames_that_nemo_rl_decodes(monkeypatch):
    data, model = rows("video"), parity.model()

    def load_video_frames_with_metadata(video_path, *, num_frames, temporal_patch_size, sampling_style):
        with open(video_path, "rb") as file:
            assert file.read() == data.with_name("clip.mp4").read_bytes()
        return np.stack([np.asarray(photo(48, 80, seed)) for seed in range(num_frames)]), {}

    monkeypatch.setitem(sys.modules, "cv2", None)
    decoder = SimpleNamespace(load_video_frames_with_metadata=load_video_frames_with_metadata)
    monkeypatch.setitem(sys.modules, DECODER, decoder)
    engine = json.dumps({"media_io_kwargs": {"video": {"num_frames": 2}}})
    found = parity.report(data, "--model", model, "--tokens", 4, "--engine-args", engine)
    assert (found["verdict"]["code"], found["rows"][0]["media"]) == ("agree", ["frame", "frame"])
    assert ("encoder", "video") in [(stage["code"], stage["part"]) for stage in found["stages"]]


@pytest.mark.one_vllm
def test_without_any_decoder_a_video_row_is_left_out_and_named(monkeypatch):
    both, only_video, model = rows("images", "video"), rows("video"), parity.model()
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setitem(sys.modules, DECODER, None)
    found = parity.report(both, "--model", model, "--tokens", 4)
    assert (found["verdict"]["code"], [row["media"] for row in found["rows"]]) == ("partial", [["image"]])
    assert "rows.jsonl, line 2 was left out: there is no OpenCV" in found["verdict"]["not_compared"][0]
    status, printed = parity.run(only_video, "--model", model, "--json")
    assert status == 2 and "no row can be used" in printed


@pytest.mark.one_vllm
def test_a_row_that_only_the_engine_can_decode_is_named_and_never_passes_alone(monkeypatch, tmp_path):
    for name, data in (("both", rows("images", "audio")), ("alone", rows("audio"))):
        parity.run(data, "--model", parity.model(), "--tokens", 4, "--half", "engine", "--trace", tmp_path / name)
    monkeypatch.setitem(sys.modules, "av", None)
    words = "--model", parity.model(), "--half", "learner", "--trace"
    found = parity.report(*words, tmp_path / "both")
    assert "line 2, since the learner cannot decode its sound" in found["verdict"]["not_compared"][0]
    status, printed = parity.run(*words, tmp_path / "alone", "--json")
    assert status == 2 and "can score none of the rows" in printed
