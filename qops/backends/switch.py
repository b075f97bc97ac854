"""A setting that `with` blocks change, and that stays right when they overlap.

Restoring the previous value would not do: if the older of two blocks ends first, it undoes the newer one,
which then brings the older one's value back for good.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_lock = threading.RLock()  # one for all switches, as two may set the same library


class Switch(Generic[T]):
    """Tells `apply` the value of the newest block that is open, or `default` once none is."""

    def __init__(self, default: T, apply: Callable[[T], object]) -> None:
        self._apply = apply
        self._values: dict[object, T] = {None: default}

    @contextlib.contextmanager
    def set(self, value: T) -> Iterator[None]:
        block = object()
        try:
            with _lock:
                self._values[block] = value
                self._update()
            yield
        finally:
            with _lock:
                self._values.pop(block, None)
                self._update()

    def _update(self) -> None:
        applied: list[object] = []
        # Meanwhile, the garbage collector may end the block of a generator that was dropped.
        while applied != (blocks := [*self._values]):
            self._apply(self._values.copy().popitem()[1])
            applied = blocks
