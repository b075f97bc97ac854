"""Random weights of every kind, and the float64 reference that all back ends are held to."""

from dataclasses import replace

import torch

from qops.scheme import PlainWeight, Scheme, code_values, scale_values

# name: (weight type, group size, features)
KINDS = {
    "int4_sym_g128": ("int4", 128, ()),
    "int4_sym_outliers": ("int4", 128, ("outliers",)),
    "int4_g128": ("int4", 128, ("zeros",)),
    "int4_g256": ("int4", 256, ("zeros",)),
    "int4_g64": ("int4", 64, ("zeros",)),
    "int4_sym_g32": ("int4", 32, ()),
    "int4_channel": ("int4", -1, ("zeros",)),
    "int4_act_order": ("int4", 64, ("zeros", "act_order")),
    "int4_ragged": ("int4", 128, ("ragged",)),
    "int4_offsets": ("int4", 128, ("offsets", "channel_scales")),
    "int4_f32_offsets": ("int4", 64, ("offsets", "f32")),
    "int4_other_scales": ("int4", 128, ("zeros", "other_half")),
    "int8_sym_g128": ("int8", 128, ()),
    "int8_g32": ("int8", 32, ("zeros",)),
    "int8_channel": ("int8", -1, ("zeros",)),
    "int8_offsets": ("int8", 64, ("offsets",)),
    "fp8_channel": ("fp8", -1, ()),
    "fp8_f32_channel": ("fp8", -1, ("f32",)),
    "fp8_f32_g128": ("fp8", 128, ("f32",)),
    "nvfp4": ("nvfp4", 16, ("channel_scales",)),
    "mxfp4": ("mxfp4", 32, ()),
}
# The weights that take 8-bit activations. name: (weight type, group size, features, activations)
A8_KINDS = {
    "qqq_g32": ("qqq", 32, ("channel_scales",), "int8"),
    "qqq_g64": ("qqq", 64, ("channel_scales",), "int8"),
    "qqq_g128": ("qqq", 128, ("channel_scales",), "int8"),
    "qqq_g256": ("qqq", 256, ("channel_scales",), "int8"),
    "qqq_channel": ("int4", -1, ("f32",), "int8"),
    "a8_channel": ("int4", -1, (), "int8"),
    "a8_g128": ("int4", 128, (), "int8"),
    "a8_g256": ("int4", 256, ("channel_scales",), "int8"),
    "a8_g32": ("int4", 32, (), "int8"),
    "a8_fp8_channel": ("int4", -1, (), "fp8"),
    "a8_fp8_g128": ("int4", 128, (), "fp8"),
    "a8_fp8_f32_g256": ("int4", 256, ("f32",), "fp8"),
    "a8_fp8_g64": ("int4", 64, (), "fp8"),
    "w8a8_int8": ("int8", -1, (), "int8"),
    "w8a8_fp8": ("fp8", -1, ("f32",), "fp8"),
    "w8a8_fp8_g128": ("fp8", 128, ("f32",), "fp8"),
}


def random_plain(kind, n, k, dtype=torch.bfloat16, device="cpu"):
    """Every code, and a distinct scale (of either sign) and zero point for each group."""
    weight_type, group_size, features, *activations = (KINDS | A8_KINDS)[kind]
    scheme = Scheme(weight_type, group_size, *activations)
    levels, table = 1 << scheme.type.bits, (n, scheme.groups(k))

    def integers(low, high, shape):
        return torch.randint(low, high, shape, device=device).to(torch.uint8)

    def uniform(shape):
        return (torch.rand(shape, device=device) + 0.25) * (integers(0, 2, shape) * 2.0 - 1)

    def without_fp8_nan(t):
        return torch.where(t & 127 == 127, t - 1, t)

    if "f32" in features:
        dtype = torch.float32
    elif "other_half" in features:
        dtype = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    codes, scales = integers(0, levels, (n, k)), (uniform(table) * 0.5 / levels).to(dtype)
    if weight_type == "fp8":
        codes = without_fp8_nan(codes)
    elif weight_type == "nvfp4":
        scales = without_fp8_nan(integers(0, 256, table))
    elif weight_type == "mxfp4":
        scales = integers(117, 127, table)
    elif weight_type == "qqq":  # from 16 up these saturate, and those on a grid of quarters give ties
        scales = uniform(table) * 16
        scales = torch.where(integers(0, 4, table) == 0, (scales * 4).round() / 4, scales).half()

    if "outliers" in features:  # few enough that a CUDA kernel changes its decoder in the middle of a tile
        beyond = 4 if dtype == torch.float16 else 256
        scales *= torch.where(torch.rand(table, device=device) < 1 / 2000, beyond, 0.75)

    extra = {}
    if "zeros" in features:
        extra["zeros"] = integers(0, levels, table)
    if "offsets" in features:
        extra["offsets"] = (uniform(table) * 0.1).to(dtype)
    if "channel_scales" in features:
        extra["channel_scales"] = uniform((n,)) * (1e-3 if weight_type in ("nvfp4", "qqq") else 1)
    if "act_order" in features:
        extra["group_index"] = torch.randperm(k, device=device) // group_size
    if "ragged" in features:
        extra["group_index"] = torch.randint(table[1], (k,), device=device)
    return PlainWeight(scheme, codes, scales, **extra)


def exact_terms(plain):
    """The float64 weight, and the summed size of the terms that make each element."""
    name, groups = plain.scheme.weight_type, plain.input_groups()
    w = code_values(name, plain.codes).double()
    if plain.scheme.type.integer:
        w = w - (plain.scheme.type.midpoint if plain.zeros is None else plain.zeros[:, groups])
    w = w * scale_values(name, plain.scales)[:, groups]
    if name == "qqq":
        w = w.round().clamp(-128, 127)
    offsets = 0 if plain.offsets is None else plain.offsets[:, groups].double()
    channel = 1 if plain.channel_scales is None else plain.channel_scales[:, None].double()
    return (w + offsets) * channel, (w.abs() + abs(offsets)) * abs(channel)


def assert_linear(y, x, plain, bias=None, token_scales=None, compute_dtype=None):
    """Holds each element of y to the float64 product, within what rounding to `compute_dtype` explains.

    With u the unit roundoff, a term x * w is off by at most 3u of its size (x, the scale and the weight may
    each be rounded), and these errors add up like a random walk, except that a group shares its scale. Four
    times u times the terms' 2-norm is over 5 standard deviations. The result's and the bias's own rounding
    come on top, and float32 accumulation adds a walk of sqrt(K) steps.
    """
    u = torch.finfo(compute_dtype or x.dtype).eps / 2
    w, size = exact_terms(plain)
    tokens = 1 if token_scales is None else token_scales.double()[..., None]
    bias = torch.zeros((), device=x.device) if bias is None else bias.double()
    ref = x.double() @ w.T * tokens + bias
    norm = (x.double().square() @ size.square().T).sqrt() * abs(tokens)
    bound = (4 * u + 2**-23 * w.shape[1] ** 0.5) * norm + 2 * u * (ref.abs() + bias.abs())
    bound = bound + torch.finfo(x.dtype).smallest_normal * u * 2
    assert_within(y, ref, bound, x.dtype)


def random_tokens(plain, m):
    """[m, K] 8-bit activations for a weight of A8_KINDS, with every code, and their scales. Not yet packed."""
    device = plain.codes.device
    q = torch.randint(-128, 128, (m, plain.codes.shape[1]), device=device).to(torch.int8)
    if plain.scheme.activations == "fp8":
        q = torch.where(q & 127 == 127, q - 1, q).view(torch.float8_e4m3fn)
    return q, (torch.rand(m, device=device) + 0.25) / 128


def assert_linear_a8(y, q, token_scales, plain, dtype, bias=None):
    """Holds y to the float64 product of unpacked 8-bit activations.

    An integer sum is exact, which leaves four float32 roundings and the result's own. Sums of scaled groups
    add a walk of float32 roundings. Hopper's fp8 tensor cores keep 13 bits below the largest term of each
    sum and drop the rest, which is allowed for on a GPU: once, or at each 32 inputs of a sum that runs
    through all of K. `token_scales` may have a last axis, for groups of 128 inputs.
    """
    w, size = exact_terms(plain)
    is_integer, in_groups = q.dtype == torch.int8, token_scales.ndim == q.ndim
    if in_groups:
        q = q.double() * token_scales[..., torch.arange(q.shape[-1]) // 128]
    tokens = torch.ones((), device=q.device) if in_groups else token_scales.double()[..., None]
    bias = torch.zeros((), device=q.device) if bias is None else bias.double()
    product = q.double() @ w.T * tokens
    ref, info = product + bias, torch.finfo(dtype)
    bound = 2**-21 * (product.abs() + bias.abs()) + info.eps / 2 * (ref.abs() + info.smallest_normal)
    norm = (q.double().square() @ size.square().T).sqrt() * tokens.abs()
    bound += 2**-44 * norm  # the reference's own rounding
    if in_groups or not is_integer or (plain.scheme.weight_type != "qqq" and plain.scales.shape[1] > 1):
        bound += 2**-22 * w.shape[1] ** 0.5 * norm
    if not is_integer and q.is_cuda:
        largest = norm
        if not plain.scheme.is_w8a8:  # 4-bit codes are subnormal there, and so each counts as an 8
            eights = exact_terms(replace(plain, codes=torch.zeros_like(plain.codes)))[1].amax(1)
            largest = torch.maximum(norm, q.double().abs().amax(-1, keepdim=True) * eights * tokens.abs())
        bound += 2**-8 * largest
        if plain.scheme.is_w8a8 and plain.scales.shape[1] == 1:
            bound += 2**-13 * w.shape[1] / 32 * (product.abs() + norm)
    assert_within(y, ref, bound, dtype)


def assert_within(y, ref, bound, dtype):
    assert (y.shape, y.dtype, y.device) == (ref.shape, dtype, ref.device)
    assert y.is_contiguous()
    wrong = ~((y.double() - ref).abs() <= bound)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {y.numel()} wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{y[wrong][0].item()} against {ref[wrong][0].item()} +- {bound[wrong][0].item()}"
    )


def poison_allocator(nbytes, device):
    """Leaves NaNs in the block that the next allocation of this size gets, so an unwritten output shows."""
    torch.full((nbytes,), 255, dtype=torch.uint8, device=device)
