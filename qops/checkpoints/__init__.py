"""Loading and saving transformers models. transformers itself is imported only once it is needed."""

from __future__ import annotations

import os
from typing import Any

from qops.checkpoints.marks import register
from qops.quantize.configs import Config
from qops.quantize.layers import Configs, Filter

__all__ = ["enable", "from_pretrained"]


def from_pretrained(
    path_or_id: str | os.PathLike,
    config: Configs | None = None,
    *,
    filter_fn: Filter | None = None,
    auto_class: Any = None,
    weights_file: str | None = None,
    w8a8: bool | None = None,
    **kwargs: Any,
) -> Any:
    """A transformers or diffusers model from a folder or hub id, in any of the formats that qops reads.

    A float checkpoint is quantized as it loads, by `config` and `filter_fn` as in `quantize_`. `auto_class`
    takes the place of the class that the config names. `weights_file` picks one of several safetensors files.
    `w8a8` says whether 8-bit weights round their activations as the checkpoint asks, or run weight-only. By
    default, only what qops saved as W8A8 rounds them.
    All else, such as `dtype`, `device_map` and `revision`, goes to transformers.
    """
    from qops.checkpoints.loading import load

    return load(os.fspath(path_or_id), config, filter_fn, auto_class, weights_file, w8a8, kwargs)


def enable() -> None:
    """From now on, whatever loads a quantized checkpoint by its path runs it on qops, in this whole process.

    That covers transformers' classes and pipelines, and tools that build on them, such as PEFT and lm-eval.
    Float checkpoints, and methods that qops does not read, load as before.
    """
    from qops.checkpoints.takeover import take_over

    take_over()


# All that transformers and diffusers ask of a `quantization_config=`. Reading `quant_method` registers our
# quantizer, just before they look it up.
Config.quant_method = property(lambda _: register())  # type: ignore[attr-defined]
Config.to_dict = lambda self: {"quant_method": str(self.quant_method)}  # type: ignore[attr-defined]
