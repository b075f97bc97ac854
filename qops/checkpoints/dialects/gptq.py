"""The configs of GPTQ checkpoints, and of the AWQ, Marlin and QQQ ones that share their vocabulary."""

from __future__ import annotations

import functools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qops.checkpoints.dialects.dialect import LayerFormat, check_bits, check_group_size
from qops.formats.awq import read_awq
from qops.formats.gptq import read_gptq, write_gptq
from qops.formats.groups import group_count, read_grouping, stored_grouping
from qops.formats.marlin import read_marlin
from qops.formats.qqq import check_scales, read_qqq, write_qqq
from qops.formats.rules import Rules
from qops.scheme import PER_CHANNEL, PlainWeight

TENSORS = (
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "B",
    "s",
    "s_channel",
    "s_group",
    "workspace",
    "reduce_buffer",
)
_SPELLINGS = {
    "quant_method": ("method",),
    "bits": ("w_bit", "wbits"),
    "group_size": ("q_group_size",),
    "checkpoint_format": ("format",),
}


def respell(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without nulls, and with one spelling for each key."""
    config = {key: value for key, value in config.items() if value is not None}
    for key, others in _SPELLINGS.items():
        for other in others:
            if other in config:
                config.setdefault(key, config[other])
    return config


def _name_or_pattern(expression: str) -> str | re.Pattern:
    exact = re.fullmatch(r"\^?((?:\w|\\\.)+)\$", expression)
    return exact[1].replace("\\", "") if exact else re.compile(expression)


class Gptq:
    """GPTQ v1 and v2, Marlin and QQQ."""

    def __init__(self, config: Mapping[str, Any], method: str = "gptq") -> None:
        self.format = str(config.get("checkpoint_format", "gptq")).lower() if method == "gptq" else method
        if config.get("is_marlin_format") and self.format != "qqq":
            self.format = "marlin"
        if self.format not in ("gptq", "gptq_v2", "marlin", "qqq"):
            raise ValueError(
                f"the format {self.format!r} is not supported: expected gptq, gptq_v2, marlin or qqq"
            )
        self.defaults = self._checked({"bits": 4, **config})
        self.rules: Rules[dict[str, Any] | None] = Rules(
            (
                _name_or_pattern(re.sub(r"^[+-]:", "", pattern)),
                None if pattern.startswith("-:") else self._checked(self.defaults | respell(overrides or {})),
            )
            for pattern, overrides in config.get("dynamic", {}).items()
        )
        self.warned = False

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        check_bits(settings["bits"])
        check_group_size(settings.get("group_size"))
        if (name := {"marlin": "Marlin", "qqq": "QQQ"}.get(self.format)) and settings["bits"] != 4:
            raise ValueError(f"{name} checkpoints have 4 bits, but the config says {settings['bits']}")
        return settings

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        if (settings := self.rules.get(names, self.defaults)) is None:
            return None
        if self.format == "marlin":
            return LayerFormat(("B", "s"), functools.partial(_read_marlin, settings), True)
        if self.format == "qqq":
            return LayerFormat(("B", "s_channel"), functools.partial(_read_qqq, settings))
        shuffled = settings.get("desc_act") and settings.get("group_size") != PER_CHANNEL
        required = ("qweight", "qzeros", "scales", *(["g_idx"] if shuffled else []))
        return LayerFormat(required, functools.partial(self._read, names[0], settings), True)

    def _read(
        self, name: str, settings: dict[str, Any], tensors: Mapping[str, Tensor], n: int, k: int
    ) -> PlainWeight:
        plain = read_gptq(
            tensors["qweight"],
            tensors["qzeros"],
            tensors["scales"],
            tensors.get("g_idx"),
            bits=settings["bits"],
            group_size=settings.get("group_size"),
            v2=self.format == "gptq_v2",
            shape=(n, k),
        )
        if settings.get("sym") and plain.zeros is not None:
            low, high = map(int, plain.zeros.aminmax())
            if low == high and abs(low - plain.scheme.type.midpoint) == 1:
                raise ValueError(
                    f"qzeros gives every zero point as {low}, though the config says sym: true. Its "
                    f"checkpoint_format, {self.format}, is probably wrong: try the other of gptq and gptq_v2"
                )
            if not self.warned:
                self.warned = True
                warnings.warn(
                    f"the config says sym: true, but the zero points in {name}.qzeros span {low} to {high}; "
                    "qops uses the stored zero points",
                    stacklevel=2,
                )
        return plain


def _read_marlin(settings: dict[str, Any], tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
    plain = read_marlin(tensors["B"], tensors["s"])
    if plain.codes.shape != (n, k):
        raise ValueError(f"B has shape {list(tensors['B'].shape)}, expected {[k // 16, 2 * n]}")
    scheme, group_index = read_grouping("int4", k, plain.scales, settings.get("group_size"))
    return replace(plain, scheme=scheme, group_index=group_index)


def _read_qqq(settings: dict[str, Any], tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
    plain = read_qqq(tensors["B"], tensors["s_channel"], tensors.get("s_group"))
    if plain.codes.shape != (n, k):
        raise ValueError(f"B has shape {list(tensors['B'].shape)}, expected {[k // 16, 2 * n]}")
    check_scales(plain)
    if (size := settings.get("group_size")) is None:
        return plain
    # Codes mean something else without `s_group`, so its loss must not pass for a per-channel layer.
    rows = plain.scales.shape[1] if plain.scheme.weight_type == "qqq" else 0
    if max(rows, 1) != (groups := group_count(k, size)):
        found = f"has {rows} groups" if rows else "is missing or empty"
        raise ValueError(f"s_group {found}, but {k} inputs with group_size {size} make {groups}")
    if rows <= 1:
        return plain
    scheme, group_index = read_grouping("qqq", k, plain.scales, size)
    return replace(plain, scheme=replace(scheme, activations="int8"), group_index=group_index)


class Awq:
    def __init__(self, config: Mapping[str, Any]) -> None:
        version = str(config.get("version") or config.get("checkpoint_format", "gemm")).lower()
        if version != "gemm":
            raise ValueError(
                f"AWQ's {version!r} ({version.upper()}) layout is not supported: qops reads GEMM"
            )
        self.bits, self.group_size = config.get("bits", 4), config.get("group_size")
        check_bits(self.bits)
        check_group_size(self.group_size)
        self.required = ("qweight", "scales", *(["qzeros"] if config.get("zero_point", True) else []))
        self.left_out = list(config.get("modules_to_not_convert", ()))

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        if any(part in names[0] for part in self.left_out):
            return None
        return LayerFormat(self.required, self._read, True)

    def _read(self, tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
        qweight, scales = tensors["qweight"], tensors["scales"]
        return read_awq(qweight, tensors.get("qzeros"), scales, bits=self.bits, group_size=self.group_size)


class GptqWriter:
    def __init__(self, checkpoint_format: str) -> None:
        self.format = checkpoint_format
        self.layers: dict[str, tuple[tuple[str, Any], ...]] = {}

    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        if plain.scheme.activations:
            raise ValueError(f"GPTQ cannot say that a layer takes {plain.scheme.activations} activations")
        tensors = write_gptq(plain, v2=self.format == "gptq_v2")
        size, shuffled = stored_grouping(plain)
        if size is None:
            raise ValueError("GPTQ has no group_size for its ragged groups")
        # float16 is the custom, but a bfloat16 model rounds such scales as it loads. Never lose a bit to it.
        half = tensors["scales"].half()
        loaded = half.bfloat16() if module.weight.dtype == torch.bfloat16 else half
        exact = torch.equal(loaded.float(), tensors["scales"].float())
        tensors["scales"] = half if exact else tensors["scales"].float()
        symmetric = plain.zeros is None or bool((plain.zeros == plain.scheme.type.midpoint).all())
        settings = {
            "bits": plain.scheme.type.bits,
            "group_size": size,
            "sym": symmetric,
            "desc_act": shuffled,
        }
        self.layers |= dict.fromkeys(names, tuple(settings.items()))
        return tensors

    def config(self, float_layers: Sequence[str], head: str | None) -> dict[str, Any]:
        ((commonest, _),) = Counter(self.layers.values()).most_common(1)
        dynamic: dict[str, dict] = {f"-:{re.escape(name)}$": {} for name in float_layers if name != head}
        for name, settings in self.layers.items():
            if settings != commonest:
                dynamic[f"+:{re.escape(name)}$"] = dict(settings)
        return {
            "quant_method": "gptq",
            "checkpoint_format": self.format,
            **dict(commonest),
            "lm_head": head in self.layers,
            **({"dynamic": dynamic} if dynamic else {}),
        }


class QqqWriter(GptqWriter):
    """Writes QQQ's tensors, under the config that GPTQModel gives them."""

    def __init__(self) -> None:
        super().__init__("qqq")

    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        tensors = write_qqq(plain)
        size = plain.scheme.group_size if "s_group" in tensors else PER_CHANNEL
        settings = {"bits": 4, "group_size": size, "sym": True, "desc_act": False}
        self.layers |= dict.fromkeys(names, tuple(settings.items()))
        return tensors

    def config(self, float_layers: Sequence[str], head: str | None) -> dict[str, Any]:
        return super().config(float_layers, head) | {"quant_method": "qqq"}
