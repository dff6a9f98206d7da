"""The `audit` command: finds the rows of a dataset that the generator and the learner will see differently."""

import argparse
import contextlib
import os
import sys
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path

from ...errors import count, redacted, traceback_of
from ...media.video.geometry import VideoSettings
from ..common import as_json, check_destinations, note, open_private, progress_bar, whole_number, write_page
from ..workers import cores
from . import dataset, models, options, output, page
from .auditor import AuditedJob, Auditor
from .columns import Columns
from .dataset import Dataset
from .decoding import Decoder
from .files import Files
from .findings import UNTRAINABLE, Summary
from .output import quoted
from .recipe import Recipe
from .recordings import Recordings

CLEAN, FINDINGS, ERROR = 0, 1, 2
DROP_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s DATA... --model DIR --max-model-len N [OPTION ...]\n"
        "       %(prog)s [DATA] --config RECIPE [KEY=VALUE ...] [OPTION ...]"
    )
    parser.epilog = "Exits with 0 if nothing was found, 1 on findings, and 2 if it could not run or found no media."
    add, positive = parser.add_argument, partial(whole_number, least=1)
    add("data", metavar="DATA", nargs="?", help="JSON, Parquet, CSV, a tar, a dataset's folder, or a name on the hub")
    add("--model", metavar="DIR", help="a checkpoint's folder or name; no weights are read")
    add("--max-model-len", metavar="N", type=positive, help="the generator's context")
    add("--config", metavar=("RECIPE", "KEY=VALUE"), nargs="+", help="a recipe and overrides, to supply those three")
    options.configure(parser)
    add("--decode", action="store_true", help="has no effect: every file is decoded")
    add("--workers", metavar="N", type=positive, help="how many processes (default: one for each core)")
    add("--json", action="store_true", help="print the findings and the summary as one JSON object")
    add("--html", metavar="FILE", type=Path, help="write a page with both views of the worst rows")
    add("--drop-list", metavar="FILE", type=Path, help="write the rows that cannot train, as JSON Lines")


def run(arguments: argparse.Namespace) -> int:
    """Runs the audit. Every failure returns `ERROR`, because an uncaught one would exit with 1, as findings do."""
    report = output.Json() if arguments.json else output.Text()
    try:
        return _Audit(arguments, report).run()
    except BrokenPipeError:  # the reader, such as `head`, has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ERROR
    except MemoryError:
        message = "out of memory; try fewer --workers"
    except BrokenExecutor:
        message = "a worker was killed, most likely for lack of memory; try fewer --workers"
    except (ImportError, OSError, ValueError) as error:
        message = str(error)
    except Exception as error:
        print(traceback_of(error), file=sys.stderr)
        message = f"the audit failed unexpectedly: {type(error).__name__}: {error}"
    with contextlib.suppress(OSError):
        if isinstance(report, output.Json):
            report.fail(message)
    note(f"error: {' '.join(message.split())}")
    return ERROR


class _Audit:
    def __init__(self, arguments: argparse.Namespace, report: output.Text | output.Json) -> None:
        self._arguments, self._report, self._worst = arguments, report, list[page.Shown]()
        if not (arguments.config or (arguments.data and arguments.model and arguments.max_model_len)):
            raise ValueError("give DATA, --model and --max-model-len, or a recipe with --config")
        recipe = options.recipe_of(arguments)
        self._datasets = [options.with_options(each, arguments) for each in recipe.datasets]
        inputs = [Path(each.where) for each in self._datasets] + [Path(each) for each in (arguments.config or ())[:1]]
        check_destinations({"--html": arguments.html, "--drop-list": arguments.drop_list}, inputs)
        self._job = _job(recipe, arguments)
        self._decoders: dict[Files, Decoder] = {}  # datasets in one folder may name the same files
        for each in recipe.notes:
            note(f"note: {each}")

    def run(self) -> int:
        arguments, total = self._arguments, Summary()
        summaries, failures, drops = [], [], []
        for each in self._datasets:
            try:
                name, summary, untrainable = self._audit(each)
            except BrokenPipeError:
                raise
            except (ValueError, FileNotFoundError, ConnectionError) as error:  # the others' results still hold
                failures.append(f"{each.where}: {error}")
                continue
            summaries.append((name, summary))
            total.add(summary)
            drops += untrainable
        if not summaries:
            raise ValueError("; ".join(failures))
        if arguments.drop_list:  # only now, since an audit that fails must leave no list that looks whole
            with open_private(arguments.drop_list) as file:
                file.writelines(drops)
            others = count(total.rows_with_findings - len(drops), "other row")
            note(f"Wrote {count(len(drops), 'row')} to {arguments.drop_list}; {others} with findings may still train")
        if (total.videos or total.sounds) and self._job.recordings.video is None:
            note("note: for this model, video and sound were only decoded; their tokens are not counted")
        if arguments.html:
            title = ", ".join(Path(redacted(each.where)).name for each in self._datasets)
            write_page(arguments.html, page.render(title, self._job, total, self._worst))
        self._report.finish(total, summaries, self._job, failures)
        sys.stdout.flush()
        for failure in failures:
            note(f"error: {failure}")
        return ERROR if failures else FINDINGS if total.rows_with_findings else CLEAN

    def _audit(self, source: Dataset) -> tuple[str, Summary, list[str]]:
        """Audits one dataset, reports its findings as they come, and returns its name, counts and drop list."""
        arguments, summary, drops = self._arguments, Summary(), []
        quiet_seconds = 0 if sys.stderr.isatty() else 30
        files = source.files(arguments.offline)
        video = self._job.recordings.video
        decoder = self._decoders.setdefault(files, Decoder(files, video[0] if video else VideoSettings()))
        # Only a model that we repair can train on an image that the two sides size differently.
        untrainable = {*UNTRAINABLE} if self._job.model.repaired else {*UNTRAINABLE, "resized"}
        with dataset.opened(source, arguments.offline) as opened:
            columns = Columns(options.named_columns(arguments), opened.typed, dict(source.aliases), files.has)
            auditor = Auditor(self._job, decoder, columns, source.loader, source.template, bool(arguments.html))
            prefix = f"{opened.name}, " if len(self._datasets) > 1 else ""
            rows = decoder.decoded(map(auditor.read, opened.raw_rows), arguments.workers or cores())
            bar = progress_bar(opened.length, "B" if opened.tell else " rows", leave=False, delay=quiet_seconds)
            with contextlib.closing(rows), bar:
                for found in map(auditor.judge, rows):
                    summary.count_row(found.row)
                    bar.update(opened.tell() - bar.n if opened.tell else 1)
                    if not found.findings:
                        continue
                    summary.count_findings(found.findings)
                    place = prefix + (f"line {found.row.line}" if opened.has_lines else f"row {found.row.row}")
                    self._report.row(opened.name, place, found)
                    if arguments.html:
                        page.keep_if_worst(self._worst, (place, found, auditor))
                    codes = list(dict.fromkeys(finding.code for finding in found.findings))
                    if arguments.drop_list and untrainable.intersection(codes):
                        entry = {"version": DROP_VERSION, **output.identity(opened.name, found.row), "codes": codes}
                        drops.append(f"{as_json(entry)}\n")
        summary.quirks = sorted(opened.quirks)
        _check_coverage(summary, columns)
        output.note_columns(opened.name, summary)
        return opened.name, summary, drops


def _job(recipe: Recipe, arguments: argparse.Namespace) -> AuditedJob:
    max_model_len = arguments.max_model_len or recipe.max_model_len
    if not max_model_len:
        raise ValueError("the recipe has no `policy.max_total_sequence_length` or `max_length`; give --max-model-len")
    # A recipe whose limit on prompts is its context keeps it so under another context.
    max_prompt = max_model_len if recipe.max_prompt and recipe.max_prompt == recipe.max_model_len else recipe.max_prompt
    checkpoint = options.checkpoint(arguments.model or recipe.model or "", arguments.offline)
    model = models.of_checkpoint(checkpoint, max_model_len, recipe.processor_kwargs)
    is_omni = isinstance(model, models.SharedContext)
    recordings = Recordings.of_omni(checkpoint, recipe.sampling, recipe.learner_video) if is_omni else Recordings()
    return AuditedJob(checkpoint, model, max_model_len, max_prompt, recipe.most, recipe.background, recordings)


def _check_coverage(summary: Summary, columns: Columns) -> None:
    """Raises `ValueError` if the audit saw no media, or none in a named column, so that it cannot pass."""
    if not summary.rows:
        raise ValueError("it has no rows")
    keys = f" Its rows have {quoted(summary.keys)}." if summary.keys else ""
    missing = [column for names in columns.named.values() for column in names if column not in summary.columns]
    if missing:
        raise ValueError(f"no row has media in {quoted(missing)}.{keys}")
    if summary.rows_by_code["bad-row"] == summary.rows and not summary.keys:
        raise ValueError("it is neither JSON Lines nor a JSON array. If it is ZIP or zstd, unpack it first.")
    if not (summary.images or summary.videos or summary.sounds or summary.rows_by_code["unread"]):
        flags = "--image-column NAME, --video-column NAME or --sound-column NAME"
        raise ValueError(f"found no media in its {count(summary.rows, 'row')}.{keys} Say where with {flags}.")
