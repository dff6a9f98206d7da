"""The `parity` command: runs a few rows through a real vLLM and the real learner, and names where they first part."""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import signal
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...checkpoint import origin, peft, saves
from ...errors import printable, traceback_of
from ...families.family import Family, Placeholder
from ...media.settings import read_json
from ..audit import options
from ..audit.auditor import tokenizer_in
from ..audit.recipe import Recipe
from ..common import aligned, as_json, check_destinations, note, progress_bar, whole_number, wrapped, write_page
from . import asked, families, halves, page, picking, verdict
from .trace import Row, Trace

AGREE, DIFFERENT, ERROR, PARTIAL = 0, 1, 2, 3
_CONTEXT = 8192
_DTYPES = ("bfloat16", "float16", "float32")
_ONE_COPY = ("pipeline_parallel_size", "data_parallel_size")  # the trace is taken on a rank that sees every layer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s DATASET --model DIR [OPTION ...]\n"
        "       %(prog)s [DATASET] --config RECIPE [KEY=VALUE ...] [OPTION ...]\n"
        "       %(prog)s [DATASET] --dump FILE --model DIR [OPTION ...]"
    )
    parser.epilog = (
        "Exits with 0 if the two sides agree, 1 if they differ, 2 if it could not run, "
        "and 3 if it found no difference but could not compare everything."
    )
    add, positive = parser.add_argument, partial(whole_number, least=1)
    add("data", metavar="DATASET", nargs="?", help="rows in any form that `audit` reads")
    add("--model", metavar="DIR", help="the learner's checkpoint or LoRA save: a folder, or a name on the hub")
    add("--base", metavar="DIR", help="the checkpoint that a LoRA was trained on (default: the one that it names)")
    add("--generator-model", metavar="DIR", help="vLLM's checkpoint, such as an export or a merge (default: the same)")
    add(
        "--config",
        metavar=("RECIPE", "KEY=VALUE"),
        nargs="+",
        help="a NeMo-RL or Prime-RL recipe: the data, model and engine",
    )
    add("--dump", metavar="FILE", type=Path, help="score this training dump's worst rows; --model is its step's")
    add("--max-model-len", metavar="N", type=positive, help=f"the generator's context (default: {_CONTEXT})")
    add("--dtype", choices=_DTYPES, help="of both sides (default: the checkpoint's)")
    add("--temperature", metavar="X", type=_positive, help="of both sides (default: the recipe's, or 1)")
    add("--trust-remote-code", action="store_true", help="run the checkpoint's own config, processor and tower")
    add("--engine-args", metavar="JSON", type=_json_object, default={}, help="more arguments for `vllm.LLM`")
    add("--engine-python", metavar="PATH", default=sys.executable, help="the interpreter that has vLLM (default: this)")
    add("--device", help="the learner's (default: cuda if there is one, else cpu)")
    add("--rows", metavar="N", type=positive, default=6, help="how many rows (default: %(default)s)")
    add("--tokens", metavar="N", type=partial(whole_number, least=2), default=64, help="to sample (default: 64)")
    add("--seed", metavar="N", type=whole_number, default=0, help="of the sampling")
    add("--trace", metavar="DIR", type=Path, help="keep the engine's trace in this new folder")
    add("--trace-gb", metavar="X", type=_positive, default=4, help="the most that its layers take (default: 4)")
    add("--half", choices=("engine", "learner"), help="only write the --trace, or only score it")
    options.configure(parser)
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--html", metavar="FILE", type=Path, help="write a page with a plot of the gap by layer")


def run(arguments: argparse.Namespace) -> int:
    """Every failure returns `ERROR`, because an uncaught one would exit with 1, as a difference does."""
    # A scheduler's kill or a lost terminal must free the trace. Under `nohup`, the run goes on.
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        return _run(arguments)
    except (ImportError, OSError, ValueError) as error:
        message = str(error)
    except Exception as error:
        print(traceback_of(error), file=sys.stderr)
        message = f"parity failed unexpectedly: {type(error).__name__}: {error}"
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if arguments.json:
        print(as_json({"version": verdict.VERSION, "error": message}))
    print("error:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    return ERROR


def _run(arguments: argparse.Namespace) -> int:
    if arguments.half and not arguments.trace:
        raise ValueError("--half needs --trace DIR")
    if not (arguments.data or arguments.config or arguments.dump or arguments.half == "learner"):
        raise ValueError("give a DATASET, --config RECIPE or --dump FILE")
    recipe = options.recipe_of(arguments) if arguments.data or arguments.config else Recipe()
    model = arguments.model or recipe.model
    if not model:
        raise ValueError("give the learner's checkpoint: --model DIR")
    adapter, base = _lora(arguments, model)
    folder = options.checkpoint(base or model, arguments.offline)
    family = families.of_folder(folder)
    if family.strict and arguments.half != "engine" and importlib.util.find_spec("nemo_automodel") is None:
        raise ValueError(
            "nemo-automodel is not installed in this environment. Run this in the learner's, with --engine-python "
            f"{sys.executable}; or here with --half engine --trace DIR, and there with --half learner."
        )
    inputs = [each.where for each in recipe.datasets] + [arguments.dump, folder, *(arguments.config or ())[:1]]
    check_destinations({"--html": arguments.html}, [Path(each) for each in inputs if each])

    with _trace(arguments) as trace:
        job = {name: getattr(arguments, name) for name in ("trust_remote_code", "offline", "device", "rows", "tokens")}
        job |= {"trace_gb": arguments.trace_gb, "trace": str(trace.folder)}
        job |= {"model": model, "adapter": adapter, "base": base}
        if arguments.half == "learner":
            files = _files_of_trace(arguments, trace, job)
        else:
            job |= _engine_job(arguments, recipe, model, folder, family, trace)
            files = _rehearse(job) if arguments.half is None else {}
            _half("engine", arguments.engine_python, job)
        if arguments.half == "engine":
            for part in (job["asked"], trace.engine()):
                for text in [*part["notes"], *part.get("not_compared", ())]:
                    note(f"note: {text}")
            note(f"Wrote {trace.folder}. Score it with: parity --half learner --trace {trace.folder} --model {model}")
            return AGREE
        report = verdict.build(trace.rows(), trace.engine(), _half("learner", sys.executable, job), files)

    print(*[as_json(report, allow_nan=False)] if arguments.json else map(printable, _lines(report)), sep="\n")
    if arguments.html:
        write_page(arguments.html, page.render(report))
    return {verdict.AGREE: AGREE, verdict.PARTIAL: PARTIAL}.get(report["verdict"]["code"], DIFFERENT)


def _lora(arguments: argparse.Namespace, model: str) -> tuple[str | None, str | None]:
    """If `model` is a LoRA, returns the folder of its weights and its base."""
    weights = Path(model, saves.PRIME_ADAPTER)
    weights = weights if weights.is_dir() else saves.weights_in(Path(model))
    if not (weights / peft.CONFIG).exists():
        if arguments.base:
            raise ValueError(f"--base goes with a LoRA, and {model} has no {peft.CONFIG}")
        return None, None
    if not (base := arguments.base or origin.base_of(weights)):
        raise ValueError(f"{model} is a LoRA whose base is not on this machine.\nFix: {origin.ASK}")
    if not arguments.generator_model and arguments.half != "learner":
        raise ValueError(f"{model} is a LoRA. Give vLLM its merge: --generator-model DIR")
    return str(weights), str(base)


def _engine_job(
    arguments: argparse.Namespace, recipe: Recipe, model: str, folder: Path, family: Family, trace: Trace
) -> dict[str, Any]:
    """Writes the rows to the trace, and returns what else the engine's half needs."""
    generator = arguments.generator_model or model
    families.require_same(families.of_folder(options.checkpoint(generator, arguments.offline)).name, family.name)
    wanted, defaults = _asked(arguments)
    engine_args = _engine_args(arguments, defaults | dict(recipe.engine), recipe, folder)
    rows, left_out = _rows(arguments, recipe, folder, family)
    trace.write_rows(rows)

    unrun, notes = list(wanted.not_compared), list(recipe.notes)
    unrun += [f"vLLM's `{name}` of {value}" for name, value in recipe.engine.items() if engine_args[name] != value]
    if unrun and arguments.dump:  # its log-probs are the real job's
        notes.append(f"Only the dump's own log-probs come from {'; '.join(unrun)}.")
    elif unrun:
        left_out.insert(0, f"The recipe asks for {'; '.join(unrun)}.")
    if not arguments.dump and not any(row.files for row in rows):
        notes.append("No row has media, so only text was compared. If they have, name their column: --image-column.")
    wanted = dataclasses.replace(
        wanted,
        temperature=arguments.temperature or wanted.temperature,
        raw_logprobs=engine_args.get("logprobs_mode") == "raw_logprobs",
        notes=notes,
        not_compared=left_out,
    )
    job = {"generator_model": generator, "engine_args": engine_args, "dtype": engine_args["dtype"]}
    return job | {"asked": dataclasses.asdict(wanted)}


def _asked(arguments: argparse.Namespace) -> tuple[asked.Asked, dict[str, str]]:
    if not arguments.config:
        return asked.Asked(), {}
    path, overrides, _ = options.config_of(arguments)
    return asked.of_recipe(path, overrides)


def _files_of_trace(arguments: argparse.Namespace, trace: Trace, job: dict[str, Any]) -> dict[str, Any]:
    """Checks a trace that was made elsewhere, and compares the two checkpoints if both are here."""
    trace.verify()
    engine = trace.engine()
    generator = arguments.generator_model or engine["model"]
    if generator == job["model"]:
        return {"differences": []}
    if not arguments.generator_model and not Path(generator).is_dir():
        return {"differences": [], "notes": [f"{generator} is not here, so its files were not compared."]}
    return _rehearse(job | {"generator_model": generator, "dtype": engine["dtype"], "asked": engine.get("asked", {})})


@contextlib.contextmanager
def _trace(arguments: argparse.Namespace) -> Iterator[Trace]:
    folder = arguments.trace
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="parity-") as temporary:
            yield Trace(temporary)
        return
    if arguments.half != "learner":
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ValueError(f"--trace {folder} is not empty. To score the trace in it, add --half learner.")
        folder.chmod(0o700)  # it will hold the rows' text and files
    yield Trace(folder)


def _engine_args(arguments: argparse.Namespace, own: dict[str, Any], recipe: Recipe, folder: Path) -> dict[str, Any]:
    stated = families.language_field(read_json(folder / "config.json"), "dtype", "torch_dtype") or "bfloat16"
    found = {"max_model_len": recipe.max_model_len or _CONTEXT, "trust_remote_code": arguments.trust_remote_code}
    found = {"dtype": stated, **own, **found, **arguments.engine_args}
    found |= {name: getattr(arguments, name) for name in ("max_model_len", "dtype", "seed") if getattr(arguments, name)}
    for name in _ONE_COPY:
        if found.get(name, 1) != 1:
            raise ValueError(f"`{name}` must be 1 for parity; use `tensor_parallel_size` for a large model")
    return found


def _rows(arguments: argparse.Namespace, recipe: Recipe, folder: Path, family: Family) -> tuple[list[Row], list[str]]:
    named = options.named_columns(arguments)
    sources = [
        picking.candidates(options.with_options(each, arguments), named, arguments.offline) for each in recipe.datasets
    ]
    if not arguments.dump:
        return picking.unlike(sources, arguments.rows, only_images=not family.strict)

    def decode(ids: list[int]) -> str:
        if (tokenizer := tokenizer_in(folder / "tokenizer.json")) is None:
            raise ValueError(f"{folder} has no tokenizer.json, which it takes to find a dump's rows in the dataset")
        return tokenizer.decode(ids)

    known = [Placeholder("", "image", family.tokens["image"]), *(p for p in family.released if p.kind == "sound")]
    return picking.worst(arguments.dump, known, sources, decode, arguments.rows, arguments.offline)


def _rehearse(job: dict[str, Any]) -> dict[str, Any]:
    """Tries the learner, and names at once how the two checkpoints differ. Returns that."""
    try:
        files = _half("learner", sys.executable, job | {"rehearsal": True})
    except ValueError as error:
        raise ValueError(f"vLLM was not started, because the learner cannot run here.\n{error}") from None
    if files["differences"]:
        note(f"The two checkpoints differ: {verdict.listed(files['differences'])}.")
    return files


def _half(half: str, python: str, job: dict[str, Any]) -> Any:
    with progress_bar(None, " steps", desc=f"The {half} is starting", leave=False) as bar:

        def progress(done: int, total: int) -> None:
            bar.total, bar.desc, bar.unit_scale = total, f"The {half}", False
            bar.update(done - bar.n)

        return halves.run(half, python, job, progress)


def _lines(report: verdict.Report) -> Iterator[str]:
    found = report["verdict"]
    yield from wrapped(verdict.overview(report))
    for table in verdict.tables(report, every_layer=False):
        yield from ("", table.title, *aligned(table))
    yield ""
    for text in [*verdict.notes(report), verdict.gain(report)]:
        yield from wrapped(text)
    yield ""
    for text in [f"Verdict: {found['headline']}.", *verdict.closing(report), f"Next: {found['next']}"]:
        yield from wrapped(text)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError(f"must be a JSON object, such as '{{\"tensor_parallel_size\": 2}}', not {text!r}")


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (found := float(text)) < 2**20:
            return found
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")
