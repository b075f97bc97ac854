"""The families of checkpoints. A new one is a module here, and a row of `FAMILIES`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from qops.checkpoints.dialects.auto_round import AutoRound
from qops.checkpoints.dialects.awq import Awq
from qops.checkpoints.dialects.compressed_tensors import CompressedTensors, CompressedTensorsWriter
from qops.checkpoints.dialects.dialect import Dialect, Writer
from qops.checkpoints.dialects.fp8 import Fp8, Mxfp8
from qops.checkpoints.dialects.gptq import Gptq, Marlin, Qqq
from qops.checkpoints.dialects.gptq_writer import GptqWriter, QqqWriter
from qops.checkpoints.dialects.modelopt import ModelOpt
from qops.checkpoints.dialects.mxfp4 import Mxfp4, Mxfp4Writer

FAMILIES: dict[str, type[Dialect]] = {  # by quant_method
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp8": Mxfp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "auto-round": AutoRound,
    "marlin": Marlin,
    "qqq": Qqq,
}
WRITERS: dict[str, Callable[[], Writer]] = {  # by `save_pretrained`'s format
    "compressed-tensors": CompressedTensorsWriter,
    "gptq": partial(GptqWriter, "gptq"),
    "gptq_v2": partial(GptqWriter, "gptq_v2"),
    "mxfp4": Mxfp4Writer,
    "qqq": QqqWriter,
}
QUANTIZED_TENSORS = frozenset().union(*(dialect.markers for dialect in FAMILIES.values()))


def method_of(settings: Mapping[str, Any]) -> str:
    """Old files do not name their method, but their keys give it away."""
    guess = "awq" if "zero_point" in settings or "gem" in str(settings.get("version")).lower() else "gptq"
    guess = "compressed-tensors" if "config_groups" in settings else guess
    guess = "modelopt" if "quant_algo" in settings else guess
    method = str(settings.get("quant_method", guess)).lower().replace("_", "-").removeprefix("intel/")
    return "modelopt" if method.startswith("modelopt-") else method  # the engines' names, as modelopt_fp4


def parse(where: str, settings: Mapping[str, Any]) -> Dialect:
    """The meaning of the settings that the file `where` holds. It warns of each that qops will not obey."""
    if (method := method_of(settings)) not in FAMILIES:
        *others, last = FAMILIES
        raise ValueError(
            f"{where}: the quant_method {method!r} is not supported: expected {', '.join(others)} or {last}"
        )
    try:
        dialect = FAMILIES[method](settings)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{where}: the quantization settings are malformed: {error!r}") from error

    if dialect.unknown:
        warnings.warn(
            f"{where} has settings that qops does not know, and ignores: {', '.join(sorted(dialect.unknown))}"
            ". If they change what the tensors mean, the model is wrong",
            stacklevel=2,
        )
    if dialect.activations:
        warnings.warn(
            f"this checkpoint asks for {' and '.join(sorted(dialect.activations))} activations; "
            "qops runs it weight-only, with activations in the model's dtype"
            + ". For W8A8, pass w8a8=True to qops.from_pretrained"
            * dialect.offers_w8a8,
            stacklevel=2,
        )
    if dialect.cache:
        warnings.warn(
            f"this checkpoint asks for a quantized KV cache ({', '.join(dialect.cache)}); "
            "qops drops its scales, and keeps the cache in the model's dtype",
            stacklevel=2,
        )
    return dialect
