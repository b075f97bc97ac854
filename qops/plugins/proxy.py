"""A tensor that an engine takes for a float weight, and that only knows where each element belongs.

Each model's loader renames, splits, permutes and shards a checkpoint's weights in its own way, and ends by
copying a part of one into a part of a parameter. With proxies on both sides, that copy tells which rows and
columns go where. So no architecture, and no kind of parallelism, has code of its own here.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qops.scheme import FLOAT_DTYPES, PlainWeight

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default
_GATHERS = aten.index_select.default, aten.index.Tensor
_REINTERPRETING = aten.view.dtype, aten.as_strided.default


class Stored(NamedTuple):
    """A quantized matrix of a checkpoint. It is read only by the ranks that want a part of it."""

    name: str
    shape: tuple[int, int]
    read: Callable[[torch.device], PlainWeight]


class Target(Protocol):
    """What stands behind the proxy of a parameter: matrices of one shape, whose rows are numbered through."""

    name: str
    shape: tuple[int, ...]

    def put(self, row: int, piece: PlainWeight | Tensor) -> None: ...

    def randomize(self) -> None: ...


class Proxy(Tensor):
    """Element i is the one at `rows[i]` and `columns[i]` of its owner.

    Both indexes are expanded from a line, so they take no memory, and neither do views of them.
    """

    owner: Any  # a Target, or a tuple of Stored
    rows: Tensor
    columns: Tensor

    @staticmethod
    def __new__(
        cls: type[Proxy], owner: Any, rows: Tensor, columns: Tensor, dtype: torch.dtype, device: torch.device
    ) -> Proxy:
        # To reload a layer, vLLM allocates a tensor with these strides.
        strides = [0] * rows.ndim
        self = Tensor._make_wrapper_subclass(cls, rows.shape, strides, dtype=dtype, device=device)
        self.owner, self.rows, self.columns = owner, rows, columns
        return self

    @classmethod
    def of(cls, owner: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Proxy:
        rows = torch.arange(torch.Size(shape[:-1]).numel(), device="cpu").view(*shape[:-1], 1)
        columns = torch.arange(shape[-1], device="cpu")
        return cls(owner, rows.expand(shape), columns.expand(shape), dtype, torch.device(device))

    @property  # type: ignore[misc]
    def data(self) -> Proxy:  # type: ignore[override]
        """vLLM gives that tensor our class and attributes, and this makes a true proxy of it."""
        return Proxy(self.owner, self.rows, self.columns, self.dtype, self.device)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.owner, tuple)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Proxy({(self.owner[0] if self.is_stored else self.owner).name}, shape={list(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func is aten.cat.default and (joined := _cat(*args)) is not None:
            return joined
        if isinstance(first := args[0], Proxy):
            # Autograd gives a view its base's version counter, which an inference tensor cannot take.
            with torch.inference_mode(first.is_inference()):
                if (result := first._moved(func, args[1:], kwargs)) is not None:
                    return result
            if not first.is_stored and _write(func, *args):
                return first
        args, kwargs = tree_map_only(Proxy, Proxy.dense, (args, kwargs))
        if func._schema.is_mutable and isinstance(first, Proxy):
            raise NotImplementedError(
                f"the engine changes {first} in place, by {func}, which qops cannot follow"
            )
        return func(*args, **kwargs)

    def _moved(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an op that only moves elements, or None for any other."""
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if func in (aten.clone.default, aten._to_copy.default) and dtype in FLOAT_DTYPES:
            return Proxy(self.owner, self.rows, self.columns, dtype, device)
        if func in _RESHAPES:
            func, args = Tensor.reshape, args[:1]
        elif func in _REINTERPRETING or not (func.is_view or func in _GATHERS):
            return None
        args = tree_map_only(Tensor, Tensor.cpu, args)
        rows, columns = func(self.rows, *args, **kwargs), func(self.columns, *args, **kwargs)
        if isinstance(rows, Tensor):
            return Proxy(self.owner, rows, columns, dtype, device)
        return [Proxy(self.owner, *pair, dtype, device) for pair in zip(rows, columns, strict=True)]

    def dense(self) -> Tensor:
        """The values, for a float parameter or for a loader that computes with them."""
        if not self.is_stored:
            raise NotImplementedError(
                f"the engine uses {self.owner.name} as a float tensor, which qops does not hold: this "
                "model, or an option such as offloading, is not supported"
            )
        whole = torch.cat([stored.read(self.device).dequantize(self.dtype) for stored in self.owner])
        rows, columns = (_compact(index).to(self.device) for index in (self.rows, self.columns))
        return whole[rows, columns].expand(self.shape).contiguous()

    def lines(self) -> tuple[Tensor, Tensor]:
        """The row of each of a matrix's rows, and the column of each of its columns."""
        rows, columns = self.rows[:, :1], self.columns[:1]
        if not ((_compact(self.rows) == rows).all() and (_compact(self.columns) == columns).all()):
            raise NotImplementedError(f"the engine mixes the channels of {self} with its inputs")
        return rows[:, 0], columns[0]

    def pieces(self, device: torch.device) -> Iterator[PlainWeight]:
        """A matrix's rows, from one stored matrix at a time."""
        rows, columns = self.lines()
        starts = torch.tensor(_starts(self.owner), device="cpu")
        which, counts = (torch.searchsorted(starts, rows.contiguous(), right=True) - 1).unique_consecutive(
            return_counts=True
        )
        for i, run in zip(which.tolist(), rows.split(counts.tolist()), strict=True):
            plain = self.owner[i].read(device).channels(_index(run - starts[i], device))
            inputs = _index(columns, device)
            is_whole = isinstance(inputs, slice) and len(columns) == plain.codes.shape[1]
            yield plain if is_whole else plain.inputs(inputs)


def _compact(index: Tensor) -> Tensor:
    """Undoes `expand`."""
    return index[tuple(slice(None if stride else 1) for stride in index.stride())]


def _index(line: Tensor, device: torch.device) -> slice | Tensor:
    is_run = bool((line.diff() == 1).all())
    return slice(int(line[0]), int(line[-1]) + 1) if is_run else line.to(device)


def _starts(matrices: Sequence[Stored]) -> list[int]:
    return [0, *itertools.accumulate(stored.shape[0] for stored in matrices)]


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Proxy | None:
    proxies = [part for part in parts if isinstance(part, Proxy) and part.is_stored and part.ndim == 2]
    if len(proxies) < len(parts) or dim not in (0, -2):
        return None
    rows, columns = zip(*(part.lines() for part in proxies), strict=True)
    if not all(each.equal(columns[0]) for each in columns):
        return None
    owner: tuple[Stored, ...] = ()
    shifted = []
    for part, line in zip(proxies, rows, strict=True):
        shifted.append(line + _starts(owner)[-1])
        owner += part.owner
    all_rows, all_columns = torch.broadcast_tensors(torch.cat(shifted)[:, None], columns[0])
    return Proxy(owner, all_rows, all_columns, parts[0].dtype, parts[0].device)


def _write(func: Any, proxy: Proxy, *args: Any) -> bool:
    """Does a loader's write to a parameter, if `func` is one."""
    if func not in (aten.copy_.default, aten.uniform_.default, aten.zero_.default):
        return False
    # vLLM rehearses a reload on the meta device. What loaders zero is padding, which a target refuses.
    if proxy.is_meta or not proxy.numel() or func is aten.zero_.default:
        return True
    if func is aten.uniform_.default:  # the dummy loader's
        proxy.owner.randomize()
    else:
        _copy(proxy, args[0].expand(proxy.shape))
    return True


def _copy(proxy: Proxy, source: Tensor) -> None:
    if proxy.ndim > 2:
        for place, matrix in zip(proxy.unbind(), source.unbind(), strict=True):
            _copy(cast(Proxy, place), matrix)
        return
    target, (rows, columns) = proxy.owner, proxy.lines()
    run = _index(rows, proxy.device)
    if not isinstance(run, slice) or not columns.equal(torch.arange(target.shape[-1], device="cpu")):
        raise NotImplementedError(f"the engine pads {target.name}, or fills it other than by runs of rows")
    if not (isinstance(source, Proxy) and source.is_stored):
        target.put(run.start, source.to(proxy.device, proxy.dtype, copy=True))
        return
    row = run.start
    for piece in source.pieces(proxy.device):
        target.put(row, piece)
        row += len(piece.codes)
