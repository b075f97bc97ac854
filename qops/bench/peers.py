"""Other projects' kernels. One that is not installed raises ImportError when it is given a layer."""

from __future__ import annotations

import functools
import importlib
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qops.bench.contenders import Contender, Kernel, Layer
from qops.formats.fields import pack_fields
from qops.formats.marlin import permute_scales, tile_codes
from qops.scheme import ACTIVATION_DTYPES, PER_CHANNEL, round_tokens

# vLLM's id for its type uint4b8: 4 mantissa bits, a bias of 8, and IEEE's convention for NaN.
_VLLM_INT4 = 4 << 8 | 8 << 17 | 1 << 50


def tinygemm(layer: Layer) -> Kernel:
    """PyTorch's own int4 kernel."""
    codes, scales, group_size = layer.int4.codes, _scales(layer).t(), layer.int4.scheme.group_size
    high_first = (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous()
    inner_k_tiles = next((tiles for tiles in (8, 4) if codes.shape[1] % (16 * tiles) == 0), 2)
    packed = torch._convert_weight_to_int4pack(high_first, inner_k_tiles)
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()

    def call(x: Tensor, w: Tensor, s: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, w, group_size, s)

    return Kernel(call, (packed, scales_and_offsets), layer.int4.dequantize())


def marlin(layer: Layer) -> Kernel:
    """vLLM's Marlin, with the float32 reduction that vLLM uses."""
    gemm, (n, k), device = _vllm_op("marlin_gemm"), layer.weight.shape, layer.weight.device
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    # Releases differ in their optional arguments, so each one that the schema has starts as None.
    arguments: dict[str, Any] = dict.fromkeys(argument.name for argument in gemm.default._schema.arguments)
    arguments |= {"is_k_full": True} if "is_k_full" in arguments else {}
    arguments |= {"b_type_id": _VLLM_INT4, "size_n": n, "size_k": k, "is_zp_float": False}
    arguments |= {"use_atomic_add": False, "use_fp32_reduce": True}
    arguments["workspace"] = torch.zeros(4 * sms, dtype=torch.int32, device=device)

    def call(x: Tensor, w: Tensor, s: Tensor) -> Tensor:
        arguments.update(a=x, b_q_weight=w, b_scales=s, size_m=x.shape[0])
        return gemm(*arguments.values())

    operands = tile_codes(layer.int4.codes, 4), permute_scales(_scales(layer).t()).contiguous()
    return Kernel(call, operands, layer.int4.dequantize())


def machete(layer: Layer) -> Kernel:
    """vLLM's Machete, on the schedule that it picks itself."""
    mm, dtype, group_size = _vllm_op("machete_mm"), layer.weight.dtype, layer.int4.scheme.group_size
    column_major = pack_fields(layer.int4.codes, 4, axis=1).t()
    packed = _vllm_op("machete_prepack_B")(column_major, dtype, _VLLM_INT4, dtype)

    def call(x: Tensor, w: Tensor, s: Tensor) -> Tensor:
        return mm(x, w, _VLLM_INT4, None, s, None, group_size, None, None, None)

    return Kernel(call, (packed, _scales(layer).t().contiguous()), layer.int4.dequantize())


def humming(layer: Layer, pdl: bool = False, activations: str | None = None) -> Kernel:
    """Humming with its own tile choices. `pdl` adds dependent launch, which it leaves off on an H100."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    (n, k), group_size = layer.weight.shape, layer.int4.scheme.group_size
    weight_config = {"dtype": "int4", "group_size": 0 if group_size == PER_CHANNEL else group_size}
    input_config = activations and {"dtype": {"int8": "int8", "fp8": "float8e4m3"}[activations]}
    module = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=weight_config,
        input_config=input_config,
        torch_dtype=layer.weight.dtype,
    )
    module.cuda()
    module.load_from_tensors(
        {"weight": pack_fields(layer.int4.codes, 4, axis=1), "weight_scale": _scales(layer)}
    )
    module.transform()

    # Left alone, it would compile a kernel for every range of M, and not only for the ones that are timed.
    config, launch = module.humming_config, {"use_pdl": True} if pdl else {}
    ranges = [
        [above, m, {**get_heuristics_config(config, shape_m=m), **launch}]
        for above, m in itertools.pairwise([0, *sorted(layer.tokens)])
    ]
    ranges[-1][1] = 1 << 30
    options = {"tuning_config": json.dumps(ranges), "locks": module.locks, **launch}
    options["weight_scale_2"] = getattr(module, "weight_scale_2", None)

    def call(x: Tensor, w: Tensor, s: Tensor) -> Tensor:
        return humming_forward(config, x, w, s, **options)

    return Kernel(call, (module.weight.data, module.weight_scale.data), layer.int4.dequantize(), activations)


def w8a8(layer: Layer, activations: str, multiply: Callable[..., Tensor]) -> Kernel:
    """A W8A8 GEMM alone, with a scale for each channel and token. x is rounded outside the time."""
    dtype = ACTIVATION_DTYPES[activations]
    rounded: list[Tensor] = []
    codes, scales = round_tokens(layer.weight, dtype)

    def call(x: Tensor, w: Tensor, s: Tensor) -> Tensor:
        if not rounded or len(rounded[0]) != len(x):  # the suite has one x for each token count
            rounded[:] = round_tokens(x, dtype)
        q, token_scales = rounded
        return multiply(q, w.t(), token_scales[:, None], s[None], out_dtype=x.dtype)

    return Kernel(call, (codes, scales), codes.float() * scales[:, None], activations)


def _cutlass(q: Tensor, w: Tensor, *scales: Tensor, out_dtype: torch.dtype) -> Tensor:
    y = q.new_empty(len(q), w.shape[1], dtype=out_dtype)
    _vllm_op("cutlass_scaled_mm")(y, q, w, *scales, None)
    return y


PEERS: dict[str, Contender] = {
    "tinygemm": tinygemm,
    "marlin": marlin,
    "machete": machete,
    "humming": humming,
    "humming-pdl": functools.partial(humming, pdl=True),
}
# These run only when they are asked for.
A8_PEERS: dict[str, Contender] = {
    f"humming-{activations}{'-pdl' * pdl}": functools.partial(humming, pdl=pdl, activations=activations)
    for activations in ("int8", "fp8")
    for pdl in (False, True)
}
A8_PEERS |= {
    "cutlass-fp8": functools.partial(w8a8, activations="fp8", multiply=_cutlass),
    "cutlass-int8": functools.partial(w8a8, activations="int8", multiply=_cutlass),
    "scaled-mm": functools.partial(
        w8a8, activations="fp8", multiply=functools.partial(torch._scaled_mm, use_fast_accum=True)
    ),
}
PACKAGES = ("vllm", "humming-kernels")


def _scales(layer: Layer) -> Tensor:
    """[N, G], in the activations' dtype."""
    return layer.int4.scales.to(layer.weight.dtype).contiguous()


def _vllm_op(name: str) -> Any:
    """An op of vLLM's compiled library, which the caller may have loaded without the rest of vLLM."""
    if not hasattr(torch.ops._C, name):
        importlib.import_module("vllm._custom_ops")
    return getattr(torch.ops._C, name)
