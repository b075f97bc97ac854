"""The configs of GPTQ checkpoints, and of the Marlin and QQQ ones that share their vocabulary."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from qops.checkpoints.dialects.dialect import Dialect, LayerFormat, check_bits, check_group_size
from qops.checkpoints.dialects.readers import STOPS_QQQ
from qops.checkpoints.dialects.settings import HISTORY, SCHEME, SPELLINGS, respell, words
from qops.formats.gptq import WIDTHS, read_gptq
from qops.formats.groups import group_count, read_grouping
from qops.formats.marlin import read_marlin
from qops.formats.qqq import check_scales, read_qqq
from qops.formats.rules import Rules
from qops.scheme import PER_CHANNEL, PlainWeight

_PER_LAYER = SCHEME | words("desc_act pack_dtype")
_SCRATCH = ("workspace", "reduce_buffer")  # a kernel's, which some tools saved with the layer


def _name_or_pattern(expression: str) -> str | re.Pattern:
    exact = re.fullmatch(r"\^?((?:\w|\\\.)+)\$", expression)
    return exact[1].replace("\\", "") if exact else re.compile(expression)


class Gptq(Dialect):
    """GPTQ v1 and v2. Its format may also say that the tensors are Marlin's or QQQ's."""

    # `lm_head` and the list of modules need no reading: the tensors show which layers are quantized.
    settings = _PER_LAYER | words(
        "checkpoint_format is_marlin_format dynamic activation lm_head modules_in_block_to_quantize"
    )
    markers = words("qweight qzeros scales g_idx B s s_channel s_group")
    only_format: ClassVar[str | None] = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.format = self.only_format or str(config.get("checkpoint_format", "gptq")).lower()
        if config.get("is_marlin_format") and self.format != "qqq":
            self.format = "marlin"
        if self.format not in ("gptq", "gptq_v2", "marlin", "qqq"):
            raise ValueError(
                f"the format {self.format!r} is not supported: expected gptq, gptq_v2, marlin or qqq"
            )
        if activation := config.get("activation"):
            mode = activation if isinstance(activation, str) else activation.get("mode", "w4afp8")
            self.activations.add({"w4afp8": "FP8", "w4a_nvfp4": "FP4"}.get(mode, mode))
        self.defaults = self._checked({"bits": 4, **config})
        self.rules: Rules[dict[str, Any] | None] = Rules(
            (
                _name_or_pattern(re.sub(r"^[+-]:", "", pattern)),
                None if pattern.startswith("-:") else self._overridden(respell(overrides or {})),
            )
            for pattern, overrides in config.get("dynamic", {}).items()
        )

    def _overridden(self, overrides: dict[str, Any]) -> dict[str, Any]:
        self.review(overrides, _PER_LAYER.union(HISTORY, SPELLINGS["bits"]), "dynamic.*.")
        return self._checked(self.defaults | overrides)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        check_bits(settings["bits"], WIDTHS)
        check_group_size(settings.get("group_size"))
        if (name := {"marlin": "Marlin", "qqq": "QQQ"}.get(self.format)) and settings["bits"] != 4:
            raise ValueError(f"{name} checkpoints have 4 bits, but the config says {settings['bits']}")
        return settings

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        if (settings := self.rules.get(names, self.defaults)) is None:
            return None
        if self.format == "marlin":
            read = functools.partial(_read_marlin, settings)
            return LayerFormat(("B", "s"), read, _SCRATCH, scales_follow_model=True)
        if self.format == "qqq":
            read = functools.partial(_read_qqq, settings)
            likely = ("s_group",) * (settings.get("group_size") != PER_CHANNEL)
            return LayerFormat(("B", "s_channel"), read, ("s_group", *_SCRATCH), likely=likely)
        shuffled = settings.get("desc_act") and settings.get("group_size") != PER_CHANNEL
        required = ("qweight", "qzeros", "scales", *(["g_idx"] if shuffled else []))
        read = functools.partial(read_layer, self, self.format, names[0], settings)
        return LayerFormat(required, read, ("g_idx", *_SCRATCH), scales_follow_model=True)


class Marlin(Gptq):
    only_format = "marlin"


class Qqq(Gptq):
    settings = Gptq.settings.union(STOPS_QQQ)
    only_format = "qqq"


def read_layer(
    dialect: Dialect,
    format: str | None,
    name: str,
    settings: dict[str, Any],
    tensors: Mapping[str, Tensor],
    n: int,
    k: int,
) -> PlainWeight:
    """A layer of GPTQ's tensors, with its zero points checked against the config."""
    bits = settings["bits"]
    plain = read_gptq(
        tensors["qweight"],
        tensors["qzeros"],
        tensors["scales"],
        tensors.get("g_idx"),
        bits=bits,
        group_size=settings.get("group_size"),
        v2=format == "gptq_v2",
        shape=(n, k),
    )
    if bits < 4:
        dialect.warn_once(
            f"{bits} bits",
            f"{bits}-bit weights, as in {name}, are widened to 4 bits: they keep their values, "
            "and have the size and speed of 4-bit ones",
        )
    if settings.get("sym") and plain.zeros is not None:
        middle = 1 << (bits - 1)
        low, high = (int(zero) - plain.scheme.type.midpoint + middle for zero in plain.zeros.aminmax())
        if low == high and abs(low - middle) == 1:
            raise ValueError(
                f"qzeros gives every zero point as {low}, though the config says sym: true. Its "
                f"checkpoint_format, {format}, is probably wrong: try the other of gptq and gptq_v2"
            )
        fault = f"the config says sym: true, but the zero points in {name}.qzeros span {low} to {high}"
        if bits == 3:  # writers have taken 1 from fields that straddle words in more ways than one
            raise ValueError(f"{fault}: they are packed in a way that qops does not know")
        dialect.warn_once("sym", f"{fault}; qops uses the stored zero points")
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
