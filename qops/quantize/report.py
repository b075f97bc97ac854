"""What `quantize_` did."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from tqdm import tqdm


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or read its fields. Weights go by their module's name, or their own if it is not `weight`."""

    quantized: dict[str, str]  # what this call quantized, each with its scheme
    skipped: dict[str, str]  # every other weight of two or more dimensions, each with the reason
    sizes: dict[str, int]  # the bytes that each of those weights now takes
    bytes_before: int  # of all parameters and buffers, counting tied ones once
    bytes_after: int
    notes: dict[str, str] = field(
        default_factory=dict
    )  # the layers for which the calibration data fell short
    _advice: str = ""  # a last line

    def __repr__(self) -> str:
        count, change = len(self.quantized), f"{_size(self.bytes_before)} -> {_size(self.bytes_after)}"
        lines = [f"Quantized {count} layer{'s' * (count != 1)}: {change}", *self._rows(self.quantized)]
        if self.skipped:
            lines += ["Left alone:", *self._rows(self.skipped)]
        if self.notes:
            lines += ["Calibration:", *self._rows(self.notes)]
        return "\n".join(filter(None, [*lines, self._advice]))

    def _rows(self, notes: dict[str, str]) -> list[str]:
        """One row for the weights that have the same note, and names that differ only in their numbers."""
        alike = defaultdict(list)
        for name, note in notes.items():
            alike[tuple(re.split(r"\b\d+\b", name)), note].append(name)
        rows = [
            (_merge(names), _size(sum(self.sizes[name] for name in names)), note)
            for (_, note), names in alike.items()
        ]
        width = max((len(label) for label, _, _ in rows), default=0)
        return [f"  {label:{width}}  {size:>7}  {note}" for label, size, note in rows]


def _merge(names: list[str]) -> str:
    """["h.0.fc", "h.1.fc", "h.2.fc"] as "h.{0-2}.fc". A few names are easier to read in full."""
    if len(names) <= 2:
        return ", ".join(name or "(the model)" for name in names)
    pieces = []
    for column in zip(*(re.split(r"\b(\d+)\b", name) for name in names), strict=True):
        if len(set(column)) == 1:
            pieces.append(column[0])
            continue
        numbers = sorted({int(number) for number in column})
        is_run = numbers[-1] - numbers[0] == len(numbers) - 1
        pieces.append(f"{{{numbers[0]}-{numbers[-1]}}}" if is_run else f"{{{','.join(map(str, numbers))}}}")
    return "".join(pieces)


def _size(nbytes: int) -> str:
    return tqdm.format_sizeof(nbytes, "B")
