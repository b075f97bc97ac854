"""The config of `quant_method: fp8`, as in Qwen's and DeepSeek's releases, and of `mxfp8`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from qops.checkpoints.dialects.awq import review_quark_export
from qops.checkpoints.dialects.dialect import Dialect, LayerFormat, parse_block
from qops.checkpoints.dialects.settings import SCHEME, words
from qops.checkpoints.dialects.w8a8 import Rounding
from qops.formats.compressed_tensors import ALL_CHANNELS, Encoding, read_compressed
from qops.scheme import PER_CHANNEL, TOKEN_GROUP, PlainWeight

# One tensor, by the names that releases give it. It multiplies, whatever the first name suggests.
_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "act_scale", "qscale_act")
# By `activation_scheme`, and the inputs of a block.
_SCALINGS = {("dynamic", None): "token", ("dynamic", TOKEN_GROUP): "group", ("static", None): "static"}


class Fp8(Dialect):
    # The lists of layers need no reading: a layer is in float if it has no scale.
    settings = SCHEME | words("""
        fmt checkpoint_format activation_scheme weight_block_size scale_fmt expert_dtype store_dtype
        modules_to_not_convert ignored_layers modules_to_convert dequantize export
        weight_scale_method weight_scale_semantics desc_act lm_head pack_dtype
    """)
    markers = frozenset(_SCALES[:-1])  # `scale` is too common a name to show anything
    default_block: ClassVar[tuple[int, int] | None] = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        review_quark_export(self, config)
        for key in ("fmt", "format"):
            if config.get(key, "e4m3") not in ("e4m3", "float8_e4m3fn", "fp8"):
                raise ValueError(f"the {key} {config[key]!r} is not supported: expected e4m3")
        block = config.get("weight_block_size", self.default_block)
        self.block = None if block is None else parse_block("weight_block_size", block)
        # GPTQModel's `weight_scale_inv` is what its name says, and this key is the only sign.
        semantics = config.get("weight_scale_semantics")
        if semantics not in (None, "inverse"):
            raise ValueError(f"the weight_scale_semantics {semantics!r} is not supported: expected inverse")
        self.divides = semantics is not None
        self.rounding = None
        if asked := config.get("activation_scheme"):
            groups = None if self.block is None else self.block[1]
            if scaling := _SCALINGS.get((asked, groups)):
                self.rounding = self.rounding_for("FP8", Rounding(scaling, _ACTIVATION_SCALES))
            else:
                self.activations.add("FP8")

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        scale = next((name for name in _SCALES if name in present), _SCALES[0])
        return LayerFormat(
            ("weight", scale),
            functools.partial(self._read, scale),
            _ACTIVATION_SCALES,
            rounding=self.rounding,
        )

    def _read(self, scale: str, tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
        channels, size = self.block or (ALL_CHANNELS if tensors[scale].numel() == 1 else 1, PER_CHANNEL)
        plain = read_compressed(tensors, Encoding("fp8", size, channels), n, k, scale)
        return replace(plain, scales=1 / plain.scales.float()) if self.divides else plain


class Mxfp8(Fp8):
    default_block = 1, 32
