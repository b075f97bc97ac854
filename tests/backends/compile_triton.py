"""Compiles the Triton kernels for GPUs that are not here, and prints the shared memory that each case takes.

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
from qops.backends.experts_block import Block
from qops.backends.triton import decode, experts
from qops.layout import pack, token_width
from tests.support.experts import random_case
from tests.support.weights import A8_KINDS, random_plain


def compile_kernel(arch, kind, dtype, m, n=64, k=1024):
    """`kind` names a weight, or is "tokens" for the quantizer. With no tokens, the weight is dequantized."""
    x = torch.empty(m, k, dtype=dtype, device="meta")
    if kind == "tokens":
        return compile_launch(arch, "_quantize_int8", backend.quantize_tokens, x, torch.int8)
    w = pack(random_plain(kind, n, k, dtype), dtype)
    w = w._make(t.to("meta") if isinstance(t, torch.Tensor) else t for t in w)
    if m == 0:
        return compile_launch(arch, "_dequantize", decode.dequantize, w, dtype)
    bias, token_scales = x.new_empty(n), x.new_empty(m, dtype=torch.float32)
    if kind in A8_KINDS:
        q = x.new_empty(m, token_width(k), dtype=torch.int8)
        if kind == "w8a8_fp8_g128":
            group_scales = token_scales.new_empty(m, k // 128)
            return compile_launch(arch, "_gemm", backend.linear, x, w, bias, group_scales)
        return compile_launch(arch, "_gemm_int8", backend.linear_a8, q, token_scales, w, bias)
    return compile_launch(arch, "_gemm", backend.linear, x, w, bias, token_scales)


def compile_experts(arch, kind, dtype, m):
    """`kind` is that of the weights, or "sum" for the kernel that adds up a token's slots."""
    case = random_case("int4_g128" if kind == "sum" else kind, m, 2, 2, 64, 256, dtype)
    x, ids, weights, gate_up, down = (
        t.to("meta") for t in (case.x, case.ids, case.weights, case.gate_up, case.down)
    )
    block = Block(gate_up.packed, None, down.packed, x.new_empty(2, 64), "silu", 1.0, 7.0, 0.0, False)
    name, other = ("_sum_slots", "_grouped_gemm") if kind == "sum" else ("_grouped_gemm", "_sum_slots")
    with mock.patch.object(experts, other):
        return compile_launch(arch, name, experts.experts, x, ids, weights, block)


def compile_launch(arch, kernel_name, function, *operands):
    module = sys.modules[function.__module__]
    kernel = getattr(module, kernel_name)
    with mock.patch.object(module, kernel_name) as launcher:
        function(*operands)
    args, kwargs = launcher.__getitem__.return_value.call_args
    options = {name: kwargs.pop(name) for name in kwargs.keys() - kernel.arg_names}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {name: value for name, value in values.items() if name.isupper() or value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in values}
    # Loads are staged in shared memory only where they are known to be aligned.
    aligned = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        for name in values
        if signature[name].startswith("*") or name in ("n", "k")
    }
    return triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", arch, 32), options
    )


if __name__ == "__main__":
    for case in sys.argv[1:]:
        arch, kind, dtype, m = case.split(",")
        build = compile_experts if kind.startswith("experts:") else compile_kernel
        print(build(int(arch), kind.removeprefix("experts:"), getattr(torch, dtype), int(m)).metadata.shared)
