"""Every form in which a dataset is kept gives the same findings."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_automodel_patch.tools.audit import json_files
from tests.support.audit import chat, codes, lines
from tests.support.file_server import ONLY_LOOPBACK, serving
from tests.support.processes import run_python
from tests.support.vllm_images import encoded, photo

datasets = pytest.importorskip("datasets")
pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

NAMES = [["small é.png"], ["phone.jpg", "logo.png"], [], ["big.jpg"] * 3]
EXPECTED = [(2, 0, "rotated"), (2, 1, "transparent"), *((4, index, "resized") for index in range(3))]


def rows(cell, column="images"):
    return [
        {"id": f"q{index}", "problem": "<image>" * len(names) + " Which?", column: list(map(cell, names))}
        for index, names in enumerate(NAMES)
    ]


def typed(folder):
    """A column whose name says nothing."""
    content = rows(lambda name: {"bytes": (folder / name).read_bytes(), "path": name}, "inputs")
    return datasets.Dataset.from_list(content).cast_column("inputs", [datasets.Image()])


def save_arrow(folder, path):
    table = pa.Table.from_pylist(rows(str))
    with pa.ipc.new_file(path, table.schema) as file:
        file.write(table)


FORMS = {
    "array": lambda folder, path: path.write_text(json.dumps(rows(str))),
    "indented array": lambda folder, path: path.write_text("\n" + json.dumps(rows(str), indent=2), "utf-16"),
    "indented objects": lambda folder, path: path.write_text("\n".join(json.dumps(e, indent=1) for e in rows(str))),
    "parquet of paths": lambda folder, path: pq.write_table(pa.Table.from_pylist(rows(str)), path, row_group_size=3),
    "parquet of bytes": lambda folder, path: pq.write_table(
        pa.Table.from_pylist(rows(lambda name: (folder / name).read_bytes(), "blobs")), path
    ),
    "parquet of Image": lambda folder, path: typed(folder).to_parquet(path),
    "arrow": save_arrow,
    "save_to_disk": lambda folder, path: typed(folder).save_to_disk(path, num_shards=2),
    "splits": lambda folder, path: datasets.DatasetDict(
        test=typed(folder).select([0]), train=typed(folder)
    ).save_to_disk(path),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(audit, folder, form):
    FORMS[form](folder, folder / "data")
    status, report = audit(folder / "data", "--json")
    assert (status, codes(report), report["summary"]["rows"]) == (1, EXPECTED, 4)
    assert [report["findings"][0][key] for key in ("row", "id", "prompt")] == [1, "q1", "<image><image> Which?"]
    assert audit(folder / "data")[1].startswith("row 1, image 0 (")


def test_a_split_is_chosen_or_listed(audit, folder):
    FORMS["splits"](folder, folder / "data")
    assert audit(folder / "data", "--split", "test")[0] == 0
    status, message = audit(folder / "data", "--split", "validation")
    assert status == 2 and "one of: test, train" in message


def test_messages_in_parquet_have_every_key_in_every_part(audit, folder):
    def row(part):
        return {"messages": [{"role": "user", "content": [{"type": "text", "text": "?"}, part]}]}

    content = [row({"type": "image", "image": {"bytes": (folder / "logo.png").read_bytes()}}), row({"type": "text"})]
    pq.write_table(pa.Table.from_pylist(content), folder / "data")
    assert codes(audit(folder / "data", "--json")[1]) == [(1, 0, "transparent")]


def test_images_under_another_root(audit, folder):
    (folder / "lists").mkdir()
    (data := folder / "lists/data.jsonl").write_text(lines(*rows(str)))
    assert set(audit(data, "--json")[1]["summary"]["rows_by_code"]) == {"unreadable"}
    assert codes(audit(data, "--json", "--image-root", folder)[1]) == EXPECTED
    assert "is not a folder" in audit(data, "--image-root", folder / "none")[1]


@pytest.mark.parametrize("name", ["train.jsonl", "nowhere/train.parquet", "tests/train", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_name_on_the_hub(audit, name):
    status, message = audit(Path(name), "--offline")
    assert status == 2 and f"{name}: there is no such file or folder" in message


def test_urls_are_fetched_unless_offline(audit, folder):
    (folder / "noise.jpg").write_bytes(encoded(photo(900, 1200), "JPEG", quality=100))
    (folder / "noise.png").write_bytes(encoded(photo(500, 500)))
    with serving(folder) as server:
        content = lines(*rows(lambda name: f"{server.url}/{name}"))
        assert set(audit(content, "--json", "--offline")[1]["summary"]["rows_by_code"]) == {"remote"}
        assert not server.asked
        assert codes(audit(content, "--json")[1]) == EXPECTED

        server.asked.clear()
        report = audit(
            lines(chat(*(f"{server.url}/{name}" for name in ("noise.jpg", "noise.png", "no.png")))), "--json"
        )[1]
    assert codes(report) == [(1, 2, "unreadable")] and "404" in report["findings"][0]["detail"]
    assert server.asked.count("/noise.jpg") == 1


def test_names_on_the_hub_are_streamed_or_taken_from_the_cache_without_torch(folder):
    hub = folder / "hub"
    for name in ("team/shapes/data", "team/loose/train", "team/omni"):
        (hub / name).mkdir(parents=True)
    typed(folder).to_parquet(hub / "team/shapes/data/test-00000-of-00001.parquet")
    typed(folder).select([0]).to_parquet(hub / "team/shapes/data/train-00000-of-00001.parquet")
    shutil.copy(folder / "phone.jpg", hub / "team/loose/train")
    shutil.copy(folder / "config.json", hub / "team/omni")
    (hub / "team/omni/model.safetensors").write_bytes(b"weights")
    code = """
import contextlib, glob, io, json, sys
from nemo_automodel_patch.cli.main import main

def audit(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["audit", *words, "--model", "team/omni", "--max-model-len", "8192", "--json"])
    print(json.dumps(err.getvalue() if status == 2 else json.loads(out.getvalue())))

audit("team/shapes", "--split", "test")
audit("hub/team/shapes", "--split", "test")
audit("team/loose")
audit("team/absent")
audit("team/shapes", "--offline")
assert "torch" not in sys.modules and not glob.glob("cache/**/*.arrow", recursive=True)
import datasets
datasets.config.TORCH_AVAILABLE = False
datasets.load_dataset("team/shapes")
audit("team/shapes", "--split", "test", "--offline")
"""
    with serving(hub) as server:
        env = {"HF_ENDPOINT": server.url, "HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        printed = run_python(ONLY_LOOPBACK + code, cwd=folder, env=env).stdout
    streamed, cloned, loose, absent, uncached, cached = map(json.loads, printed.splitlines())
    assert codes(streamed) == codes(cloned) == codes(cached) == EXPECTED
    assert streamed["datasets"][0]["name"] == "team/shapes[test]"
    assert codes(loose) == [(1, 0, "rotated")]
    assert "error: team/absent: " in absent and "error: team/shapes: " in uncached and "Traceback" not in uncached
    assert not [path for path in server.asked if path.endswith(".safetensors")]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\]é😀'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({"a": VALUES}), max_size=5), st.integers(1, 40), st.sampled_from([None, 0, 2]))
def test_an_array_is_read_whole_wherever_the_blocks_end(content, block, indent):
    file = io.TextIOWrapper(io.BytesIO(json.dumps(content, indent=indent).encode()), "utf-8")
    with mock.patch.object(json_files, "_BLOCK", block), mock.patch.object(json_files, "_START", block):
        found, _ = json_files.read(file, quirks := set())
        assert [row.content for row in found] == content and not quirks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("value", ["NaN", "-Infinity", '"a\ttab"', r'"half an emoji \ud83d"', "1" + "0" * 30])
def test_an_array_may_hold_what_python_reads_and_end_in_a_comma(audit, encoding, value):
    content = f'[{{"note": {value}, "image": "small é.png"}}, {{"image": "phone.jpg"}},]'
    assert codes(audit(content.encode(encoding), "--json")[1]) == [(2, 0, "rotated")]
