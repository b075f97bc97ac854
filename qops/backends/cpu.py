"""The PyTorch path for CPUs."""

from qops.backends.reference import dequantize, linear

__all__ = ["dequantize", "linear"]
