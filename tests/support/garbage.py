"""A pytest plugin that takes imported modules' objects out of the garbage collector's sight.

They number a million and never die. AutoModel calls `gc.collect()` for each expert layer that it loads, and each
call would visit them all.
"""

import gc
import sys

_modules = 0


def pytest_runtest_setup():
    # Not before every test: a fixture that is frozen here and ends in a cycle is never freed.
    global _modules
    if len(sys.modules) > _modules + 50:
        _modules = len(sys.modules)
        gc.collect()
        gc.freeze()
