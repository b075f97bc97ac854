"""Refuses `dense.data = quantized`, which would lose the float weight and leave a tensor with no memory.

PyTorch asks neither tensor's class about that, only the op below. Its kernel here is reached by subclasses
alone, and hands all but ours on to the one that was there.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from qops.tensor.core import ON_NEW_WEIGHT, MarlinQTensor

_OP, _KEY = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"


@functools.cache
def _install() -> torch.library.Library:
    """A process without a quantized weight is left as it is. The cache keeps the library alive."""
    usual, library = torch.library.get_kernel(_OP, _KEY), torch.library.Library("aten", "IMPL")

    def kernel(keys: Any, target: Tensor, source: Tensor) -> bool:
        if isinstance(source, MarlinQTensor) and not isinstance(target, MarlinQTensor):
            raise TypeError(
                "the data of a dense tensor cannot become quantized; assign "
                "nn.Parameter(quantized, requires_grad=False) in its place"
            )
        return usual.call_boxed(keys, target, source)

    library.impl(_OP, kernel, _KEY, with_keyset=True)
    return library


ON_NEW_WEIGHT.append(_install)
