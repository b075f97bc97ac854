"""The config of `quant_method: mxfp4`, which quantizes gpt-oss's stacked experts and nothing else."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qops.checkpoints.dialects.dialect import Dialect, LayerFormat, Writer
from qops.checkpoints.dialects.settings import words
from qops.formats.compressed_tensors import Encoding, Peers, read_compressed, write_compressed
from qops.scheme import PlainWeight, expect

_ENCODING = Encoding("mxfp4", 32)


class Mxfp4(Dialect):
    # The list of layers needs no reading: a layer is in float if it has no blocks.
    settings = words("modules_to_not_convert dequantize")
    markers = words("gate_up_proj_blocks down_proj_blocks")

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        return LayerFormat(("blocks", "scales"), _read)


def _read(tensors: Mapping[str, Tensor], n: int, k: int) -> PlainWeight:
    blocks, size = tensors["blocks"], _ENCODING.group_size
    expect("blocks", blocks, (n, -(-k // size), size // 2), (torch.uint8,))
    packed = blocks.flatten(1)[:, : -(-k // 2)]
    return read_compressed({**tensors, "weight_packed": packed}, _ENCODING, n, k, "scales")


class Mxfp4Writer(Writer):
    stacks_experts = True

    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        raise ValueError("the mxfp4 format holds gpt-oss's experts alone: use compressed-tensors")

    def add_matrix(self, name: str, module: nn.Module, plain: PlainWeight, peers: Peers) -> dict[str, Tensor]:
        (n, k), (tensors, encoding) = plain.codes.shape, write_compressed(plain)
        if encoding != _ENCODING or k % encoding.group_size:
            raise ValueError("the mxfp4 format holds MXFP4 in whole groups alone: use compressed-tensors")
        blocks = tensors["weight_packed"].view(n, -1, encoding.group_size // 2)
        return {"blocks": blocks, "scales": tensors["weight_scale"]}

    def config(self, float_layers: Sequence[str], others: Sequence[str], head: str | None) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": [*float_layers, *others]}
