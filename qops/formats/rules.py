"""Settings by layer name, from files that may have a rule for each layer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Rules(Generic[T]):
    """The first rule that fits wins. Plain names are looked up, and only patterns are tried in turn.

    Trying every rule on every layer would make the cost of loading quadratic.
    """

    def __init__(self, rules: Iterable[tuple[str | re.Pattern, T]]) -> None:
        self.values: list[T] = []
        self.names: dict[str, int] = {}
        self.patterns: dict[re.Pattern, int] = {}
        for position, (key, value) in enumerate(rules):
            self.values.append(value)
            if isinstance(key, str):
                self.names.setdefault(key, position)
            else:
                self.patterns.setdefault(key, position)

    def get(self, names: Sequence[str], default: T, aliases: Iterable[str] = ()) -> T:
        """The value for a layer that goes by `names`. Plain names may also be among its `aliases`."""
        fitting = [self.names[name] for name in (*names, *aliases) if name in self.names]
        fitting += [i for pattern, i in self.patterns.items() for name in names if pattern.match(name)]
        return self.values[min(fitting)] if fitting else default
