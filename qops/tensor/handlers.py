"""The ATen ops that a `MarlinQTensor` can do exactly: its views, its cuts and its copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qops import ops
from qops.layout import PackedWeight, select_channels
from qops.tensor import cuts, inline, joins
from qops.tensor.core import (
    EXPERTS,
    HANDLERS,
    MarlinQTensor,
    addmm,
    assemble,
    axis,
    check_dtype,
    linear,
    matmul,
    parts_of,
)
from qops.tensor.errors import UnsupportedError, unsupported

aten = torch.ops.aten


def _view(
    w: MarlinQTensor, transpose: bool = False, packed: PackedWeight | None = None, is_copy: bool = False
) -> MarlinQTensor:
    # A slice that has been made a parameter is a weight in its own right.
    is_slice = is_copy or (w.is_slice and not isinstance(w, nn.Parameter))
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(w.is_inference()):
        view = MarlinQTensor(packed or w.packed, w.scheme, w.transposed != transpose, is_slice)
    view.is_expert = w.is_expert or view.ndim < w.ndim
    return view


def _experts_at(w: MarlinQTensor, index: int | slice | Tensor) -> PackedWeight:
    # A view that is made down here would get a version counter of its own, and hide writes from autograd.
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
        return w.packed.map(lambda t: t[index].contiguous())


def _transpose(w: MarlinQTensor, first: int, second: int) -> MarlinQTensor:
    dims = list(range(w.ndim))
    a, b = axis(w.ndim, first), axis(w.ndim, second)
    dims[a], dims[b] = dims[b], dims[a]
    return _permute(w, dims)


def _permute(w: MarlinQTensor, dims: list[int]) -> MarlinQTensor:
    axes = [axis(w.ndim, dim) for dim in dims]
    if sorted(axes) != list(range(-w.ndim, 0)):
        raise ValueError(f"{dims} is not a permutation of {w.ndim} dimensions")
    if EXPERTS in axes[1:]:
        raise unsupported("moving the axis of its experts")
    return _view(w, transpose=axes[-1] == -2)


def _reshape(w: MarlinQTensor, shape: list[int]) -> MarlinQTensor:
    if torch.empty(w.shape, device="meta").view(shape).shape != w.shape:
        raise unsupported(f"a change of shape from {list(w.shape)} to {shape}")
    return _view(w)


def _cut(w: MarlinQTensor, dim: int, index: slice | Tensor) -> PackedWeight:
    if axis(w.ndim, dim) == EXPERTS:
        return _experts_at(w, index)
    take = cuts.take_channels if (axis(w.ndim, dim) == -1) == w.transposed else cuts.take_inputs
    return _each_matrix(w, lambda matrix: take(matrix, w.scheme, index))


def _each_matrix(w: MarlinQTensor, change: Callable[[PackedWeight], PackedWeight]) -> PackedWeight:
    if w.ndim == 2:
        return change(w.packed)
    if len(w) == 0:
        raise unsupported("a change of size within a stack of no experts")
    return joins.stack([change(w.packed.expert(index)) for index in range(len(w))], w.scheme)


def _select(w: MarlinQTensor, dim: int, index: int) -> MarlinQTensor:
    if axis(w.ndim, dim) != EXPERTS:
        raise unsupported("picking a single row or column")
    if not -len(w) <= index < len(w):
        raise IndexError(f"there is no expert {index} in a stack of {len(w)}")
    return _view(w, packed=_experts_at(w, index))


def _unbind(w: MarlinQTensor, dim: int = 0) -> list[MarlinQTensor]:
    return [_select(w, dim, index) for index in range(w.shape[dim])]


def _slice(
    w: MarlinQTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> MarlinQTensor:
    index, size = slice(start, end, step), w.shape[dim]
    if len(range(size)[index]) == size:
        return _view(w)
    return _view(w, packed=_cut(w, dim, index), is_copy=axis(w.ndim, dim) != EXPERTS or step != 1)


def _split(w: MarlinQTensor, sizes: int | list[int], dim: int = 0) -> list[MarlinQTensor]:
    pieces, start = [], 0
    for piece in torch.empty(w.shape[dim], device="meta").split(sizes):
        pieces.append(_slice(w, dim, start, start + len(piece)))
        start += len(piece)
    return pieces


def _index_select(w: MarlinQTensor, dim: int, index: Tensor) -> MarlinQTensor:
    return MarlinQTensor(_cut(w, dim, index), w.scheme, w.transposed)


def _index(w: MarlinQTensor, indices: list[Tensor | None]) -> MarlinQTensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].ndim != 1:
        raise unsupported("indexing that does not pick whole rows or whole columns")
    return _index_select(w, *given[0])


def _pad(w: MarlinQTensor, pad: list[int], value: float = 0) -> MarlinQTensor:
    left, right, top, bottom = (*pad, 0, 0, 0, 0)[:4]
    if value or left or top or min(right, bottom) < 0 or any(pad[4:]):
        raise unsupported("padding other than with zeros at the end of its rows and columns")
    channels, inputs = (right, bottom) if w.transposed else (bottom, right)
    padded = _each_matrix(w, lambda matrix: cuts.pad(matrix, w.scheme, channels, inputs))
    return MarlinQTensor(padded, w.scheme, w.transposed)


def _embedding(w: MarlinQTensor, ids: Tensor, *_: Any) -> Tensor:
    """Decodes the rows that are looked up. The other arguments bear only on the weight's gradient."""
    if w.transposed or w.ndim != 2:
        raise unsupported("an embedding lookup in its transpose, or in a stack")
    rows = ops.dequantize(select_channels(w.packed, ids.flatten()))
    return rows.narrow_copy(0, 0, ids.numel()).view(*ids.shape, w.shape[1])


def _map_parts(w: MarlinQTensor, fn: Callable[[Tensor], Tensor], dtype: torch.dtype | None) -> MarlinQTensor:
    """Scales keep their dtype, so that no change of the logical one ever rounds them."""
    # PyTorch casts a module's tensors one by one, and has no way to ask first.
    check_dtype(dtype or w.dtype, ". If this stopped a model's cast, cast the model back: that loses nothing")
    parts = {name: fn(t) for name, t in parts_of(w).items()}
    parts["extent"] = parts["extent"].to(dtype or w.dtype)
    return assemble(parts, w.scheme, w.transposed)


def _to_copy(w: MarlinQTensor, *, dtype: torch.dtype | None = None, **options: Any) -> MarlinQTensor:
    return _map_parts(w, lambda t: aten._to_copy(t, **options), dtype)


def _empty_like(w: MarlinQTensor, *, dtype: torch.dtype | None = None, **options: Any) -> MarlinQTensor:
    # Zeros, since kernels use `order` as addresses.
    blank = _map_parts(w, lambda t: aten.zeros_like(t, **options), dtype)
    blank.is_blank = True
    return blank


def _record_stream(w: MarlinQTensor, stream: torch.Stream) -> None:
    for t in parts_of(w).values():
        t.record_stream(stream)


def _storage_format(w: MarlinQTensor) -> str:
    parts = (f"{name} {t.dtype} {list(t.shape)}" for name, t in parts_of(w).items() if name != "extent")
    kind = f"{'transposed ' * w.transposed}{w.scheme.weight_type} {list(w.shape)}"
    if w.scheme.activations:
        kind += f" for {w.scheme.describe_activations()}"
    return f"{kind} with group size {w.scheme.group_size} ({', '.join(parts)})"


def _copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, MarlinQTensor):
        return target.copy_(source.dequantize(), non_blocking)
    if target.is_slice and not isinstance(target, nn.Parameter):
        raise NotImplementedError("a slice of a quantized weight is a copy, so a write to it would be lost")
    if not isinstance(source, MarlinQTensor):
        raise TypeError(
            "a float tensor cannot be copied into a quantized weight: load float weights before quantize_"
        )
    if target.is_expert:
        source = joins.shaped_like(source, target)
    if _storage_format(source) != _storage_format(target):
        raise ValueError(
            f"cannot copy {_storage_format(source)} into {_storage_format(target)}; "
            "load_state_dict(..., assign=True) replaces the weight instead"
        )
    inline.before_write()
    for name, t in parts_of(target).items():
        value = getattr(source, name)
        is_traced = name == "scales" and type(t) is not Tensor  # every backward pass keeps this small part
        t.copy_(ops.to_write(t, value) if is_traced else value, non_blocking)
        # Autograd keeps the parts for the backward pass, and does not count the writes made down here.
        torch.autograd.graph.increment_version(t)
    return target


def _dense(t: Tensor) -> Tensor:
    return t.dequantize() if isinstance(t, MarlinQTensor) else t


def _add(a: Tensor, b: Tensor, *, alpha: float = 1) -> Tensor:
    """The weight plus an update of its own shape, as a new dense tensor. DoRA takes the norms of this."""
    if getattr(a, "shape", None) != getattr(b, "shape", None):
        raise unsupported("a sum with anything but a tensor of its shape")
    return torch.add(_dense(a), _dense(b), alpha=alpha)


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "a quantized weight cannot be added to in place, since rounding would erase a small update. To merge "
        "an adapter, dequantize() the weights first; qops.lora.AdapterPool serves one without a merge"
    )


HANDLERS |= {
    aten.linear.default: linear,
    aten.matmul.default: matmul,
    aten.mm.default: matmul,
    aten.mv.default: matmul,
    aten.addmm.default: addmm,
    aten.dequantize.self: MarlinQTensor.dequantize,
    aten.embedding.default: _embedding,
    aten.equal.default: lambda a, b: torch.equal(_dense(a), _dense(b)),
    aten.add.Tensor: _add,
    aten.add_.Tensor: _refuse_update,
    aten.alias.default: _view,
    aten.detach.default: _view,
    aten.t.default: lambda w: _permute(w, [1, 0]),
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.view.default: _reshape,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.constant_pad_nd.default: _pad,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy_,
    aten.is_pinned.default: lambda w, *_, **__: w.packed.codes.is_pinned(),
    aten._pin_memory.default: lambda w, *_, **__: _map_parts(w, Tensor.pin_memory, None),
    aten.record_stream.default: _record_stream,
}
# These use only the dtype and the device, which `extent` has too.
for _op in aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full:
    HANDLERS[_op.default] = lambda w, *args, op=_op, **options: op(w.packed.extent, *args, **options)
