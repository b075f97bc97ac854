"""The benchmark's figure: time and speed-up against the token count."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from qops.bench.results import DENSE, FLOOR, MOST_COLUMNS, OURS, Row, landmarks, speedups, totals

_OUR_COLORS = ("#0b4fbf", "#4aa3ff", "#062a66", "#00a6b8", "#7d8cff", "#9cc9f5")
_PEER_COLORS = ("#d55e00", "#e69f00", "#009e73", "#cc79a7", "#8c6d31", "#7b3294")
_HEADROOM = 3  # the time axis ends at this multiple of the dense time, so that no straggler flattens the rest


def plot(rows: Sequence[Row], title: str = "") -> Figure:
    """Draws the rows, summed over their shapes. `plot(read_csv(path)).savefig(...)` redraws a saved run."""
    sums = totals(rows)
    dense = next((name for name in sums if name.startswith(DENSE)), None)
    if dense is None:
        raise ValueError(f"the plot needs a contender named {' or '.join(DENSE)}, got {', '.join(sums)}")

    figure = Figure(figsize=(11, 4.6), dpi=150, layout="constrained")
    ratio_axes, time_axes = figure.subplots(1, 2)
    is_sweep = len(sums[dense]) > MOST_COLUMNS
    for name, style in _styles(sums).items():
        if is_sweep:  # markers would hide the steps
            style |= {"marker": "", "linewidth": style["linewidth"] / 1.5}
        ratios = speedups(sums[name], sums[dense])
        ratio_axes.plot(list(ratios), list(ratios.values()), label=name, **style)
        time_axes.plot(list(sums[name]), list(sums[name].values()), **style)

    ratio_axes.set_title(f"Speed-up over {dense} (higher is better)", loc="left", fontsize=11)
    ratio_axes.set_ylim(bottom=0)
    ratio_axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))

    time_axes.set_title("Time in µs (lower is better)", loc="left", fontsize=11)
    time_axes.set_yscale("log")
    slowest = max(max(times.values()) for name, times in sums.items() if name.startswith((OURS, *DENSE)))
    bottom, top = time_axes.get_ylim()
    time_axes.set_ylim(bottom, min(top, _HEADROOM * slowest))
    time_axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    time_axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    time_axes.yaxis.set_minor_formatter(NullFormatter())

    for axes in (ratio_axes, time_axes):
        _token_axis(axes, landmarks(list(sums[dense])))
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    return figure


def _styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """qops in heavy blues on top, the peers in other hues, and the two yardsticks in black and grey."""
    ours = itertools.cycle(_OUR_COLORS)
    peers = zip(itertools.cycle(_PEER_COLORS), itertools.cycle("s^vDPX"))
    styles: dict[str, dict[str, Any]] = {}
    for name in sorted(names, key=lambda name: (not name.startswith(OURS), name.startswith((FLOOR, *DENSE)))):
        if name.startswith(OURS):
            styles[name] = {
                "color": next(ours),
                "marker": "o",
                "markersize": 5,
                "linewidth": 2.4,
                "zorder": 3,
            }
        elif name.startswith(DENSE):
            styles[name] = {"color": "black", "marker": ".", "markersize": 4, "linewidth": 1.2}
        elif name.startswith(FLOOR):
            styles[name] = {"color": "grey", "marker": "_", "linestyle": "--", "linewidth": 1.2}
        else:
            color, marker = next(peers)
            styles[name] = {"color": color, "marker": marker, "markersize": 4, "linewidth": 1.3}
    return styles


def _token_axis(axes: Axes, tokens: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, [str(m) for m in tokens], fontsize=9)
    axes.set_xlabel("tokens (M)")
    axes.minorticks_off()
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
