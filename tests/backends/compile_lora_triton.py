"""Compiles the Triton LoRA kernel for GPUs that are not here, and prints the shared memory of each launch.

It runs as a process of its own, because Triton chooses between compiler and interpreter when it is imported.
"""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from qops.backends.routing import Routing
from qops.backends.triton import lora as backend


def compile_launches(arch, function, *operands):
    kernel = backend._routed_matmul
    with mock.patch.object(backend, "_routed_matmul") as launcher:
        function(*operands)
    for args, kwargs in launcher.__getitem__.return_value.call_args_list:
        options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages")}
        values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs | {"OVERLAP": arch >= 90}
        # Loads are staged in shared memory only where they are known to be dense and aligned.
        constants = {
            name: value
            for name, value in values.items()
            if name.isupper() or value is None or name.endswith("stride")
        }
        signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in values}
        aligned = {
            (i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if "*" in kind
        }
        source = ASTSource(kernel, signature, constants, aligned)
        print(triton.compile(source, GPUTarget("cuda", arch, 32), options).metadata.shared)


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


if __name__ == "__main__":
    ints, scales = empty(torch.int32, 4), empty(torch.float32, 4)
    for arch, dtype, segments in (90, torch.bfloat16, ()), (80, torch.float32, (ints, ints)):
        x, a, b = empty(dtype, 4096, 1024), empty(dtype, 4, 256, 1024), empty(dtype, 4, 1024, 256)
        compile_launches(arch, backend.lora, x, x, a, b, Routing(ints, *segments), ints, scales)
    x, w = empty(torch.float16, 4096, 1024), empty(torch.float16, 1024, 1024)
    compile_launches(90, backend.segmented_matmul, x, x, [w], [w[0]], ints, ints)
    compile_launches(80, backend.segmented_matmul_at, x, x, ints.long(), ints, ints, 1, True)
