"""A small call for each kernel, and for each way in which its CTAs work together.

Run as a module, it makes each once, for compute-sanitizer to watch: all, or those whose names match a pattern.
"""

import functools
import re
import sys

import torch

import qops
from qops.backends import cuda, dispatch
from qops.layout import pack
from qops.ops import a8, dequantize, linear
from tests.backends.test_lora import forced_plan
from tests.ops.test_many import Call, linear_many
from tests.support.adapters import Adapters
from tests.support.experts import OPTIONS, random_case
from tests.support.weights import A8_KINDS, random_plain

BF16 = torch.bfloat16


def gemm(loop, kind, m, n, k, **plan):
    plain = random_plain(kind, n, k, BF16, "cuda")
    w = pack(plain, BF16)
    x, bias = (torch.randn(shape, dtype=BF16, device="cuda") for shape in ((m, k), n))

    def call():
        with qops.backend(loop), cuda.tuning(**plan):
            if kind in A8_KINDS:
                dtype = torch.float8_e4m3fn if "fp8" in kind else torch.int8
                tokens = torch.ops.qops.quantize_tokens(x, dtype)
                return a8.linear_quantized(*tokens, w, bias, plain.scheme.activations)
            return linear(x, w, bias)

    return call


def gate(m):
    arguments = Call("int4_g128", (328, 328), BF16, True, "cuda").draw(m)
    return lambda: linear_many(*arguments, "silu")[0]


def experts(loop, kind, tokens, routing, options="default", size=328):
    case = random_case(
        kind, tokens, 12, 3, size, 200 if size % 64 else 192, BF16, "cuda", routing, **OPTIONS[options]
    )

    def call():
        with qops.backend(loop):
            return case.run()

    return call


def blocks_of_experts(loop):
    return {
        f"{loop}, experts for one token": experts(loop, "int4_g128", 1, "uniform"),
        f"{loop}, empty experts": experts(loop, "mxfp4", 40, "skewed", "gpt_oss"),
        f"{loop}, every token on one expert": experts(loop, "int4_act_order", 300, "one_expert", "llama4"),
        f"{loop}, few rows read in place": experts(loop, "int4_g128", 5, "strays", size=320),
        f"{loop}, more rows read in place": experts(loop, "int4_g128", 70, "skewed", size=320),
        f"{loop}, many rows read in place": experts(loop, "int4_g128", 500, "one_expert", size=320),
        f"{loop}, ids without an expert": experts(loop, "int8_g32", 150, "strays", "relu2"),
    }


def norm(m, k):
    x, residual = torch.randn(2, m, k, dtype=BF16, device="cuda")
    return lambda: torch.cat(torch.ops._qops.rms_norm(x, residual, x[0], 1e-5, 0))


def lora(loop, m, rows, cluster):
    adapters = Adapters.random([16, 5, 80], 520, (264,), BF16, "cuda")
    (x, (old,)), slots = adapters.batch(m), torch.randint(-1, 3, (m,), device="cuda")

    def call():
        y = old.clone()
        with qops.backend(loop), forced_plan(rows, cluster, 2):
            adapters.apply([y], x, slots)
        return y

    return call


def families():
    """Calls by name. Each has its own operands, and returns a new tensor."""
    calls = {
        "mma, one pass": gemm("mma", "int8_g32", 70, 200, 640, split=1),
        "mma, two passes": gemm("mma", "int4_g128", 3, 203, 2048, split=3),
        "mma, gathered input": gemm("mma", "int4_act_order", 9, 200, 576),
        "mma, int8": gemm("mma", "qqq_g128", 20, 200, 1000),
        "dequantize": functools.partial(
            dequantize, pack(random_plain("int4_ragged", 70, 300, BF16, "cuda"), BF16)
        ),
        "norm": norm(3, 1000),
        "lora, one CTA": lora("mma", 40, 16, 1),
        **blocks_of_experts("mma"),
    }
    if dispatch.obstacle("wgmma", torch.device("cuda")):
        return calls
    return calls | {
        "wgmma, warps split k": gemm("wgmma", "int4_g128", 1, 200, 4096, tile=0, split=1),
        "wgmma, a cluster splits k": gemm("wgmma", "nvfp4", 30, 203, 4096, tile="32x128x128", split=4),
        "wgmma, inbox in the ring": gemm("wgmma", "int4_g64", 100, 264, 2048, tile="128x256x128", split=2),
        "wgmma, persistent": gemm("wgmma", "int4_g128", 1200, 2048, 256, tile="128x128x128", split=1, pair=1),
        "wgmma, paired": gemm("wgmma", "fp8_channel", 130, 520, 1024, tile="128x128x128", pair=2),
        "wgmma, with a tail": gemm(
            "wgmma", "int4_other_scales", 130, 840, 1024, tile="128x192x128", channel_tiles=3
        ),
        "wgmma, a split by mail": gemm(
            "wgmma", "int4_g128", 100, 520, 2048, tile="128x128x128", split=4, pair=2, mail=1
        ),
        "wgmma, stream-K": gemm("wgmma", "int4_g128", 500, 2304, 640, tile="64x192x128", split=1, mail=1),
        "wgmma, one warpgroup": gemm(
            "wgmma", "int4_g128", 200, 328, 1024, tile="112x64x128", split=1, pair=2
        ),
        "wgmma, two decoders": gemm("wgmma", "int4_sym_outliers", 30, 1000, 4096, tile="32x128x128", split=3),
        "wgmma, gate": gate(20),
        "wgmma, int8": gemm("wgmma", "qqq_g128", 70, 200, 2048),
        "wgmma, fp8": gemm("wgmma", "a8_fp8_g128", 130, 200, 1024, tile="128x128x128"),
        "wgmma, fp8 in blocks": gemm("wgmma", "w8a8_fp8_g128", 130, 200, 1024, tile="96x128x128"),
        "lora, a cluster": lora("wgmma", 40, 16, 4),
        "lora, long jobs": lora("wgmma", 300, 64, 2),
        **blocks_of_experts("wgmma"),
    }


if __name__ == "__main__":
    for name, call in families().items():
        if all(re.search(pattern, name) for pattern in sys.argv[1:]):
            print(name, flush=True)
            call()
            torch.cuda.synchronize()
