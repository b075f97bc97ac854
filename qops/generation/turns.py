"""Keeps other threads' calls from seeing what a step's Python changes on a model."""

from __future__ import annotations

import contextlib
import enum
import threading
import weakref
from collections.abc import Iterator
from typing import Any


class Use(enum.Enum):
    NONE = enum.auto()
    READ = enum.auto()  # the model as the user left it, which any number of threads may run
    CHANGE = enum.auto()


class Turns:
    """A readers' and writers' lock that serves threads in order, so that none starves.

    A thread lets go of one use before it waits for another. So uses nest in any order without a deadlock.
    """

    def __init__(self) -> None:
        self._moved = threading.Condition()
        self._queue: dict[int, Use] = {}  # by thread, the oldest first

    @contextlib.contextmanager
    def __call__(self, use: Use) -> Iterator[None]:
        before = self._queue.get(threading.get_ident(), Use.NONE)
        try:
            self._move(use)
            yield
        finally:
            self._move(before)

    def _move(self, use: Use) -> None:
        me = threading.get_ident()
        if use is self._queue.get(me, Use.NONE):
            return
        with self._moved:
            self._queue.pop(me, None)
            self._moved.notify_all()
            if use is not Use.NONE:
                self._queue[me] = use
                self._moved.wait_for(lambda: self._may_go(me))

    def _may_go(self, thread: int) -> bool:
        uses = list(self._queue.values())[: list(self._queue).index(thread) + 1]
        return len(uses) == 1 or Use.CHANGE not in uses


_lock = threading.Lock()
_turns: weakref.WeakValueDictionary[int, Turns] = weakref.WeakValueDictionary()


def turns_of(model: Any) -> Turns:
    """They go with the config, which a step changes, and which wrappers and twins of a model share."""
    with _lock:
        return _turns.setdefault(id(model.config), Turns())
