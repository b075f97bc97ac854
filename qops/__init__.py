"""Fast 4- and 8-bit linear layers for PyTorch. The names in `__all__` are the public API."""

import sys

from qops import compat as compat
from qops import fuse as fuse
from qops import integrations as integrations
from qops import lora as lora
from qops import ops as ops
from qops.api import generate, quantize_
from qops.backends.dispatch import backend, batch_invariant
from qops.checkpoints import enable, from_pretrained
from qops.quantize.configs import (
    marlin_fp8,
    marlin_int4,
    marlin_int8,
    marlin_mxfp4,
    marlin_nvfp4,
    qqq_w4a8,
    w4a8_fp8,
    w8a8_fp8,
    w8a8_int8,
)
from qops.tensor import MarlinQTensor, QuantizedTokens
from qops.tensor.experts import experts

__all__ = [
    "MarlinQTensor",
    "QuantizedTokens",
    "backend",
    "batch_invariant",
    "enable",
    "experts",
    "from_pretrained",
    "generate",
    "marlin_fp8",
    "marlin_int4",
    "marlin_int8",
    "marlin_mxfp4",
    "marlin_nvfp4",
    "qqq_w4a8",
    "quantize_",
    "w4a8_fp8",
    "w8a8_fp8",
    "w8a8_int8",
]

lora_ops = sys.modules["qops.lora_ops"] = ops.lora  # the documented name
