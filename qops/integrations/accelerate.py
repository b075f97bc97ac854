"""Lets accelerate keep a quantized weight on disk, where it keeps each tensor as one NumPy array.

Only a quantized weight, or the file of one, takes another path than before.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
from torch import Tensor

from qops.tensor import MarlinQTensor

_DTYPE = "MarlinQTensor"  # in the folder's index
_offload: Any = sys.modules["accelerate.utils.offload"]  # its package may be only half imported
_write, _read = _offload.offload_weight, _offload.load_offloaded_weight


def offload_weight(weight: Tensor, weight_name: str, offload_folder: str, index: dict | None = None) -> Any:
    if not isinstance(weight, MarlinQTensor):
        return _write(weight, weight_name, offload_folder, index)
    torch.save(weight.detach().cpu(), os.path.join(offload_folder, f"{weight_name}.dat"))
    if index is not None:
        index[weight_name] = {"dtype": _DTYPE, "shape": list(weight.shape)}
    return index


def load_offloaded_weight(weight_file: str, weight_info: dict) -> Tensor:
    if weight_info["dtype"] != _DTYPE:
        return _read(weight_file, weight_info)
    return torch.load(weight_file, weights_only=True)


_offload.offload_weight, _offload.load_offloaded_weight = offload_weight, load_offloaded_weight
