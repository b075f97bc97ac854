"""What the modules that define ops share."""

from __future__ import annotations

from collections.abc import Callable

# Called by the fakes of the layers' ops, and so before a compilation looks in any cache.
ON_TRACE: list[Callable[[], None]] = []


def announce_trace() -> None:
    for callback in tuple(ON_TRACE):  # one may remove itself
        callback()
