"""Compiles the Triton kernel for GPUs that are not here, and prints the shared memory that each case takes.

It runs as a process of its own, because Triton chooses between compiler and interpreter when it is imported.
"""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from qops.backends import triton as backend
from qops.layout import pack
from tests.weights import random_plain


def compile_kernel(arch, kind, dtype, m, n=64, k=1024):
    kernel = backend._gemm
    w = pack(random_plain(kind, n, k, dtype), dtype)
    w = w._make(t.to("meta") if isinstance(t, torch.Tensor) else t for t in w)
    x = torch.empty(m, k, dtype=dtype, device="meta")
    with mock.patch.object(backend, "_gemm") as launcher:
        backend.linear(x, w, x.new_empty(n), x.new_empty(m, dtype=torch.float32))
    args, kwargs = launcher.__getitem__.return_value.call_args
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {name: value for name, value in values.items() if name.isupper() or value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in values}
    # Loads are staged in shared memory only where they are known to be aligned.
    aligned = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        for name in values
        if signature[name].startswith("*") or name in ("n", "k")
    }
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", arch, 32))


if __name__ == "__main__":
    for case in sys.argv[1:]:
        arch, kind, dtype, m = case.split(",")
        print(compile_kernel(int(arch), kind, getattr(torch, dtype), int(m)).metadata.shared)
