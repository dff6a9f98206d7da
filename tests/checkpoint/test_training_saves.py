"""`convert` on what AutoModel's real checkpointer writes from real ranks."""

import json
import pickle
import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint
from tests.support import checkpoint_jobs, checkpoints, reference
from tests.support.checkpoints import bits, read, snapshot
from tests.support.processes import run_python
from tests.support.ranks import on_ranks

FORMATS = ["safetensors", "torch_save"]
RANK_FILE = "shard-0000{}-model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tensors = {n: t.float() if t.is_floating_point() else t for n, t in checkpoints.as_released("super").items()}
    folder = checkpoints.write(tmp_path_factory.mktemp("saves") / "base", tensors, reference.toy_config("super"))
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def save(base, name, world, ep):
    for kind in FORMATS:
        on_ranks(checkpoint_jobs.save_as, world, kind=kind, folder=base, out=base.parent / name, ep=ep)
        (base.parent / name / kind / "config.yaml").write_text(f"model:\n  pretrained_model_name_or_path: {base}")
    return base.parent / name


@pytest.fixture(scope="module")
def uneven(base):
    """Three ranks divide no size of the toy, and leave some with nothing."""
    return save(base, "uneven", 3, 1)


@pytest.fixture
def step(uneven, tmp_path):
    return lambda kind: shutil.copytree(uneven / kind, tmp_path / "step")


@pytest.mark.each_release
@pytest.mark.ranks
@pytest.mark.parametrize("sharding", ["uneven", "experts"])
def test_a_save_gives_back_the_checkpoint_that_was_loaded(base, request, tmp_path, sharding):
    saves = request.getfixturevalue("uneven") if sharding == "uneven" else save(base, "experts", 4, 2)
    convert_checkpoint(base, tmp_path / "prime", "prime")
    for kind in FORMATS:
        report = convert_checkpoint(saves / kind, tmp_path / kind, "hf", verify=True)
        assert bits(read(tmp_path / kind)) == bits(read(base))
        assert set(report.copied) == {"config.json", "preprocessor_config.json"} and not report.to_do
        assert json.loads((tmp_path / kind / "config.json").read_text())["architectures"] == [
            "NemotronH_Omni_Reasoning_V3"
        ]
        convert_checkpoint(saves / kind / "model", tmp_path / f"{kind}-prime", "prime")
        assert bits(read(tmp_path / f"{kind}-prime")) == bits(read(tmp_path / "prime"))


@pytest.mark.automodel
@pytest.mark.ranks
class TestDamagedSaves:
    @pytest.mark.parametrize("number", [1, 2, 3])
    def test_a_lost_rank_file_is_named(self, step, tmp_path, number):
        (step("safetensors") / "model" / RANK_FILE.format(number)).unlink()
        with pytest.raises(CheckpointError, match=f"has lost shard-0000{number}-"):
            convert_checkpoint(tmp_path / "step", tmp_path / "out", "hf")

    def test_a_file_of_another_save_is_named(self, step, tmp_path):
        model = step("safetensors") / "model"
        shutil.copy(model / RANK_FILE.format(2), model / RANK_FILE.format(4))
        with pytest.raises(CheckpointError, match=f"{RANK_FILE.format(2)} and {RANK_FILE.format(4)} overlap"):
            convert_checkpoint(model, tmp_path / "out", "hf")

    @pytest.mark.parametrize(
        ("file", "keep", "words"),
        [
            ("__1_0.distcp", None, "shard missing(.|\n)*__1_0.distcp"),
            ("__1_0.distcp", 5000, "__1_0.distcp is truncated"),
            (".metadata", None, "the save did not end"),
            (".metadata", 5000, ".metadata cannot be read"),
        ],
    )
    def test_a_damaged_distributed_checkpoint_is_named(self, step, tmp_path, file, keep, words):
        path = step("torch_save") / "model" / file
        path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
        with pytest.raises(CheckpointError, match=words):
            convert_checkpoint(tmp_path / "step", tmp_path / "out", "hf")

    def test_without_its_recipe_a_save_asks_for_the_base(self, step, base, tmp_path):
        (step("torch_save") / "config.yaml").unlink()
        with pytest.raises(CheckpointError, match="--base"):
            convert_checkpoint(tmp_path / "step", tmp_path / "out", "hf")
        convert_checkpoint(tmp_path / "step", tmp_path / "out", "hf", base=base)
        assert bits(read(tmp_path / "out")) == bits(read(base))

    def test_nemo_rls_step_folder_is_read(self, uneven, base, tmp_path):
        shutil.copytree(uneven / "safetensors/model", tmp_path / "step_10/policy/weights/model")
        (tmp_path / "step_10/config.yaml").write_text(f"policy:\n  model_name: {base}\n  x: !!python/name:os.system")
        assert "preprocessor_config.json" in convert_checkpoint(tmp_path / "step_10", tmp_path / "out", "hf").copied

    @pytest.mark.parametrize("kind", FORMATS)
    def test_a_kill_loses_nothing_and_torch_is_never_imported(self, step, base, tmp_path, kind):
        source, out = step(kind), tmp_path / "out"
        convert_checkpoint(base, out, "prime")
        before = snapshot(source), snapshot(out)
        code = f"""
            import os, signal, sys
            from nemo_automodel_patch.checkpoint import convert_checkpoint
            def die(done, total):
                assert "torch" not in sys.modules
                if done > total / 2:
                    os.kill(os.getpid(), signal.SIGKILL)
            convert_checkpoint({str(source)!r}, {str(out)!r}, "hf", overwrite=True, progress=die)
        """
        assert run_python(code, check=False).returncode == -signal.SIGKILL
        assert (snapshot(source), snapshot(out)) == before


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_views_that_were_saved_transposed_are_read_right(base, tmp_path):
    tensors = {name: t.T.contiguous().T if t.dim() == 2 else t for name, t in read(base).items()}
    dcp.save(tensors | {"language_model._extra_state": b"any"}, checkpoint_id=tmp_path / "model", no_dist=True)
    convert_checkpoint(tmp_path / "model", tmp_path / "out", "hf", base=base)
    assert bits(read(tmp_path / "out")) == bits(read(base))


def test_a_stray_metadata_file_does_not_make_a_checkpoint_a_save(base, tmp_path):
    (shutil.copytree(base, tmp_path / "copy") / ".metadata").touch()
    convert_checkpoint(tmp_path / "copy", tmp_path / "out", "hf")
    assert bits(read(tmp_path / "out")) == bits(read(base))


def test_the_metadata_cannot_run_code(base, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "model").mkdir()
    (tmp_path / "model/.metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(CheckpointError, match=r"io\.open, which is no part of the format"):
        convert_checkpoint(tmp_path / "model", tmp_path / "out", "hf", base=base)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_an_export_of_mixed_dtypes_keeps_every_value(base, tmp_path, narrow):
    tensors = {name: t.to(narrow) if ".experts.1." in name else t for name, t in read(base).items()}
    checkpoints.write(tmp_path / "step/model/consolidated", tensors, reference.toy_config("super"))
    convert_checkpoint(tmp_path / "step", tmp_path / "hf", "hf")
    assert bits(read(tmp_path / "hf")) == bits(tensors)
    for layout in ("prime", "automodel"):
        convert_checkpoint(tmp_path / "step", tmp_path / layout, layout, verify=True)
        convert_checkpoint(tmp_path / layout, tmp_path / f"{layout}-back", "hf")
        back = read(tmp_path / f"{layout}-back")
        torch.testing.assert_close(back, tensors, atol=0, rtol=0, check_dtype=False)
