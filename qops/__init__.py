"""Fast 4- and 8-bit linear layers for PyTorch. The names in `__all__` are the public API."""

from qops import compat as compat
from qops import integrations as integrations
from qops import lora as lora
from qops import lora_ops as lora_ops
from qops import ops as ops  # registers torch.ops.qops
from qops import ops_many as ops_many
from qops import ops_norm as ops_norm
from qops.api import quantize_
from qops.checkpoints import from_pretrained
from qops.dispatch import backend, batch_invariant
from qops.quantize.configs import (
    marlin_fp8,
    marlin_int4,
    marlin_int8,
    marlin_mxfp4,
    marlin_nvfp4,
    qqq_w4a8,
    w4a8_fp8,
)
from qops.tensor import MarlinQTensor, QuantizedTokens

__all__ = [
    "MarlinQTensor",
    "QuantizedTokens",
    "backend",
    "batch_invariant",
    "from_pretrained",
    "marlin_fp8",
    "marlin_int4",
    "marlin_int8",
    "marlin_mxfp4",
    "marlin_nvfp4",
    "qqq_w4a8",
    "quantize_",
    "w4a8_fp8",
]
