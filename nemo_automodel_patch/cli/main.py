"""The entry point. A command is a module with `configure(parser)` and `run(arguments) -> int`."""

import argparse
import contextlib
import io
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from importlib import import_module
from typing import NoReturn

from .. import __version__, web
from ..errors import redacted, traceback_of

COMMANDS = {
    "doctor": "prove the protection live in this environment; or examine a recipe or a GPU",
    "demo": "show stock and patched AutoModel side by side, at toy size",
    "convert": "convert a checkpoint between layouts",
    "audit": "find the rows of a dataset that the generator and the learner will see differently",
    "parity": "run a few rows through a real vLLM and the real learner, and name the place where they first part",
    "diagnose": "say from a NeMo-RL run's dumps whether its log-prob error is high, and whether the media are why",
}
_MODULES = {
    "doctor": "..tools.doctor.command",
    "demo": "..tools.doctor.demo",
    "convert": ".convert",
    "audit": "..tools.audit.command",
    "parity": "..tools.parity.command",
    "diagnose": "..tools.diagnose.command",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))  # it quotes the arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="nemo-automodel-patch")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # the others are not imported, because some need torch
            module = import_module(_MODULES[name], __package__)
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # reports quote text that the terminal may not have
    try:
        with web.offline() if getattr(arguments, "offline", False) else contextlib.nullcontext():
            return arguments.run(arguments)
    except (OSError, ValueError, BrokenExecutor) as error:
        print(f"error: {redacted(str(error))}", file=sys.stderr)
        return 2
    except Exception as error:
        print(traceback_of(error), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
