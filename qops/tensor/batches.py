"""A weight repeated along a batch, which is the form that PyTorch's own `matmul` gives it for `bmm`.

A bare weight never gets there, as its products are caught earlier. One inside a DTensor does, whenever the
tokens of x cannot be flattened in place, as with `hidden[:, -1:]`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qops.tensor.core import HANDLERS, MarlinQTensor, matmul
from qops.tensor.errors import unsupported

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)


class _Repeated(Tensor):
    """The matrix `w` at every index of the leading dimensions. It takes no memory."""

    w: MarlinQTensor

    @staticmethod
    def __new__(cls: type[_Repeated], w: MarlinQTensor, shape: Any) -> _Repeated:
        strides = (*[0] * (len(shape) - 2), w.shape[1], 1)
        with torch.inference_mode(w.is_inference()):  # a view shares its base's version counter
            repeated = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=w.dtype, device=w.device)
        repeated.w = w
        return repeated

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.w}.expand{tuple(self.shape)}"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if func is aten.bmm.default and first.shape[:-2] == rest[0].shape[:-2]:
            return matmul(*(t.w if isinstance(t, _Repeated) else t for t in args))
        if func in (aten.detach.default, aten.alias.default):
            return _Repeated(first.w, first.shape)
        if func in _VIEWS and math.prod(rest[0]) == first.numel():
            return _repeat(first.w, rest[0])
        if func is aten.transpose.int and {dim % first.ndim - first.ndim for dim in rest} == {-1, -2}:
            return _Repeated(first.w.t(), (*first.shape[:-2], *first.w.shape[::-1]))
        result = func.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise unsupported(f"{func} once it is expanded")
        return result


def _repeat(w: MarlinQTensor, shape: list[int], **_: Any) -> Tensor:
    if w.ndim != 2:
        raise unsupported("expanding a stack of experts")
    *batch, rows, columns = shape
    if rows not in (w.shape[0], -1) or columns not in (w.shape[1], -1) or any(size < 0 for size in batch):
        raise unsupported(f"a change of shape from {list(w.shape)} to {shape}")
    return _Repeated(w, (*batch, *w.shape)) if batch else HANDLERS[aten.alias.default](w)


HANDLERS[aten.expand.default] = _repeat
