"""Measurements, their CSV file, and their sums over shapes."""

from __future__ import annotations

import csv
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# A contender's part in a comparison is told by how its name starts. Any other name is a peer's.
OURS = "qops"
DENSE = ("cublas", "dense")
FLOOR = "floor"
MOST_COLUMNS = 16  # more token counts than this are a sweep


class Row(NamedTuple):
    """One contender on one layer at one token count."""

    contender: str
    k: int
    n: int
    m: int
    us: float
    host_us: float | None = None  # what an eager call costs the host
    error: float | None = None  # see `suite.worst_error`


def write_csv(rows: Iterable[Iterable[Any]], path: Path, header: Sequence[str] = Row._fields) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([f"{v:.6g}" if isinstance(v, float) else v for v in row] for row in rows)


def read_csv(path: Path) -> list[Row]:
    """The times in any CSV file that has the columns contender, k, n, m and us."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [
            Row(row["contender"], int(row["k"]), int(row["n"]), int(row["m"]), float(row["us"]))
            for row in csv.DictReader(file)
        ]


def totals(rows: Sequence[Row]) -> dict[str, dict[int, float]]:
    """Each contender's time at each token count, summed over the shapes.

    A sum that lacks a shape would flatter its contender, so it is left out.
    """
    shapes = {(row.k, row.n) for row in rows}
    times: dict[tuple[str, int], dict[tuple[int, int], float]] = defaultdict(dict)
    for row in rows:
        times[row.contender, row.m][row.k, row.n] = row.us
    sums: dict[str, dict[int, float]] = defaultdict(dict)
    for (contender, m), by_shape in times.items():
        if by_shape.keys() == shapes:
            sums[contender][m] = sum(by_shape.values())
    return {contender: dict(sorted(by_m.items())) for contender, by_m in sums.items()}


def landmarks(tokens: Sequence[int]) -> list[int]:
    """The rising token counts that a table or an axis has room for: of a sweep, the first of each octave."""
    if len(tokens) <= MOST_COLUMNS:
        return list(tokens)
    return [next(octave) for _, octave in itertools.groupby(tokens, int.bit_length)]


def speedups(times: dict[int, float], against: dict[int, float]) -> dict[int, float]:
    return {m: against[m] / us for m, us in times.items() if m in against}
