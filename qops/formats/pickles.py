"""PyTorch's own files, as `pytorch_model.bin` and `adapter_model.bin`."""

from __future__ import annotations

import os
import pickle
import zipfile

import torch
from torch import Tensor


def load_tensors(path: str | os.PathLike) -> dict[str, Tensor]:
    """A dict of tensors, mapped where the format allows. It runs no code from the file."""
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ValueError(f"{path} is truncated or corrupt, or holds more than tensors: {error}") from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise ValueError(f"{path} does not hold a dict of tensors")
    size = os.path.getsize(path)
    for key, t in tensors.items():
        # With a stride of 0, a few bytes can claim any shape.
        if t.numel() > 2 * size:
            raise ValueError(f"{path}: {key} has shape {list(t.shape)}, which {size:,} bytes cannot hold")
    return tensors
