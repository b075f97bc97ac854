"""The ops of `torch.ops.qops` and the private `torch.ops._qops`. Importing this registers them all."""

from qops.backends import cpu_kernel, cuda
from qops.ops import a8, attention, experts, lora, lora_at, many, marlin, norm
from qops.ops.weight_only import dequantize, linear
from qops.ops.writes import to_write

__all__ = [
    "a8",
    "attention",
    "dequantize",
    "experts",
    "linear",
    "lora",
    "lora_at",
    "many",
    "marlin",
    "norm",
    "to_write",
]

cuda.library()
cpu_kernel.configure()
