"""`audit --config`, and what NeMo-RL's loaders do to images."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import yaml

from nemo_automodel_patch.media.image import sources
from nemo_automodel_patch.rollout import ImageSettings
from nemo_automodel_patch.tools.audit.recipe import read_recipe
from tests.support.audit import chat, codes, lines, responses
from tests.support.vllm_images import awkward_files, data_url, logo

needs_nemo_rl = pytest.mark.skipif(importlib.util.find_spec("nemo_rl") is None, reason="NeMo-RL is not on the path")
PLAIN = {"processor": "vlm_hf_data_processor"}


@pytest.fixture
def recipe(folder):
    """Writes a recipe that inherits its model and lengths, and lies below the paths that it names."""

    def write(train, default=PLAIN, validation=None, **engine):
        length = "${policy.max_total_sequence_length}"
        generation = {"vllm_cfg": {"max_model_len": length}, "vllm_kwargs": engine}
        policy = {"model_name": str(folder), "max_total_sequence_length": 8192, "generation": generation}
        data = {"train": train, "validation": validation, "default": default, "max_input_seq_length": length}
        (folder / "configs").mkdir(exist_ok=True)
        (folder / "configs/base.yaml").write_text(yaml.safe_dump({"policy": policy}))
        (folder / "configs/recipe.yaml").write_text(yaml.safe_dump({"defaults": "base.yaml", "data": data}))
        return "--config", folder / "configs/recipe.yaml"

    return write


def test_the_model_the_lengths_and_every_dataset_come_from_the_recipe(audit, folder, recipe):
    (folder / "a.jsonl").write_text(lines(responses(*["big.jpg"] * 3)))
    (folder / "b.jsonl").write_text(lines(responses("big.jpg"), responses("none.png")))
    sets = [{"data_path": "a.jsonl"}, {"data_path": "b.jsonl"}]
    config = recipe(sets, {"dataset_name": "NemoGymDataset"}, validation=sets[0])
    report = audit(None, *config, "--json")[1]
    assert [(Path(each["name"]).name, each["rows"]) for each in report["datasets"]] == [("a.jsonl", 1), ("b.jsonl", 2)]
    assert report["summary"]["rows_by_code"] == {"resized": 1, "unreadable": 1}
    assert "b.jsonl, line 2, image 0 (none.png)" in audit(None, *config)[1]
    for longer in (["policy.max_total_sequence_length=16384"], ["--max-model-len", 16384]):
        assert audit(None, *config, *longer, "--json")[1]["summary"]["rows_by_code"] == {"unreadable": 1}
    assert audit(None, *config, folder / "a.jsonl", "--json")[1]["summary"]["rows"] == 1


def test_gym_flattens_files_and_passes_data_urls_on(audit, folder, recipe):
    (folder / "data.jsonl").write_text(lines(responses("logo.png", "phone.jpg"), responses(data_url(logo()))))
    train = {"dataset_name": "NemoGymDataset", "data_path": "data.jsonl"}
    assert codes(audit(None, *recipe(train), "--json")[1]) == [(2, 0, "transparent")]
    black = {"image": {"rgba_background_color": [0, 0, 0]}}
    report = audit(None, *recipe(train, media_io_kwargs=black), "--json")[1]
    assert "over the colour (0, 0, 0)" in report["findings"][0]["detail"]  # its outline is half clear


@pytest.mark.parametrize(
    ("name", "found"),
    [("clevr-cogent", []), ("geometry3k", []), ("refcoco", []), ("mmpr-tiny", [(2, 0, "rotated")])],
)
def test_a_loader_that_drops_transparency_for_both_sides(audit, folder, recipe, name, found):
    content = lines({"problem": "?", "image": "logo.png"}, {"problem": "?", "image": "phone.jpg"})
    assert codes(audit(content, "--json")[1]) == [(1, 0, "transparent"), (2, 0, "rotated")]
    assert codes(audit(content, "--json", *recipe({"dataset_name": name}))[1]) == found


def test_mmpr_is_read_where_its_loader_unpacked_it(audit, folder, recipe):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    config = recipe({"dataset_name": "mmpr-tiny", "download_dir": str(folder)})
    assert "first run unpacks it there" in audit(None, *config)[1]
    content = [{"prompt": "<image><image>", "images": [{"path": "phone.jpg"}] * number} for number in (2, 1)]
    pq.write_table(pa.Table.from_pylist(content), folder / "mmpr_tiny.parquet")
    report = audit(None, *config, "--json", "--html", folder / "page.html")[1]
    assert (codes(report), report["datasets"][0]["skipped"]) == ([(2, 0, "rotated")], 1)
    assert (folder / "page.html").read_text().count("<img") == 2


def test_the_trainers_and_the_engines_limits(audit, folder, recipe):
    (folder / "data.jsonl").write_text(lines(chat("small é.png"), chat("big.jpg"), chat(*["small é.png"] * 3)))
    (folder / "prompt.txt").write_text("Think. " * 900 + "{}")
    train = {"dataset_name": "ResponseDataset", "data_path": "data.jsonl", "prompt_file": None}
    config = recipe(train, {"prompt_file": "prompt.txt"}, limit_mm_per_prompt={"image": 2, "video": {"count": 1}})
    report = audit(None, *config, "data.max_input_seq_length=1024", "--json")[1]
    assert codes(report) == [(2, None, "too-long"), (3, None, "refused")]
    assert "NeMo-RL masks" in report["findings"][0]["detail"]
    report = audit(None, *config, "data.max_input_seq_length=1024", "~data.train.prompt_file", "--json")[1]
    assert (1, None, "too-long") in codes(report)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["policy.model_name=/no/such"], "give one to --model"),
        (["policy.max_total_sequence_length=long"], "must be a positive whole number"),
        (["data.train.dataset_name=daily-omni"], "name its file or folder as DATA"),
        (["data.train.data_path=/no/such.jsonl"], "no such file"),
        (["policy.colour=red"], "the recipe has no `policy.colour`"),
        (["one", "two"], "one: there is no such file or folder; two: there is no"),
    ],
)
def test_a_recipe_that_cannot_be_audited(audit, folder, recipe, words, message):
    (folder / "data.jsonl").write_text(lines(chat("big.jpg")))
    status, printed = audit(None, *recipe({"dataset_name": "ResponseDataset", "data_path": "data.jsonl"}), *words)
    assert status == 2 and message in printed


def test_a_loader_of_the_users_own_is_said_to_be_unknown(audit, recipe):
    assert audit(lines(chat("logo.png")), *recipe({"dataset_name": "mine.Pictures"}, {}))[0] == 1
    assert "what `mine.Pictures` does to images is not known" in audit.printed.err


def test_without_a_recipe_the_three_arguments_are_needed(audit):
    status, message = audit(None, "data.jsonl")
    assert status == 2 and "--model and --max-model-len" in message


def handed_on(name, path):
    """What NeMo-RL's own code gives the learner, and what it gives vLLM."""
    from datasets import Image as Column
    from nemo_rl.data import multimodal_utils
    from nemo_rl.data.datasets.response_datasets import clevr, geometry3k, mmpr_tiny, refcoco

    if name == "NemoGymDataset":
        (row,) = multimodal_utils.encode_images_in_examples([responses(str(path))])
        url = row["responses_create_params"]["input"][0]["content"][0]["image_url"]
        return multimodal_utils.resolve_to_image(url), url
    decoded = Column().decode_example({"bytes": path.read_bytes(), "path": None})
    row = dict.fromkeys(("problem", "question", "answer", "solution", "task_name", "split"), "")
    row |= {"image": decoded, "image_path": path, "captions": [""], "bbox": [0] * 4}
    formats = {
        "clevr-cogent": clevr.format_clevr_cogent_dataset,
        "geometry3k": geometry3k.format_geometry3k_dataset,
        "refcoco": refcoco.format_refcoco_dataset,
        "mmpr-tiny": mmpr_tiny.format_mmpr_tiny_dataset,
    }
    made = formats[name](row | {"images": [str(path) if name == "mmpr-tiny" else decoded]})
    image = multimodal_utils.resolve_to_image(made["messages"][0]["content"][0]["image"])
    return image, image


@needs_nemo_rl
@pytest.mark.parametrize("name", ["clevr-cogent", "geometry3k", "refcoco", "mmpr-tiny", "NemoGymDataset"])
def test_findings_are_where_the_real_loaders_leave_a_difference(audit, folder, recipe, name):
    files = {file: content for file, content in awkward_files().items() if file != "cmyk.jpg"}  # PNG has no CMYK
    expected = []
    for file, content in files.items():
        (folder / file).write_bytes(content)
        learner, sent = handed_on(name, folder / file)
        if not np.array_equal(sources.load(0, sent, ImageSettings()), learner):
            expected.append(file)
    report = audit(lines(*map(responses, files)), "--json", *recipe({"dataset_name": name}))[1]
    assert [finding["source"] for finding in report["findings"] if "erased" not in finding["code"]] == expected
    assert bool(expected) == (name == "mmpr-tiny")


@needs_nemo_rl
def test_every_shipped_recipe_is_read():
    import nemo_rl

    paths = list((Path(nemo_rl.__file__).resolve().parents[1] / "examples/configs/recipes/vlm").glob("*.yaml"))
    assert paths
    for path in paths:
        recipe = read_recipe(path, (), "data.jsonl")
        assert recipe.model and recipe.max_model_len and recipe.datasets[0].loader.opaque, path.name
    recipe = read_recipe(next(path for path in paths if "gemma4" in path.name), (), None)
    assert [(each.where, each.split) for each in recipe.datasets] == [
        ("hiyouga/geometry3k", s) for s in ("train", "test")
    ]
    assert (recipe.max_model_len, recipe.max_prompt) == (3072, 1024) and "{}" in recipe.datasets[0].template
