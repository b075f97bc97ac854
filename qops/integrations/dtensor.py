"""What DTensor has to know of qops: the LoRA ops, `dequantize`, and the cache key of a quantized shard.

A product needs no rule: DTensor multiplies its local shards, which are `MarlinQTensor`s.

The LoRA ops write in place, so their outputs cannot move, and the outputs' placement decides the inputs'.
Name each dimension as an einsum would. On each axis of the mesh, a sharded output splits one name and a
partial one splits the name that is summed over. Inputs with that name are split alike, and the rest are
replicated. Inputs that already lie so cost no communication.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from qops.ops import lora as lora_ops
from qops.tensor import MarlinQTensor

# The last dimensions of each operand: slots, rank, inputs, channels. Those of tokens go by their index.
_NAMES = {"x": "k", "v": "r", "y": "n", "a": "srk", "b": "snr"}
_SUMMED = {"lora": "k", "lora_shrink": "k", "lora_expand": "r"}

Name = str | int | None


def _names(operand: str, ndim: int) -> list[Name]:
    last = _NAMES.get(operand, "")
    tokens = range(ndim - len(last)) if last or operand == "slots" else ()
    return [*tokens, *last]


def _split_name(placement: Placement, names: list[Name], summed: Name) -> Name:
    if type(placement) is Shard:
        return names[placement.dim]
    if placement not in (Replicate(), Partial()):
        raise ValueError(f"a LoRA op cannot add to an output that is placed as {placement!r}")
    return summed if placement.is_partial() else None


def _local(t: Tensor, mesh: Any, placements: Sequence[Placement]) -> Tensor:
    """This rank's part of `t`. A plain tensor counts as replicated."""
    if not isinstance(t, DTensor):
        t = DTensor.from_local(t.detach(), mesh, [Replicate()] * mesh.ndim, run_check=False)
    if t.device_mesh != mesh:
        raise ValueError(f"the outputs are on {mesh}, but an input is on {t.device_mesh}")
    return (t if t.placements == tuple(placements) else t.redistribute(mesh, placements))._local_tensor


def _lora(op: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    # Whole shapes are checked first, so that all ranks refuse together and none is left waiting.
    lora_ops.CHECKS[op._opname](*args, **kwargs)
    operands = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    output, outputs = next(iter(operands.items()))
    layouts = {(t.device_mesh, t.placements) if isinstance(t, DTensor) else None for t in outputs}
    if len(layouts) > 1 or (layout := layouts.pop()) is None:
        raise ValueError(f"with sharded operands, all of {output} must be DTensors with one placement")
    mesh, placements = layout

    names = _names(output, outputs[0].ndim)
    split = [_split_name(placement, names, _SUMMED[op._opname]) for placement in placements]
    if operands.get("starts") is not None and any(isinstance(name, int) for name in split):
        raise ValueError("segments cannot route tokens that are sharded: give a slot for each token")
    # The partial sums that a shrink leaves are partial sums of y too, once expanded.
    passes = [
        name == "r" and output == "y" and all(_lies_as(v, axis, Partial()) for v in operands["v"])
        for axis, name in enumerate(split)
    ]
    split = [None if passed else name for name, passed in zip(split, passes, strict=True)]

    def local(operand: str, t: Tensor, names: list[Name] | None = None) -> Tensor:
        names = names or _names(operand, t.ndim)
        wanted: list[Placement] = [Shard(names.index(n)) if n in names else Replicate() for n in split]
        if operand == "v":
            wanted = [Partial() if passed else each for each, passed in zip(wanted, passes, strict=True)]
        return _local(t, mesh, wanted)

    shards: dict[str, Any] = {output: [t._local_tensor for t in outputs]}
    for operand, value in operands.items():
        if operand != output and value is not None:
            is_list = not isinstance(value, Tensor)
            shards[operand] = [local(operand, t) for t in value] if is_list else local(operand, value)
    if "r" in split and (ranks := shards.get("ranks")) is not None:
        # An adapter's rank here is how many of this shard's rank indices lie below it.
        held = (local("", torch.arange(v.shape[-1], device=ranks.device), ["r"]) for v in operands["v"])
        counts = [(indices < row[:, None]).sum(1) for indices, row in zip(held, ranks, strict=True)]
        shards["ranks"] = torch.stack(counts).int()
    op(**shards)


def _lies_as(t: Tensor, axis: int, placement: Placement) -> bool:
    return isinstance(t, DTensor) and t.placements[axis] == placement


def _dequantize(op: Any, args: tuple, kwargs: dict[str, Any]) -> DTensor:
    (w,) = args
    dense = op(w._local_tensor).contiguous()
    stride = torch._prims_common.make_contiguous_strides_for(w.shape)
    return DTensor.from_local(dense, w.device_mesh, w.placements, shape=w.shape, stride=stride)


def _linear(op: Any, args: tuple, kwargs: dict[str, Any]) -> DTensor:
    """Only inference mode hands over `linear` whole, and DTensor would then gather a weight to add a bias.

    This takes the steps of every other mode.
    """
    return op.decompose(*args, **kwargs)


def _hash_with_shard(self: DTensor) -> str:
    """DTensor's key for compiled code leaves its shard out, so code for one scheme would serve another."""
    shard = self._local_tensor
    return _hash(self) + (shard._stable_hash_for_caching() if isinstance(shard, MarlinQTensor) else "")


_hash: Any = getattr(DTensor, "_stable_hash_for_caching", None)
if _hash is not None:
    DTensor._stable_hash_for_caching = _hash_with_shard  # type: ignore[method-assign, attr-defined]

# `register_sharding` would not do: it may move an output to suit the inputs, and the update would be lost.
_handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
_handlers |= {
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.dequantize.self: _dequantize,
    **{getattr(torch.ops.qops, name).default: _lora for name in _SUMMED},
}
