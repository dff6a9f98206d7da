"""No output holds a URL's secret, `--offline` makes no request, and only its owner can read what a tool writes."""

import json
import os
import socket
import stat
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from nemo_automodel_patch import errors, rollout
from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.integrations.vllm import observe, read_render_reply
from tests.support import dumps
from tests.support.audit import chat, codes, lines
from tests.support.file_server import serving
from tests.support.parity import script

SECRET = "s3cr3t"
BASIC = "Basic YW5uOnMzY3IzdA=="  # ann:s3cr3t
SIGNED = f"X-Amz-Expires=60&X-Amz-Signature={SECRET}"


def private(url):
    return url.replace("://", f"://ann:{SECRET}@")


@pytest.fixture(autouse=True)
def resolved(monkeypatch):
    """The names that were looked up. None of them reaches a real resolver."""
    names, resolve = [], socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        names.append(host)
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(f"{host} is not loopback")
        return resolve("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NETRC", os.devnull)
    return names


@pytest.fixture
def closed():
    """The address of a port of ours on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def shown(raised):
    """What Python prints for an error, without the lines of source code."""
    return "\n".join(line for line in traceback.format_exception(raised.value) if not line.startswith("  File"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://ann:pw@host/a.png?sig=1&b=2#c", "https://***@host/a.png?***"),
        ("at ftp://token@host, then 's3://b/k?sig=1'.", "at ftp://***@host, then 's3://b/k?***'."),
        ("http://ann:p@ss@[::1]:80/a", "http://***@[::1]:80/a"),
        ("http://ann:p/s s?#@host/a", "http://***@host/a"),
        ("https:/ann:pw@host/a.png", "https:/***@host/a.png"),
        ("https://host/my file.png?name=a b&sig=1", "https://host/my file.png?*** b&***"),
        ("retries exceeded with url: /a.png?token (Caused by", "retries exceeded with url: /a.png?*** (Caused by"),
        ("https://host/a.png#access_token=1", "https://host/a.png#***"),
        ("http://host:8000/logo@2x.png, from ann@host", None),
        ("file:///home/ann@work/a.png", None),
        ("Is it 1/2? Why?Say so, Q&A #1. 这是什么?请算x=3", None),
    ],
)
def test_secrets_are_hidden_and_the_rest_stays(text, expected):
    assert errors.printable(text) == errors.printable(errors.printable(text)) == (expected or text)


AROUND = st.text("ab1 :/?#@&=%.'\"()é", max_size=8)


@given(AROUND, st.text("ab1:@%.!$é", max_size=5), st.text("ab1 /%.é", max_size=8), AROUND, AROUND)
def test_whatever_surrounds_a_secret_it_is_hidden(before, password, path, value, after):
    url = f"https://ann:{password}{SECRET}{password}@host/{path}?a={value}&sig={SECRET}"
    assert SECRET not in errors.printable(f"{before} {url} {after}")


def test_audit_fetches_a_url_with_credentials_as_requests_does(audit, folder, resolved):
    with serving(folder, BASIC) as server:
        url = f"{private(server.url)}/small é.png?{SIGNED}%2B/+"
        assert requests.get(url).ok
        status, report = audit(lines(chat(url)), "--json", "--drop-list", folder / "drop.jsonl")
    assert (status, report["findings"], (folder / "drop.jsonl").read_text()) == (0, [], "")
    assert server.heard == [server.heard[0]] * 2 and set(resolved) == {"127.0.0.1"}


def test_credentials_follow_a_redirect_only_to_the_same_host(audit, folder):
    with serving(folder) as other:
        moved = {"/near": "/phone.jpg", "/far": f"http://localhost:{other.server_port}/phone.jpg"}
        with serving(folder, BASIC, moved) as server:
            report = audit(lines(*(chat(private(server.url) + path) for path in moved)), "--json")[1]
    assert codes(report) == [(1, 0, "rotated"), (2, 0, "rotated")]
    assert {each.authorization for each in server.heard} == {BASIC}
    assert other.heard == [("/phone.jpg", "", None)]


@pytest.mark.parametrize("options", [(), ("--json",), ("--offline",)], ids=str)
def test_audit_shows_no_secret(audit, folder, closed, options):
    page, drops = folder / "page.html", folder / "drop.jsonl"
    with serving(folder) as server:
        urls = [f"{private(root)}/{name}?{SIGNED}" for root in (server.url, closed) for name in ("phone.jpg", "no.png")]
        urls += [f"{server.url}/phone.jpg?{'a' * 300}&sig={SECRET}", f"{closed}/a.png?{SECRET}"]
        urls += [f"http://ann:{SECRET}/x@127.0.0.1/a.png", f"s3://ann:{SECRET}@b/a.png", f"az://b/a.png?{SIGNED}"]
        prompt = f"{'Look at this. ' * 3}http://a:{SECRET}{'x' * 300}@host"  # it is cut before the @
        rows = [{"id": url, "prompt": prompt, "image": url} for url in urls]
        rows += [{"prompt": "a", kind: urls[1]} for kind in ("video", "audio")]
        rows += [chat("phone.jpg") | {"response": {"page": f"{private(server.url)}/logo.png"}}]
        missing = f"{private(closed)}/more.jsonl?{SIGNED}"
        (folder / "data.jsonl").write_text(lines(*rows))
        words = "--model", folder, "--max-model-len", 8192, "--html", page, "--drop-list", drops
        audit(None, folder / "data.jsonl", missing, *words, *options)
    outputs = [*audit.printed, page.read_text(), drops.read_text()]
    assert [SECRET in each for each in outputs] == [False] * 4
    assert "***" in drops.read_text() and "127.0.0.1" in audit.printed.out


@pytest.mark.parametrize("options", [(), ("--json",)], ids=str)
def test_diagnose_shows_no_secret(tmp_path, capsys, options):
    url = f"https://ann:{SECRET}@host/a.png?{SIGNED}"
    text = f"{'Look at this. ' * 5}https://ann:{SECRET}{'x' * 50}@host"  # it is cut before the @
    content = [{"type": "image", "image": url}, {"type": "text", "text": text}]
    dumps.write(tmp_path, [dumps.rollout(dumps.prompt(64), [0.5] * 9, content=content)])
    main(["diagnose", str(tmp_path), "--html", str(tmp_path / "page.html"), *options])
    for output in ("".join(capsys.readouterr()), (tmp_path / "page.html").read_text()):
        assert SECRET not in output and "host/a.png" in output


@pytest.mark.parametrize(
    "words", ["diagnose {}", "doctor --config {}", "demo --no={}", "parity {0} --model {0} --json"]
)
def test_an_error_about_an_argument_shows_no_secret(words, capsys):
    try:
        status = main(words.format(f"https://ann:{SECRET}@host/a?{SIGNED}").split())
    except SystemExit as stop:
        status = stop.code
    printed = "".join(capsys.readouterr())
    assert status == 2 and SECRET not in printed and "host/a" in printed


@pytest.mark.parametrize("words", ["diagnose a", "audit a --model b --max-model-len 1", "parity a"])
def test_the_traceback_of_an_unexpected_error_shows_no_secret(words, capsys):
    error = KeyError("a fault")
    error.__cause__ = OSError(f"https://host/a?{SIGNED}")
    with (
        mock.patch("nemo_automodel_patch.tools.audit.options.recipe_of", side_effect=error),
        mock.patch("nemo_automodel_patch.tools.diagnose.dump.find", side_effect=error),
    ):
        assert main(words.split()) == 2
    printed = capsys.readouterr().err
    assert "Traceback" in printed and "https://host/a" in printed and SECRET not in printed


def test_observe_sends_its_credentials_and_shows_none(tmp_path, closed, resolved):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/models").write_text(json.dumps({"data": [{"id": "toy", "max_model_len": 8192}]}))
    with serving(tmp_path, BASIC) as server:
        for address, key, words in [
            (f"{private(server.url)}/v1?{SIGNED}", None, "render.* answered 404"),
            (f"{private(server.url)}?{SIGNED}", "key", "models.* answered 401"),
            (f"{private(closed)}?{SIGNED}", None, "refused"),
            (f"http://ann:{SECRET}/x@127.0.0.1", None, "malformed"),
            (f"ann:{SECRET}@127.0.0.1", None, "starts with http"),
        ]:
            with pytest.raises((OSError, ValueError), match=words) as raised:
                observe(address, api_key=key)
            assert SECRET not in shown(raised)
    paths = "/v1/models", "/v1/chat/completions/render"
    assert server.heard == [*((path, SIGNED, BASIC) for path in paths), (paths[0], SIGNED, "Bearer key")]
    assert set(resolved) == {"127.0.0.1"}


@pytest.mark.parametrize("settings", [rollout.ImageSettings(), rollout.VideoSettings(), rollout.SoundSettings()])
@pytest.mark.parametrize("source", [f"az://ann:{SECRET}@host/a", Path(f"https://host/a?{SIGNED}")], ids=["az", "Path"])
def test_a_source_that_cannot_be_read_shows_no_secret(source, settings):
    with pytest.raises(ValueError, match=r"No such file.*host/a") as raised:
        rollout.reproduce([source], [256], settings)
    assert SECRET not in shown(raised)


def test_the_runtimes_errors_and_logs_show_no_secret(warnings, caplog):
    url = f"https://ann:{SECRET}@host/a?{SIGNED}"
    misfit = errors.AlignmentError(url, [errors.Misfit(detail=url)])
    with pytest.raises(ValueError) as raised:
        read_render_reply({"error": f"cannot fetch {url}"}, rollout.ImageSettings())
    errors.log(url, error=OSError(url))
    for each in (misfit, vars(misfit), errors.refusal("a job", url), errors.CheckpointError(url), raised.value):
        assert SECRET not in repr(each) and "host/a" in repr(each)
    assert SECRET not in caplog.text and caplog.text.count("host/a") == 2


@pytest.fixture
def parity(folder, capsys, monkeypatch):
    """Runs the engine's half of `parity`, with these lines of shell as the engine. Returns all that was printed."""
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    (folder / "config.json").write_text(json.dumps({"architectures": ["NemotronH_Omni_Reasoning_V3"]}))

    def command(*words, engine="exit 1"):
        more = "--model", folder, "--half", "engine", "--trace", folder / "trace"
        main(["parity", *map(str, [*words, *more, "--engine-python", script(folder, engine)])])
        return "".join(capsys.readouterr())

    return command


FINISH = "Trace(job['trace']).finish({'notes': []})"
FINISHES = f"""exec {sys.executable} -c "from nemo_automodel_patch.tools.parity import halves, trace
halves.serve(lambda job, _: trace.{FINISH})" "$3"
"""


@pytest.mark.parametrize(
    "engine", [FINISHES, f"echo 'OSError: https://host/a?{SIGNED}'; exit 1"], ids=["ends", "fails"]
)
def test_parity_leaves_no_secret_in_its_output_its_trace_or_its_log(parity, folder, engine):
    with serving(folder, BASIC) as server:
        urls = [f"{private(server.url)}/{name}?{SIGNED}" for name in ("phone.jpg", "no.png")]
        (folder / "data.jsonl").write_text(lines(*({"prompt": f"See {url}", "image": url} for url in urls)))
        printed = parity(folder / "data.jsonl", engine=engine)
    written = b"".join(file.read_bytes() for file in [*folder.glob("trace/*"), *folder.glob("parity-*.log")])
    assert ("404" if engine == FINISHES else "host/a") in printed and SECRET not in printed
    assert (folder / "phone.jpg").read_bytes() in written and SECRET.encode() not in written


def test_parity_offline_does_not_fetch_a_dumps_urls(parity, folder):
    Tokenizer(WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    with serving(folder) as server:
        rows = [[{"type": "image", "image": name}] for name in (f"{server.url}/phone.jpg", "phone.jpg")]
        dump = dumps.write(folder, [dumps.rollout(dumps.prompt(64), [0.5], content=each) for each in rows])
        printed = parity("--dump", dump, "--offline", engine=FINISHES)
        assert server.asked == [] and "1 row could not be used" in printed
        (folder / "trace").rename(folder / "first")
        assert "could not be used" not in parity("--dump", dump, engine=FINISHES) and server.asked


def test_parity_offline_keeps_the_engine_from_the_hub(parity, folder, monkeypatch):
    (folder / "data.jsonl").write_text('{"prompt": "abc"}')
    (folder / "team/omni").mkdir(parents=True)
    (folder / "team/omni/config.json").write_text("{}")
    code = "import huggingface_hub as hub; hub.hf_hub_download('team/omni', 'config.json')"
    engine = f'echo "$VLLM_NO_USAGE_STATS" > {folder}/stats; {sys.executable} -c "{code}"; exit 1'
    with serving(folder) as server:
        online = {"HF_ENDPOINT": server.url, "HF_HOME": folder / "cache", "HF_HUB_OFFLINE": 0, "VLLM_NO_USAGE_STATS": 0}
        for name, value in (online | {"HF_HUB_DISABLE_TELEMETRY": 1}).items():
            monkeypatch.setenv(name, str(value))
        parity(folder / "data.jsonl", "--offline", engine=engine)
        assert server.asked == [] and (folder / "stats").read_text() == "1\n"
        (folder / "trace").rename(folder / "first")
        parity(folder / "data.jsonl", engine=engine)
        assert "/team/omni/resolve/main/config.json" in server.asked


@pytest.mark.one_vllm  # for aiohttp, without which `datasets` follows no URL
@pytest.mark.parametrize("place", ["card", "cell"])
def test_audit_offline_does_not_let_the_dataset_library_follow_a_url(audit, folder, place, monkeypatch):
    import datasets
    import pyarrow.parquet

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    (data := folder / "set").mkdir()
    with serving(folder) as server:
        if place == "card":
            card = {"configs": [{"config_name": "default", "data_files": f"{server.url}/rows.jsonl"}]}
            (data / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
        else:
            cells = {"image": [{"path": f"zip://a.png::{server.url}/a.zip", "bytes": None}]}
            schema = datasets.Features(image=datasets.Image()).arrow_schema
            pyarrow.parquet.write_table(pyarrow.table(cells, schema), data / "train.parquet")
        assert audit(data, "--offline")[0] == 2 and server.asked == []
        audit(data)
        assert server.asked


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "from an earlier run"])
def test_only_its_owner_can_read_what_a_tool_writes(audit, parity, folder, usual_umask, is_there):
    page, drops, plots, trace = (folder / name for name in ("page.html", "drop.jsonl", "plots.html", "trace"))
    if is_there:
        trace.mkdir()
        for file in (page, drops, plots):
            file.write_text("old")
    (folder / "data.jsonl").write_text(lines(chat("phone.jpg")))
    limits = {"vision_config": {"args": {"min_num_patches": 1024, "max_num_patches": 13312}}}
    parity(folder / "data.jsonl", engine=FINISHES)
    (folder / "config.json").write_text(json.dumps(limits))
    audit(folder / "data.jsonl", "--html", page, "--drop-list", drops)
    main(["diagnose", str(dumps.write(folder, [dumps.rollout([1], [0.5])])), "--html", str(plots)])
    assert [mode(file) for file in (page, drops, plots, *trace.iterdir())] == [0o600] * 6 and mode(trace) == 0o700
