"""The source never changes, and the destination is whole or absent."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import sys
import tracemalloc

import pytest
import torch

from nemo_automodel_patch.checkpoint import CheckpointError, convert, convert_checkpoint, staging
from tests.support import checkpoints
from tests.support.checkpoints import LAYERS, bits, read, snapshot
from tests.support.processes import run, run_python


@pytest.fixture
def source(tmp_path):
    return checkpoints.released_folder(tmp_path / "hf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_source_is_untouched_and_its_other_files_come_along(source, out):
    files = {"tokenizer.json": "{}", "modeling.py": "raise SystemExit", "templates/tools.jinja": "{{ ü }}"}
    for name, text in (files | {"training_args.bin": "", "prime/model.safetensors": "", ".git/HEAD": ""}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    before = snapshot(source)
    report = convert_checkpoint(source, out, "prime", verify=True)
    assert snapshot(source) == before
    assert set(report.copied) == {"config.json", *files}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in report.copied)
    assert report.left_behind == ("training_args.bin", "prime/model.safetensors")
    assert not any((out / name).exists() for name in (*report.left_behind, ".git"))


def test_only_a_checkpoints_files_and_the_code_that_it_uses_are_copied(source, out, tmp_path):
    own = {
        "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "tiles.Tiler"}, "made_by": "train.py"}',
        "tiles.py": "from .video_io import (\n read,\n)\nfrom . import evs, sound as s\nfrom .parts.resize import x",
        **dict.fromkeys(["video_io.py", "evs.py", "sound.py", "parts/resize.py", "nano_v3_reasoning_parser.py"], ""),
    }
    private = [".env", "train.log", "train.py", "secrets.json", "notes.txt", "config.yaml", "wandb/run/config.json"]
    for name, text in (own | dict.fromkeys([*private, "LICENSE"], "")).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)

    def files_in(folder):
        return {str(path.relative_to(folder)) for path in snapshot(folder) if "safetensors" not in path.name}

    assert set(convert_checkpoint(source, out, "hf").left_behind) == set(private)
    assert files_in(out) == {"config.json", "LICENSE", *own}
    checkpoints.write_rank_file(tmp_path / "step/model", read(source))
    convert_checkpoint(tmp_path / "step", tmp_path / "trained", "hf", base=source)
    assert files_in(tmp_path / "trained") == {"config.json", *own}


@pytest.fixture
def open_umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize(
    ("closed", "mode", "expected"),
    [
        ("hf", 0o775, {0o775, 0o664}),
        ("hf", 0o700, {0o700, 0o600}),
        ("hf/config.json", 0o600, {0o700, 0o600}),
        ("hf/config.json", 0o444, {0o755, 0o644}),
        ("hf/model-00002-of-00002.safetensors", 0o640, {0o750, 0o640}),
        ("out", 0o700, {0o700, 0o600}),
    ],
)
def test_the_output_is_no_more_open_than_the_source_or_the_folder_it_goes_into(
    open_umask, source, out, tmp_path, closed, mode, expected
):
    out.mkdir()
    for file in source.iterdir():
        file.chmod(0o664)
    (tmp_path / closed).chmod(mode)
    meanwhile = set()

    def look(done, total):
        meanwhile.add(stat.S_IMODE((tmp_path / ".out.partial").stat().st_mode))

    convert_checkpoint(source, out, "prime", progress=look)
    assert modes(out) == expected and meanwhile == {0o700}


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to any group")
def test_what_only_another_group_may_read_is_not_opened_to_ours(source, out):
    for file in source.iterdir():
        os.chown(file, -1, 4321)
        file.chmod(0o640)
    convert_checkpoint(source, out, "hf")
    assert modes(out) == {0o700, 0o600}


def test_a_hub_cache_of_links_becomes_plain_files(source, tmp_path, out):
    snapshot_folder, blobs = tmp_path / "cache/snapshots/main", tmp_path / "cache/blobs"
    snapshot_folder.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(source.iterdir()):
        shutil.copy(file, blobs / str(number))
        (snapshot_folder / file.name).symlink_to(f"../../blobs/{number}")
    convert_checkpoint(snapshot_folder, out, "hf")
    with pytest.raises(CheckpointError, match="overlaps the source"):
        convert_checkpoint(snapshot_folder, blobs, "hf", overwrite=True)
    shutil.rmtree(blobs)
    assert bits(read(out)) == bits(read(source))
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    with pytest.raises(CheckpointError, match="is a link to a missing file"):
        convert_checkpoint(snapshot_folder, tmp_path / "again", "hf")


@pytest.mark.parametrize("place", ["hf", "hf/inside", ".", "link"])
def test_the_destination_may_not_overlap_the_source(source, tmp_path, place):
    (tmp_path / "link").symlink_to(source)
    before = snapshot(source)
    with pytest.raises(CheckpointError, match="overlaps the source"):
        convert_checkpoint(source, tmp_path / place, "prime", overwrite=True)
    assert snapshot(source) == before


def test_only_a_checkpoint_is_overwritten_and_only_when_asked(source, out, tmp_path):
    out.mkdir()
    convert_checkpoint(source, out, "prime")
    before = snapshot(out)
    with pytest.raises(CheckpointError, match="already exists"):
        convert_checkpoint(source, out, "hf")
    assert snapshot(out) == before
    convert_checkpoint(source, out, "hf", overwrite=True)
    assert bits(read(out)) == bits(read(source)) and not (out / "set-aside.tensors").exists()
    assert sorted(os.listdir(tmp_path)) == ["hf", "out"]

    (tmp_path / "home").mkdir()
    (tmp_path / "home/thesis.tex").touch()
    for place, words in (("home", "no checkpoint"), ("home/thesis.tex", "not a folder")):
        with pytest.raises(CheckpointError, match=words):
            convert_checkpoint(source, tmp_path / place, "hf", overwrite=True)


@pytest.mark.parametrize(
    "other", ["step_100/model/weights", "train.log", "optimizer.safetensors", "templates/mine.txt"]
)
def test_overwriting_never_deletes_what_is_not_the_checkpoints_own(source, out, other):
    (source / "templates").mkdir()
    (source / "templates/tools.jinja").touch()
    convert_checkpoint(source, out, "hf")
    convert_checkpoint(source, out, "hf", overwrite=True)
    (out / other).parent.mkdir(parents=True, exist_ok=True)
    (out / other).write_text("days of work")
    before = snapshot(out)
    for dry_run in (False, True):
        with pytest.raises(CheckpointError, match=f"would delete:\n  {other.removesuffix('model/weights')}"):
            convert_checkpoint(source, out, "prime", overwrite=True, dry_run=dry_run)
    assert snapshot(out) == before


def test_a_dry_run_says_that_the_destination_cannot_be_written(source, tmp_path, monkeypatch):
    with pytest.raises(CheckpointError, match=r"config\.json is not a folder"):
        convert_checkpoint(source, shutil.copy(source / "config.json", tmp_path) + "/out", "hf", dry_run=True)
    (tmp_path / "locked").mkdir(0o555)
    if os.getuid() == 0:  # whom only a read-only mount stops
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode & 0o200))
    with pytest.raises(CheckpointError, match="locked is read-only"):
        convert_checkpoint(source, tmp_path / "locked/deep/out", "hf", dry_run=True)


def test_a_dry_run_reports_the_same_and_writes_nothing(source, tmp_path):
    planned = convert_checkpoint(source, tmp_path / "deep/out", "prime", dry_run=True)
    assert os.listdir(tmp_path) == ["hf"]
    assert planned == convert_checkpoint(source, tmp_path / "deep/out", "prime")


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_leaves_the_destination_as_it_was_and_the_next_run_tidies_up(source, out, tmp_path, replacing):
    if replacing:
        convert_checkpoint(source, out, "prime")
    before = snapshot(out)
    killed = run_python(
        f"""
        import os, signal
        from nemo_automodel_patch.checkpoint import convert_checkpoint
        def die(done, total):
            if done > total / 2:
                os.kill(os.getpid(), signal.SIGKILL)
        convert_checkpoint({str(source)!r}, {str(out)!r}, "hf", overwrite=True, shard_bytes=50_000, progress=die)
        """,
        check=False,
    )
    assert killed.returncode == -signal.SIGKILL
    assert out.exists() == replacing and snapshot(out) == before
    assert list((tmp_path / ".out.partial").rglob("*.safetensors"))
    convert_checkpoint(source, out, "hf", overwrite=True)
    assert bits(read(out)) == bits(read(source))
    assert sorted(os.listdir(tmp_path)) == ["hf", "out"]


def test_a_checkpoint_caught_between_the_two_renames_is_put_back(source, out, tmp_path):
    shutil.copytree(source, tmp_path / ".out.partial/old")
    with pytest.raises(CheckpointError, match="already exists"):
        convert_checkpoint(source, out, "prime")
    assert bits(read(out)) == bits(read(source))


@pytest.mark.parametrize("put_there", [None, "job.log", "model.safetensors"])
def test_it_is_kept_when_the_folder_was_made_again_and_the_next_run_fails(source, out, tmp_path, put_there):
    convert_checkpoint(source, out, "prime")
    before = bits(read(out))
    code = f"""
        import os, pathlib, signal
        from nemo_automodel_patch.checkpoint import convert_checkpoint, staging
        staging._exchanged, rename = lambda *_: False, pathlib.Path.rename  # as on NFS
        pathlib.Path.rename = lambda *paths: (rename(*paths), os.kill(os.getpid(), signal.SIGKILL))
        convert_checkpoint({str(source)!r}, {str(out)!r}, "hf", overwrite=True)
    """
    assert run_python(code, check=False).returncode == -signal.SIGKILL
    out.mkdir()
    if put_there:
        (out / put_there).touch()

    def fail(done, total):
        raise CheckpointError("the disk is full")

    with pytest.raises(CheckpointError):
        convert_checkpoint(source, out, "hf", overwrite=True, progress=fail)
    assert bits(read(tmp_path / ".out.partial/old" if put_there else out)) == before


@pytest.mark.parametrize("number", [524, errno.ENOSYS, errno.ENOLCK])  # Cray's DVS, Lustre, NFS
def test_a_file_system_without_locks_or_an_atomic_swap_is_written(source, out, tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(staging, "_exchanged", lambda *_: False)
    convert_checkpoint(source, out, "prime")
    convert_checkpoint(source, out, "hf", overwrite=True)
    assert bits(read(out)) == bits(read(source)) and sorted(os.listdir(tmp_path)) == ["hf", "out"]


def test_a_write_that_the_system_refuses_leaves_nothing(source, out, tmp_path):
    # A limit on file size fails a write half way, as a full disk does.
    command = ["bash", "-c", 'ulimit -f 100; exec "$@"', "-", sys.executable, "-B", "-m", "nemo_automodel_patch"]
    done = run([*command, "convert", source, out, "--to", "automodel"], check=False)
    assert done.returncode == 2 and "File too large" in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == ["hf"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_too_little_room_is_seen_beforehand(source, out, tmp_path, monkeypatch, dry_run):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CheckpointError, match=r"not enough disk space.*1,000 are free"):
        convert_checkpoint(source, out, "prime", dry_run=dry_run)
    assert os.listdir(tmp_path) == ["hf"]


def test_a_second_writer_is_turned_away(source, out):
    with staging.staged(out) as folder:
        (folder / "first").touch()
        with pytest.raises(CheckpointError, match="another process is writing"):
            convert_checkpoint(source, out, "prime")
    assert os.listdir(out) == ["first"]


def test_a_source_that_shrinks_meanwhile_is_an_error(source, out, tmp_path):
    def shrink(done, total):
        for shard in source.glob("*.safetensors"):
            os.truncate(shard, 0)

    with pytest.raises(CheckpointError, match="became shorter"):
        convert_checkpoint(source, out, "automodel", progress=shrink)
    assert os.listdir(tmp_path) == ["hf"]


@pytest.mark.parametrize("file", ["model-00001-of-00001.safetensors", "set-aside.tensors"])
def test_verify_catches_one_flipped_bit(source, out, tmp_path, monkeypatch, file):
    def faulty_disk(folder):
        data = bytearray((folder / file).read_bytes())
        data[-1] ^= 1
        (folder / file).write_bytes(data)

    monkeypatch.setattr(convert, "flush", faulty_disk)
    with pytest.raises(CheckpointError, match=r"verification failed: \S+ differs"):
        convert_checkpoint(source, out, "prime", verify=True)
    assert os.listdir(tmp_path) == ["hf"]


def test_memory_is_far_below_one_stacked_tensor_and_torch_stays_out(tmp_path, out):
    expert = torch.zeros(1024, 512, dtype=torch.bfloat16)
    names = [f"{LAYERS}.0.mixer.experts.{number}.up_proj.lora_B.weight" for number in range(64)]
    source = checkpoints.write(tmp_path / "hf", dict.fromkeys(names, expert))
    tracemalloc.start()
    report = convert_checkpoint(source, out, "automodel", verify=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.tensors == 1 and peak < report.nbytes / 3
    run_python(
        f"""
        import sys
        from nemo_automodel_patch.cli.main import main
        assert main(["convert", {str(out)!r}, {str(tmp_path / "back")!r}, "--to", "automodel"]) == 0
        assert "torch" not in sys.modules
        """
    )
