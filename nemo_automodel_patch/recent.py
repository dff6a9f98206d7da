"""`Recent`: the one bounded cache of this package's host side."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the most recently used values, up to a total weight."""

    def __init__(self, limit: int) -> None:
        self.limit, self.weight = limit, 0
        self._values: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def put(self, key: Hashable, value: T, weight: int = 1) -> None:
        with self._lock:
            self.weight += weight - self._values.pop(key, (None, 0))[1]
            self._values[key] = value, weight
            while self.weight > self.limit:
                self.weight -= self._values.popitem(last=False)[1][1]
