"""Loading and saving transformers models. transformers itself is imported only once it is needed."""

from __future__ import annotations

import importlib
import os
from typing import Any

from qops.quantize.configs import Config
from qops.quantize.layers import Configs, Filter

__all__ = ["from_pretrained"]


def from_pretrained(
    path_or_id: str | os.PathLike,
    config: Configs | None = None,
    *,
    filter_fn: Filter | None = None,
    auto_class: Any = None,
    weights_file: str | None = None,
    **kwargs: Any,
) -> Any:
    """A transformers model from a GPTQ, AWQ, compressed-tensors, Marlin or QQQ folder or hub id.

    A float checkpoint is quantized as it loads, by `config` and `filter_fn` as in `quantize_`. `auto_class`
    takes the place of `AutoModelForCausalLM`. `weights_file` picks one of several safetensors files. All
    else, such as `dtype`, `device_map` and `revision`, goes to transformers.
    """
    from qops.checkpoints.loading import load

    return load(os.fspath(path_or_id), config, filter_fn, auto_class, weights_file, kwargs)


def _quant_method(_: Config) -> str:
    return importlib.import_module("qops.checkpoints.quantizer").METHOD


# All that transformers asks of a `quantization_config=`. It has no plugin discovery, so the import behind
# `quant_method` is what registers our quantizer, just before transformers looks it up.
Config.quant_method = property(_quant_method)  # type: ignore[attr-defined]
Config.to_dict = lambda self: {"quant_method": self.quant_method}  # type: ignore[attr-defined]
