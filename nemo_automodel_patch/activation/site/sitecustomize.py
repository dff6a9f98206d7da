"""Start-up for `pip install --target` installs, whose .pth file Python does not read. Put this folder on PYTHONPATH."""

import os
import sys

_NAME = "nemo_automodel_patch"
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _start() -> None:
    """Makes this copy the live one. An installed copy has started by now, but the user asked for ours."""
    ending = os.path.join(_NAME, "activation", "site")
    if next((entry for entry in map(os.path.abspath, sys.path) if entry.endswith(ending)), _HERE) != _HERE:
        return  # the folder of another copy comes first
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        module = sys.modules.pop(name)
        if name == f"{_NAME}.activation.hook":
            module.uninstall()
    sys.path.insert(0, _ROOT)
    try:
        from nemo_automodel_patch.activation import hook
    finally:
        sys.path.append(sys.path.pop(0))  # last, so that nothing else in that folder hides the trainer's packages
    hook.start()


def _chain() -> None:
    """Python imports only the first `sitecustomize` on its path, so we run the one that we hide."""
    from importlib.machinery import PathFinder

    path = [os.path.abspath(entry) for entry in sys.path]
    later = path[path.index(_HERE) :] if _HERE in path else path
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != _HERE])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _start()
finally:
    _chain()
