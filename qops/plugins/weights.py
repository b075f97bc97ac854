"""One weight of an engine's layer: from the pieces that its loader hands over, to what the ops take."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qops.layout import PackedWeight
from qops.plugins.proxy import Proxy
from qops.quantize.configs import Config
from qops.scheme import MIN_GROUP_SIZE, PlainWeight, Scheme
from qops.tensor import MarlinQTensor, from_plain
from qops.tensor.core import assemble, parts_of


class Part(nn.Module):
    """A tensor as plain parameters, which the engines can compile, put to sleep and send to other ranks.

    A quantized one has the attributes of a `MarlinQTensor` that a product reads.
    """

    whole: Any

    def __init__(self, w: Tensor) -> None:
        super().__init__()
        self.scheme = w.scheme if isinstance(w, MarlinQTensor) else None
        tensors = parts_of(w) if isinstance(w, MarlinQTensor) else {"dense": w}
        held = {name: nn.Parameter(t, requires_grad=False) for name, t in tensors.items()}
        for name in (*PackedWeight._fields[:-1], "dense"):
            self.register_parameter(name, held.get(name))
        # vLLM takes the parameters away while it reloads, and this keeps hold of them.
        vars(self)["whole"] = assemble(held, self.scheme, False) if self.scheme else held["dense"]
        if self.scheme:
            self.packed, self.weight_type = self.whole.packed, self.scheme.weight_type


def layout_of(tensors: Sequence[Tensor]) -> str:
    """All that compiled code and CUDA graphs assume of these."""

    def describe(w: Tensor) -> str:
        if not isinstance(w, MarlinQTensor):
            return f"{w.dtype} {list(w.shape)}"
        tables = (f"{name} {describe(t)}" for name, t in parts_of(w).items() if name != "codes")
        return f"{w.scheme} with {', '.join(tables)}"

    return "; ".join(map(describe, tensors))


@torch.no_grad()
def hold(parts: Any, tensors: Sequence[Tensor], name: str) -> None:
    """New values go where the old ones lie, since graphs have captured those addresses."""
    if not parts:
        parts.extend(map(Part, tensors))
        return
    held = [part.whole for part in parts]
    if layout_of(tensors) != layout_of(held):
        raise ValueError(
            f"a reload must keep each layer's format, but {name} was {layout_of(held)}, "
            f"and would become {layout_of(tensors)}"
        )
    for old, new in zip(held, tensors, strict=True):
        old.copy_(new)


class Weight:
    """An [N, K] weight, or the [E, N, K] of experts. Each piece is packed as it comes, on its device.

    The layer's parameter of that name is a proxy while the engine loads, and an empty tensor otherwise.
    """

    def __init__(
        self,
        layer: nn.Module,
        attribute: str,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        **attrs: Any,
    ) -> None:
        self.layer, self.attribute, self.name, self.shape, self.dtype = layer, attribute, name, shape, dtype
        self.device = torch.empty(0).device
        self.config: Config | None = None  # for the pieces that come in float
        self.dummy_config: Config | None = None
        self.arrange: Callable[[Any], list[Tensor]] = lambda w: [w]  # a whole matrix, as the layer wants it
        self.parts: Any = nn.ModuleList()
        self.proxy = nn.Parameter(Proxy.of(self, shape, dtype, self.device), requires_grad=False)
        vars(self.proxy).update(attrs)
        self._blank = nn.Parameter(torch.empty(*shape, 0, dtype=dtype), requires_grad=False)
        self._pieces: dict[int, Tensor] = {}  # by their first row
        self._lock = threading.Lock()  # SGLang loads on several threads
        self._rows, self._all_rows = 0, math.prod(shape[:-1])
        layer.register_parameter(attribute, self.proxy)
        layer.add_module(f"qops_{attribute}", self.parts)

    def open(self) -> None:
        if self.attribute in self.layer._parameters and not isinstance(self._current, Proxy):
            setattr(self.layer, self.attribute, self.proxy)

    def close(self) -> None:
        """Some models multiply by a float layer's weight themselves."""
        is_float = len(self.parts) == 1 and self.parts[0].scheme is None
        setattr(self.layer, self.attribute, self.parts[0].whole if is_float else self._blank)

    @property
    def is_ours(self) -> bool:
        """Whether the parameter is our own proxy. vLLM's reload brings a copy, and takes it away again."""
        return self._current is self.proxy

    @property
    def _current(self) -> Tensor | None:
        return self.layer._parameters.get(self.attribute)

    def put(self, row: int, piece: PlainWeight | Tensor) -> None:
        w = self._packed(piece, self.config)
        with self._lock:
            self._rows += len(w) - len(self._pieces.get(row, ()))
            self._pieces[row] = w
            if self._rows >= self._all_rows:
                self._assemble()

    def randomize(self) -> None:
        n, k = self.shape[-2:]
        w = torch.empty(n, k, dtype=self.dtype, device=self.device).uniform_(-1e-3, 1e-3)
        w = self._packed(w, self.dummy_config)
        for row in range(0, self._all_rows, n):
            self.put(row, w)

    def check_whole(self) -> None:
        if self._pieces or not self.parts:
            rows, self._pieces, self._rows = self._rows, {}, 0
            raise ValueError(f"the checkpoint fills {rows:,} of the {self._all_rows:,} rows of {self.name}")

    def _packed(self, piece: PlainWeight | Tensor, config: Config | None) -> Tensor:
        if isinstance(piece, Tensor):
            if config is None or isinstance(piece, MarlinQTensor):
                return piece
            config.check(piece, self.name)
            piece = config.quantize(piece)
        if len(self.shape) == 3:  # experts take their inputs as they are
            piece = replace(piece, scheme=Scheme(piece.scheme.weight_type, piece.scheme.group_size))
        w, scheme = from_plain(piece, self.dtype), piece.scheme
        # A rank's share of act-order has a few inputs of every group, and each group is padded to its size.
        is_sparse = w.packed.columns >= 2 * w.shape[1] and scheme.group_size > MIN_GROUP_SIZE
        if is_sparse and scheme.activations is None:
            return from_plain(replace(piece, scheme=replace(scheme, group_size=MIN_GROUP_SIZE)), self.dtype)
        return w

    def _assemble(self) -> None:
        pieces, self._pieces, self._rows = self._pieces, {}, 0
        matrices: dict[int, list[Tensor]] = {}
        end = 0
        for row in sorted(pieces):
            if row != end:
                raise ValueError(f"the engine fills row {min(row, end)} of {self.name} twice, or not at all")
            end += len(pieces[row])
            matrices.setdefault(row // self.shape[-2], []).append(pieces.pop(row))
        if len(self.shape) == 2:
            runs = _alike_runs(matrices[0])
            tensors = self.arrange(_joined(runs[0])) if len(runs) == 1 else list(map(_joined, runs))
        else:
            tensors = [self._stacked(matrices)]
        hold(self.parts, tensors, self.name)

    def _stacked(self, matrices: dict[int, list[Tensor]]) -> Tensor:
        if not all(isinstance(w, MarlinQTensor) for pieces in matrices.values() for w in pieces):
            raise ValueError(
                f"{self.name} has float experts in a quantized checkpoint, which is not supported"
            )
        try:
            return torch.stack([self.arrange(_joined(matrices.pop(e)))[0] for e in range(self.shape[0])])
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _alike_runs(pieces: Sequence[Any]) -> list[list[Tensor]]:
    """Neighbours that one product serves at no cost. Mixed precision takes several."""

    def is_alike(a: Any, b: Any) -> bool:
        if not (isinstance(a, MarlinQTensor) and isinstance(b, MarlinQTensor)):
            return type(a) is type(b)
        first, second = a.packed, b.packed
        if a.scheme != b.scheme or (first.offsets is None) != (second.offsets is None):
            return False
        if first.order is None or second.order is None:
            return first.order is second.order
        return first.order.equal(second.order)

    runs = [[pieces[0]]]
    for piece in pieces[1:]:
        if is_alike(runs[-1][-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs
