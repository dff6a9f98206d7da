"""Two import hooks. They share nothing with the product's, which a job on stock must not load."""

import sys
from importlib.machinery import ModuleSpec, PathFinder


class _AfterImport:
    def __init__(self, name, action):
        self.name, self.action = name, action

    def find_spec(self, name, path=None, target=None):
        if name != self.name:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module):
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def after_import(name, action):
    """Calls `action(module)` once the module `name` has been imported."""
    sys.meta_path.insert(0, _AfterImport(name, action))


class _Placeholder(type):
    def __getattr__(cls, name):
        return placeholder(name)


def placeholder(name):
    """A class that can be imported, subclassed, caught and built, and that does nothing."""
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "run":  # the trackers' current run
        return None
    return _Placeholder(name, (Exception,), {"__init__": lambda *_, **__: None, "__bool__": lambda _: False})


class _EmptyPackages:
    def __init__(self, names, importer):
        self.names, self.importer = names, importer

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.names and _importer().startswith(self.importer):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = placeholder


def provide_empty(*names, importer=""):
    """Makes these packages importable and full of placeholders, for the modules whose names start with `importer`."""
    sys.meta_path.append(_EmptyPackages(names, importer))


def _importer():
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
