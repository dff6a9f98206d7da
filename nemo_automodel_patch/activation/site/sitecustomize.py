"""Start-up for `pip install --target` installs, whose .pth file Python does not read. Put this folder on PYTHONPATH."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    if root not in sys.path:
        sys.path.append(root)
    from nemo_automodel_patch.activation import hook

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
