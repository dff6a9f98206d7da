"""Describes the public surface as plain data. Run at a release, it prints tests/released/surface-VERSION.json."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json

PACKAGE = "nemo_automodel_patch"
EXPORTING = ("", ".rollout", ".checkpoint", ".integrations.vllm")
NAMED = {
    ".errors": ("AlignmentError", "CheckpointError", "Misfit", "UnsupportedUpstreamError"),
    ".integrations.prime_rl": ("NemotronHOmniAdapter",),
}


def parameters(function):
    """[name, kind, default] for each; the default is None where the argument is required."""
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(PACKAGE)]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def names():
    """Each public name, and each member of a public class, with its parameters if it can be called."""
    modules = {suffix: importlib.import_module(PACKAGE + suffix).__all__ for suffix in EXPORTING} | NAMED
    found = {}
    for suffix, exported in modules.items():
        for name in exported:
            value, path = getattr(importlib.import_module(PACKAGE + suffix), name), f"{suffix}.{name}"[1:]
            is_class = isinstance(value, type)
            inherited = is_class and (issubclass(value, enum.Enum) or not hasattr(value.__init__, "__code__"))
            found[path] = None if inherited and not hasattr(value, "_fields") else parameters(value)
            for member in members(value) if is_class else ():
                each = getattr(value, member)
                found[f"{path}.{member}"] = parameters(each) if inspect.isroutine(each) else None
    return found


def commands():
    """Each command's options, with their defaults and choices."""
    from nemo_automodel_patch.cli.main import COMMANDS

    found = {}
    for command in COMMANDS:
        importlib.import_module(f"{PACKAGE}.cli.{command}").configure(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            name = action.option_strings[0] if action.option_strings else action.metavar
            found[f"{command} {name}"] = [action.required, action.nargs, action.default, list(action.choices or ())]
    return found


def describe():
    from nemo_automodel_patch import settings, status

    patches = status()
    return {
        "names": names(),
        "commands": commands(),
        "settings": sorted(each for each in vars(settings).values() if str(each).startswith("NEMO_")),
        "patches": {name: patch.target for name, patch in patches.items()},
        "status fields": [field.name for field in dataclasses.fields(patches["strict-insertion"])],
    }


if __name__ == "__main__":
    sections = []
    for section, content in describe().items():
        lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in content.items()] if isinstance(content, dict) else None
        body = "{\n    " + ",\n    ".join(lines) + "\n  }" if lines else json.dumps(content)
        sections.append(f'  "{section}": {body}')
    print("{\n" + ",\n".join(sections) + "\n}")
