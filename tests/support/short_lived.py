"""Importing this spares a short-lived process most of its garbage collection, which is a third of its imports' time."""

import atexit
import gc
import os

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)  # the interpreter collects several times as it ends
os.register_at_fork(before=gc.freeze)  # a collection in a fork would copy every page of its parent
