"""The manual's examples that need a vLLM engine, run as they are written."""

import json
import os
import shlex
import shutil
import sys

import pytest

from tests.support import manual, media_files, parity, rollouts, vllm_checkpoints, vllm_engine
from tests.support.parity import LAYERS, changed
from tests.support.processes import ROOT, copy_of_checkout, python_in, run
from tests.support.reference import IMAGE, SOUND
from tests.support.vllm_images import photo
from tests.support.vllm_media import counts

pytestmark = pytest.mark.one_vllm


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_the_learner_agrees(names):
    """An example leaves vLLM's `output`, and the learner's `result` for its prompt."""
    answer = names["output"].outputs[0]
    own = names["result"].logits[0, -1].log_softmax(-1)[token := answer.token_ids[0]].item()
    assert own == pytest.approx(answer.logprobs[0][token].logprob, abs=rollouts.EXACT)


def engine(**options):
    """A toy Nano whose default sampling gives log-probs."""
    llm = rollouts.start("nano", **options)
    llm.get_default_sampling_params = rollouts.sampling
    return llm


def test_rollout():
    llm, images = engine(max_model_len=2048), [photo(180, 280)]
    request = rollouts.Request(image=tuple(images))
    given = {"token_counts": counts(rollouts.sample(llm, request)[0], IMAGE), "model": rollouts.Learner("nano").model}
    assert_the_learner_agrees(manual.run("rollout", llm=llm, request=request.prompt(), images=images, **given)[2])


def test_video_and_sound(tmp_path):
    files = {"video": media_files.video_file(4), "audio": media_files.sound_file("MP3", 44100, 2)}
    for name, content in zip(("clip.mp4", "talk.mp3"), files.values(), strict=True):
        (tmp_path / name).write_bytes(content)
    parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": media_files.url(kind, files[kind])}} for kind in files]
    llm, messages = engine(max_model_len=2048), [{"role": "user", "content": parts}]
    (first,) = llm.chat(messages)
    given = {"tubelet_counts": counts(first, IMAGE), "sound_counts": counts(first, SOUND)}
    names = manual.run("video-and-sound", llm=llm, messages=messages, model=rollouts.Learner("nano").model, **given)[2]
    assert_the_learner_agrees(names)


def test_vllm():
    with vllm_engine.server(vllm_checkpoints.toy("nano"), "--api-key=secret", max_model_len=2048) as url:
        names = manual.run("vllm", llm=engine(max_model_len=2048), url=url, key="secret")[2]
    assert names["settings"].resize == rollouts.settings("nano")["image"].resize


def write_job(folder, model):
    """Writes `base`, `train.jsonl` with one image, and a NeMo-RL recipe for the two."""
    (folder / "base").symlink_to(model)
    shutil.copy(parity.dataset().with_name("0.png"), folder)
    (folder / "train.jsonl").write_text(json.dumps({"prompt": "abc 0", "images": ["0.png"]}))
    generation = {"backend": "vllm", "vllm_kwargs": parity.ENGINE_ARGS}
    policy = {"model_name": "base", "max_total_sequence_length": parity.CONTEXT, "generation": generation}
    policy["dtensor_cfg"] = {"enabled": True, "_v2": True}
    data = {"train": {"dataset_name": "ResponseDataset", "data_path": "train.jsonl"}}
    (folder / "recipe.yaml").write_text(json.dumps({"policy": policy, "data": data}))


def write_dump(folder):
    (folder / "logs").mkdir()
    path = parity.dump(folder / "train.jsonl", parity.model(), parity.model(), names_files=True)
    path.rename(folder / "logs/train_data_step1.jsonl")


def test_parity(tmp_path):
    write_job(tmp_path, parity.model())
    write_dump(tmp_path)
    (tmp_path / "export").symlink_to(changed(parity.model(), lambda tensors: tensors[f"{LAYERS}4.mixer.D"].zero_()))
    with parity.halves_here():
        statuses, printed, _ = manual.run("parity")
    assert statuses == [0, 1, 0]
    manual.assert_shows("parity", printed, figures=False)


def test_the_readmes_commands(tmp_path):
    write_job(tmp_path, parity.model())
    write_dump(tmp_path)
    with parity.halves_here():
        statuses, _, others = manual.commands("".join(manual.blocks("README", "bash")))
    assert statuses == [0, 0, 0, 3]  # two rows are too few for `diagnose`
    # tests/test_install.py installs the package, and tests/doctor/test_demo.py runs the demo.
    assert others == ["pip install '.[audit,recipe]'", "scripts/demo", "scripts/test"]


def test_cluster(tmp_path):
    """The whole page as one script. The container's Pythons are two of our environments."""
    write_job(tmp_path, parity.model())
    copy_of_checkout(tmp_path / "checkout")
    job = "import nemo_automodel_patch.settings as it; print('The job has', it.__file__, it.reporting())"
    programs = {
        "python-DTensorPolicyWorkerV2": f'exec {shlex.join(python_in("automodel-0.6.0"))} "$@"',
        "python-VllmGenerationWorker": f'exec {parity.engine_python(tmp_path, python_in("vllm-0.25.1"))} "$@"',
        "sbatch": 'PYTHONPATH= bash -c "$COMMAND"',
        "uv": shlex.join([sys.executable, "-c", job]),
    }
    (tmp_path / "bin").mkdir()
    for name, line in programs.items():
        parity.script(tmp_path / "bin", line).rename(tmp_path / "bin" / name)
    env = {"SHARED": f"{tmp_path}/shared", "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads this 0 as "do not isolate"
    install, *rest = manual.blocks("cluster", "bash")
    printed = run(["bash", "-ec", "".join([f"(cd checkout\n{install})\n", *rest])], env=env).stdout
    assert "PREDICTED: full protection" in printed and "they agree" in printed
    copy = f"The job has {tmp_path}/shared/patch/nemo_automodel_patch/settings.py"
    assert printed.splitlines()[-2:] == [f"{copy} True", f"{copy} False"]
