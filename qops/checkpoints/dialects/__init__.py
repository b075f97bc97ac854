"""The families of checkpoints. A new one is a module here, and a row of `FAMILIES`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qops.checkpoints.dialects import compressed_tensors, gptq
from qops.checkpoints.dialects.dialect import Dialect, Writer


@dataclass(frozen=True)
class Family:
    parse: Callable[[Mapping[str, Any]], Dialect]
    tensors: tuple[str, ...]  # all that a quantized layer may have beside `weight` and `bias`
    writers: Mapping[str, Callable[[], Writer]] = field(default_factory=dict)  # by `save_pretrained`'s format


FAMILIES = {  # by quant_method
    "gptq": Family(gptq.Gptq, gptq.TENSORS, {f: partial(gptq.GptqWriter, f) for f in ("gptq", "gptq_v2")}),
    "awq": Family(gptq.Awq, gptq.TENSORS),
    "compressed-tensors": Family(
        compressed_tensors.CompressedTensors,
        compressed_tensors.TENSORS,
        {"compressed-tensors": compressed_tensors.CompressedTensorsWriter},
    ),
    "marlin": Family(partial(gptq.Gptq, method="marlin"), gptq.TENSORS),
    "qqq": Family(partial(gptq.Gptq, method="qqq"), gptq.TENSORS, {"qqq": gptq.QqqWriter}),
}
QUANTIZED_TENSORS = frozenset(name for family in FAMILIES.values() for name in family.tensors)
WRITERS = {format: writer for family in FAMILIES.values() for format, writer in family.writers.items()}


def method_of(settings: Mapping[str, Any]) -> str:
    """Old files do not name their method, but their keys give it away."""
    guess = "awq" if "zero_point" in settings or "gem" in str(settings.get("version")).lower() else "gptq"
    guess = "compressed-tensors" if "config_groups" in settings else guess
    return str(settings.get("quant_method", guess)).lower().replace("_", "-")


def parse(where: str, settings: Mapping[str, Any]) -> Dialect:
    """The meaning of the settings that the file `where` holds."""
    if (method := method_of(settings)) not in FAMILIES:
        *others, last = FAMILIES
        raise ValueError(
            f"{where}: the quant_method {method!r} is not supported: expected {', '.join(others)} or {last}"
        )
    try:
        return FAMILIES[method].parse(settings)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{where}: the quantization settings are malformed: {error!r}") from error
