"""The config of AutoRound's own format, whose tensors are GPTQ's or AWQ's."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from qops.checkpoints.dialects.dialect import Dialect, LayerFormat, check_bits, check_group_size
from qops.checkpoints.dialects.gptq import read_layer
from qops.checkpoints.dialects.settings import HISTORY, SCHEME, words
from qops.formats.awq import read_awq
from qops.formats.gptq import WIDTHS
from qops.formats.rules import Rules
from qops.scheme import PlainWeight

_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    # Older releases named a kernel, as `backend`.
    "auto": "gptq",
    "gptq": "gptq",
    "auto_round:exllamav2": "gptq_v2",
    "awq": "awq",
}
_FLOAT_BITS = 16


class AutoRound(Dialect):
    settings = SCHEME | words("packing_format extra_config")
    markers = words("qweight qzeros scales g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        packing = config.get("packing_format") or config.get("backend", "auto")
        self.format = _PACKINGS.get(packing) or _PACKINGS.get(re.sub(r"(?<=gptq):\w+$", "", packing))
        self.defaults = self._checked({"bits": 4, **config}, "")
        if self.format is None:
            raise ValueError(
                f"the packing_format {packing!r} is not supported: expected auto_round, alone or "
                "with :auto_gptq, :gptqmodel or :auto_awq"
            )
        rules = []
        for key, own in config.get("extra_config", {}).items():
            self.review(own, SCHEME | HISTORY, "extra_config.*.")
            settings = self.defaults | {name: value for name, value in own.items() if value is not None}
            is_name = re.fullmatch(r"[\w.]+", key)
            rules.append((key if is_name else re.compile(f".*?(?:{key})"), self._checked(settings, key)))
        # The tool writes a layer's full name beside whichever pattern chose it.
        self.rules = Rules(sorted(rules, key=lambda rule: -len(rule[0]) if isinstance(rule[0], str) else 0))

    def _checked(self, settings: dict[str, Any], key: str) -> dict[str, Any]:
        if key and settings["bits"] >= _FLOAT_BITS:
            return settings
        if (kind := settings.get("data_type", "int")) != "int":
            raise ValueError(f"the data_type {kind!r}{key and f' of {key}'} is not supported: expected int")
        if self.format == "gptq_v2" and settings.get("act_bits", _FLOAT_BITS) <= 8:
            raise ValueError("act_bits is not supported with this packing_format, whose layout it changes")
        if settings["bits"] < _FLOAT_BITS:
            check_bits(settings["bits"], (4, 8) if self.format == "awq" else WIDTHS)
        check_group_size(settings.get("group_size"))
        return settings

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        parts = names[0].split(".")
        runs = (".".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1))
        settings = self.rules.get(names, self.defaults, runs)
        if settings["bits"] >= _FLOAT_BITS:
            return None
        read = functools.partial(read_layer, self, self.format, names[0], settings)
        if self.format == "awq":
            read = functools.partial(_read_awq, settings)
        return LayerFormat(("qweight", "qzeros", "scales"), read, ("g_idx",), scales_follow_model=True)


def _read_awq(settings: dict[str, Any], tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
    parts = (tensors[name] for name in ("qweight", "qzeros", "scales"))
    return read_awq(*parts, bits=settings["bits"], group_size=settings.get("group_size"))
