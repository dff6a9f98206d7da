"""Finds the examples in the README and the docs, and runs them."""

import contextlib
import io
import re
import shlex

from nemo_automodel_patch.cli.main import main
from tests.support.processes import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language=r"\w*"):
    """The text of each fenced block of a language. The language `text` is for output, and is not run."""
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(script):
    """Runs a script's `nemo-automodel-patch` commands. Returns their exit statuses and output, and the other lines."""
    statuses, others = [], []
    with contextlib.redirect_stdout(printed := io.StringIO()):
        for program, *words in (shlex.split(line, comments=True) for line in script.splitlines()):
            if program == "nemo-automodel-patch":
                statuses.append(main(words))
            else:
                others.append(shlex.join([program, *words]))
    return statuses, printed.getvalue(), others


def run(page, **names):
    """Runs a page's commands and then its Python, which may use `names`.

    Returns the commands' exit statuses, their output, and the names that the Python has left.
    """
    statuses, printed, others = commands("".join(blocks(page, "bash")))
    assert not others
    for code in blocks(page, "python"):
        exec(code, names)
    return statuses, printed, names


def assert_shows(page, printed, *, figures=True):
    """What a page shows is part of `printed`. `...` stands for anything, and so do numbers unless `figures`."""
    (shown,) = blocks(page, "text")
    parts = [re.escape(" ".join(part.split())) for line in shown.splitlines() for part in line.split("...")]
    pattern = ".*".join(parts if figures else [re.sub(r"\d+(\\\.\d+)?", "[0-9.,e-]+", part) for part in parts])
    assert re.search(pattern, " ".join(printed.split())), printed
