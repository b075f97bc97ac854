"""Random weights in Marlin's layout, arranged as the engines arrange them."""

from dataclasses import replace

import torch

from qops.formats.fields import pack_fields
from qops.formats.marlin import permute_scales, tile_codes
from qops.formats.qqq import write_qqq
from qops.ops.marlin import ForeignWeight
from tests.support.weights import random_plain


def random_foreign(kind, n, k, dtype, device):
    """A plain weight, and its tensors for Marlin.

    `kind` is one of `tests.support.weights`, "mxfp8", or an FP4 kind with "_paired" for vLLM 0.11's order.
    """
    if kind == "mxfp8":
        plain = random_plain("fp8_channel", n, k, dtype, device)
        exponents = torch.randint(112, 122, (n, k // 32), dtype=torch.uint8, device=device)
        scales = exponents.view(torch.float8_e8m0fnu).float()
        plain = replace(plain, scheme=replace(plain.scheme, group_size=32), scales=scales)
        stored = _scale_bytes(exponents.T, False).view(torch.float8_e8m0fnu)
        return plain, ForeignWeight("fp8", tile_codes(plain.codes, 8), stored)
    plain = random_plain(kind.removesuffix("_paired"), n, k, dtype, device)
    if plain.scheme.activations:
        t = write_qqq(plain)
        return plain, ForeignWeight("qqq", t["B"], t.get("s_group"), None, t["s_channel"])
    if "fp4" in kind:
        return _fp4(plain, dtype, kind.endswith("_paired"))

    if plain.scheme.weight_type == "fp8":
        plain = replace(plain, scales=plain.scales.to(dtype))
    bits, codes, scales = plain.scheme.type.bits, plain.codes, permute_scales(plain.scales.T)
    zeros = perm = g_idx = None
    if plain.scheme.weight_type == "fp8":
        scales = scales * 2.0 ** (8 if dtype == torch.float16 else 120)
    if plain.zeros is not None:
        zeros = pack_fields(permute_scales(plain.zeros.T, grouped=True), bits, axis=1, interleave=True)
    if plain.group_index is not None:
        g_idx, perm = (t.int() for t in plain.group_index.sort())
        codes = codes[:, perm]
    tables = scales.contiguous(), zeros, None, perm, g_idx
    return plain, ForeignWeight(plain.scheme.weight_type, tile_codes(codes, bits), *tables)


def _fp4(plain, dtype, paired_rows):
    scales, outer = plain.scales, None
    if plain.scheme.weight_type == "nvfp4":  # Marlin's scales have no sign, and share one global scale
        one = plain.channel_scales[:1]
        plain = replace(plain, scales=scales & 127, channel_scales=one.expand(len(scales)).contiguous())
        halves = plain.scales.view(torch.float8_e4m3fn).half() * 128
        scales = (halves.view(torch.int16) >> 7).to(torch.uint8)
        outer = one * 2.0 ** (7 if dtype == torch.float16 else 119)
    stored = _scale_bytes(scales.T, paired_rows)
    return plain, ForeignWeight(
        "fp4", tile_codes(plain.codes, 4), stored, None, outer, paired_rows=paired_rows
    )


def _scale_bytes(table, paired_rows):
    stored = permute_scales(table, grouped=True)
    if paired_rows:
        stored = stored.reshape(len(table) // 2, 2, -1, 8).transpose(1, 2)
    return stored.reshape(-1, 4)[:, [0, 2, 1, 3]].reshape(table.shape)
