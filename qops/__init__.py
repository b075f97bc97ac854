"""Fast 4- and 8-bit linear layers for PyTorch. The names in `__all__` are the public API."""

from qops import ops as ops  # registers torch.ops.qops
from qops.dispatch import backend

__all__ = ["backend"]
