"""The config of a checkpoint from NVIDIA's ModelOpt, in `config.json` or `hf_quant_config.json`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qops.checkpoints.dialects.dialect import Dialect, LayerFormat, parse_block
from qops.checkpoints.dialects.settings import words
from qops.checkpoints.dialects.w8a8 import Rounding
from qops.formats.compressed_tensors import ALL_CHANNELS, Encoding, read_compressed
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, PlainWeight, expect

_NVFP4, _MXFP4 = Encoding("nvfp4", 16), Encoding("mxfp4", 32)
_ALGORITHMS = {  # the weights, and the activations that it asks for
    "FP8": (Encoding("fp8", PER_CHANNEL, ALL_CHANNELS), "FP8"),
    "FP8_PER_CHANNEL_PER_TOKEN": (Encoding("fp8", PER_CHANNEL), "FP8"),
    "FP8_PB_WO": (Encoding("fp8", 128, 128), None),
    "MXFP8": (Encoding("fp8", 32), "FP8"),
    "NVFP4": (_NVFP4, "FP4"),
    "W4A16_NVFP4": (_NVFP4, None),
    "MXFP4": (_MXFP4, "FP4"),
    "W4A8_MXFP4_FP8": (_MXFP4, "FP8"),
    "W4A16_MXFP4": (_MXFP4, None),
    "W8A16": (Encoding("int8", PER_CHANNEL), None),
}
_W8A8 = {"FP8": Rounding("static"), "FP8_PER_CHANNEL_PER_TOKEN": Rounding("token")}
_PER_LAYER = words("quant_algo group_size")


class ModelOpt(Dialect):
    # `config_groups` repeats `quant_algo` in compressed-tensors' words. A layer without a scale is in float.
    settings = _PER_LAYER | words("quantized_layers config_groups ignore exclude_modules quant_library")
    markers = words("weight_scale weight_scale_2")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.default, self.layers = None, {}
        if str(config.get("quant_algo")).upper() == "MIXED_PRECISION":
            for name, settings in config["quantized_layers"].items():
                self.review(settings, _PER_LAYER, "quantized_layers.*.")
                self.layers[name] = self._encoding(settings)
        elif config.get("quant_algo") or not self.cache:
            self.default = self._encoding(config)

    def _encoding(self, settings: Mapping[str, Any]) -> tuple[Encoding, Rounding | None]:
        if (name := str(settings.get("quant_algo")).upper()) not in _ALGORITHMS:
            raise ValueError(
                f"the quant_algo {settings.get('quant_algo')!r} is not supported: "
                f"expected {', '.join(_ALGORITHMS)} or MIXED_PRECISION"
            )
        encoding, activations = _ALGORITHMS[name]
        if name in _W8A8:
            return encoding, self.rounding_for("FP8", _W8A8[name])
        self.activations.update(filter(None, [activations]))
        size = settings.get("group_size") or encoding.group_size
        if encoding.channels > 1:
            channels, size = parse_block("group_size", [size, size])
            return replace(encoding, group_size=size, channels=channels), None
        if encoding.group_size not in (size, PER_CHANNEL):
            raise ValueError(f"{name} has groups of {encoding.group_size}, but group_size is {size!r}")
        return encoding, None

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        if (found := next(filter(None, map(self.layers.get, names)), self.default)) is None:
            return None
        encoding, rounding = found
        required = ("weight", "weight_scale", *["weight_scale_2"] * (encoding.weight_type == "nvfp4"))
        return LayerFormat(required, functools.partial(_read, encoding), ("input_scale",), rounding=rounding)


def _read(encoding: Encoding, tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
    scales = tensors["weight_scale"]
    if scales.ndim == 4:  # blocks, as [N / size, 1, K / size, 1]
        scales = scales.squeeze((1, 3))
    plain = read_compressed({**tensors, "weight_scale": scales}, encoding, n, k)
    if (second := tensors.get("weight_scale_2")) is None:
        return plain
    # It multiplies, where compressed-tensors' global scale divides.
    expect("weight_scale_2", second.flatten(), (1,), FLOAT_DTYPES)
    return replace(plain, channel_scales=second.float().flatten().repeat(n))
