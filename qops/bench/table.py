"""The benchmark's table: a line for each contender, a column for each token count."""

from __future__ import annotations

import io
import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from qops.bench.results import DENSE, FLOOR, OURS, Row, landmarks, speedups, totals


def table(rows: Sequence[Row], title: str) -> str:
    """In Markdown: microseconds summed over the rows' shapes, then the speed-ups of each qops scheme.

    A sweep shows some of its token counts, and then the mean and the least of each speed-up over them all.
    """
    sums, swept = totals(rows), sorted({row.m for row in rows})
    tokens, notes = landmarks(swept), ""
    has_host = any(row.host_us is not None for row in rows)
    headings = ["us at M =", *map(str, tokens), *(["host/call"] if has_host else [])]
    lines = []

    def cells(values: dict[int, float], template: str) -> list[str]:
        return [template.format(values[m]) if m in values else "-" for m in tokens]

    for name, times in sums.items():
        host = [row.host_us for row in rows if row.contender == name and row.host_us is not None]
        lines.append([name, *cells(times, "{:.1f}"), *([f"{statistics.median(host):.1f}"] if host else [])])

    rivals = {name: times for name, times in sums.items() if name.startswith(DENSE)}
    if peers := [times for name, times in sums.items() if not name.startswith((OURS, FLOOR, *DENSE))]:
        reached = {m for times in peers for m in times}
        rivals["best peer"] = {m: min(times[m] for times in peers if m in times) for m in reached}
    lines.append([])
    for name in (name for name in sums if name.startswith(OURS)):
        for rival, times in rivals.items():
            ratios = speedups(sums[name], times)
            lines.append([f"{name} vs {rival}", *cells(ratios, "{:.2f}x")])
            if ratios and tokens != swept:
                mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
                notes += (
                    f"\n- {name} vs {rival}, over {len(ratios)} token counts: "
                    f"{mean:.2f}x in the geometric mean, and {ratios[worst]:.2f}x at worst, at M = {worst}."
                )
    return f"{title}\n\n{markdown(headings, lines)}\n{notes}" + "\n" * bool(notes)


def markdown(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A column of labels, and then columns of numbers."""
    result = Table(headings[0], box=box.MARKDOWN)
    for heading in headings[1:]:
        result.add_column(heading, justify="right")
    for line in lines:
        result.add_row(*line)
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(result)  # fitting a terminal would cut numbers
    return text.getvalue().strip()
