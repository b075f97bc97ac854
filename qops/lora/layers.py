"""The adapters' weights for each covered layer, and the forward pass that applies them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from qops.lora.override import Override
from qops.lora.peft import Update
from qops.lora.routes import Routes
from qops.lora.tables import buffer
from qops.lora.towers import Tower
from qops.quantize.layers import is_conv1d
from qops.tensor import MarlinQTensor


def is_sharded(t: Any) -> bool:
    """Whether this is a DTensor. Their module is slow to import, and without it there can be none."""
    dtensors = sys.modules.get("torch.distributed.tensor")
    return dtensors is not None and isinstance(t, dtensors.DTensor)


def is_quantized(w: Any) -> bool:
    return isinstance(w.to_local() if is_sharded(w) else w, MarlinQTensor)


def dense(w: Any) -> Tensor:
    """The whole of a weight, in float. All ranks must ask for a sharded one together."""
    w = w.dequantize() if is_quantized(w) else w
    return w.full_tensor() if is_sharded(w) else w


class Tenant(NamedTuple):
    """An update that has been checked against its layer, so that writing it cannot fail."""

    a: Tensor
    b: Tensor
    scale: float
    excess: Tensor | None


class Layer(Override):
    """The `forward` of a linear layer or an embedding, which is a linear layer over one-hot inputs."""

    def __init__(self, name: str, module: Any, group: Group, max_rank: int, dora: bool) -> None:
        super().__init__(module, group.routes)
        self.name, self.group, self.index = name, group, len(group.layers)
        self.is_embedding = isinstance(module, nn.Embedding)
        self.transposed = self.is_embedding or is_conv1d(module)
        w, slots = module.weight, group.ranks.shape[1]
        self.shape = tuple(reversed(w.shape) if self.transposed else w.shape)
        n, k = self.held_shape()
        rank = -(-max_rank // 8) * 8  # the kernels' fast path wants rows of 16 bytes
        self.max_rank = max_rank
        self.a = buffer(slots, rank, k, dtype=w.dtype, device=w.device)
        self.b = buffer(slots, n, rank, dtype=w.dtype, device=w.device)
        # DoRA's factor for each output, less 1. The last row stays zero: it is the one that NO_SLOT picks.
        self.excess = buffer(slots + 1, n, dtype=torch.float32, device=w.device) if dora else None
        self.dora_slots: set[int] = set()

    def held_shape(self) -> tuple[int, ...]:
        """How many of the layer's channels and inputs this process holds."""
        return self.shape

    def held_bias(self) -> Tensor | None:
        """The bias within this process's output."""
        return getattr(self.module, "bias", None)

    def run(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return self.group.adapt([self], input, [self.base(input, *args, **kwargs)])[0]
        return self.group.output(self, input)

    def rescale(self, y: Tensor, slots: Tensor, is_replayed: bool) -> None:
        """DoRA's step. Code that will be replayed always takes it, since a DoRA adapter may yet be loaded."""
        if self.excess is not None and (is_replayed or self.dora_slots):
            excess = self.excess[_spread(slots, y.ndim - 1)]
            bias = self.held_bias()
            y.addcmul_(y if bias is None else y - bias.detach(), excess)

    def admit(self, update: Update) -> Tenant:
        (rank, k), n = update.a.shape, len(update.b)
        if (n, k) != self.shape:
            raise ValueError(
                f"it is for another model: its {self.name} has {k} inputs and {n} outputs, "
                f"and this one's has {self.shape[1]} and {self.shape[0]}"
            )
        if rank > self.max_rank:
            raise ValueError(
                f"its rank for {self.name} is {rank}, and the pool's max_rank is {self.max_rank}"
            )
        # Some models scale their embeddings inside the module, and PEFT scales the update to match.
        scale = update.scale * float(getattr(self.module, "embed_scale", 1) if self.is_embedding else 1)
        a, b, excess = update.a.to(self.a), update.b.to(self.b), self._excess(update)
        if not all(t.isfinite().all() for t in (a, b, excess) if t is not None):
            raise ValueError(f"its weights for {self.name} are not all finite in {a.dtype}")
        return Tenant(a, b, scale, excess)

    def _excess(self, update: Update) -> Tensor | None:
        if update.magnitude is None:
            return None
        if self.excess is None:
            raise ValueError("it sets use_dora, and the pool was made with dora=False")
        w = dense(self.module.weight).to(self.excess)
        with torch.autocast(w.device.type, enabled=False):
            w = torch.addmm(w.T if self.transposed else w, update.b.to(w), update.a.to(w), alpha=update.scale)
        return update.magnitude.to(w) / torch.linalg.vector_norm(w, dim=1) - 1

    def write(self, slot: int, tenant: Tenant) -> None:
        """Fills a slot that is clear."""
        rank = len(tenant.a)
        self.a[slot, :rank], self.b[slot, :, :rank] = tenant.a, tenant.b
        self.group.ranks[self.index, slot], self.group.scales[self.index, slot] = rank, tenant.scale
        if self.excess is not None and tenant.excess is not None:
            self.excess[slot] = tenant.excess
            self.dora_slots.add(slot)

    def clear(self, slot: int) -> None:
        for t in (self.group.ranks[self.index], self.group.scales[self.index], self.a, self.b, self.excess):
            if t is not None:
                t[slot].zero_()
        self.dora_slots.discard(slot)


class Group:
    """Sibling layers that are likely to get the same input, or a layer on its own.

    Within one call of their parent, the first layer to be called runs them all, so that one launch adds
    every update. Each of the others takes its result if it is indeed given that tensor, or else runs alone.
    """

    tower: Tower | None = None  # the groups that 0.1.0 pickled have none

    def __init__(
        self,
        modules: dict[str, Any],
        routes: Routes,
        slots: int,
        max_rank: int,
        dora: bool,
        kind: type[Layer],
        tower: Tower | None,
    ) -> None:
        device = next(iter(modules.values())).weight.device
        self.routes, self.tower = routes, tower
        self.ranks = buffer(len(modules), slots, dtype=torch.int32, device=device)
        self.scales = buffer(len(modules), slots, dtype=torch.float32, device=device)
        self.layers: list[Layer] = []
        for name, module in modules.items():
            self.layers.append(kind(name, module, self, max_rank, dora))
        self.reset(may_run_ahead=False)

    @property
    def nbytes(self) -> int:
        weights = [t for layer in self.layers for t in (layer.a, layer.b, layer.excess) if t is not None]
        return sum(t.nbytes for t in (self.ranks, self.scales, *weights))

    def reset(self, may_run_ahead: bool) -> None:
        self.may_run_ahead = may_run_ahead
        self.ahead: tuple[tuple[int, int, Tensor, Tensor], ...] = ()  # a layer, a thread, input and output

    def output(self, layer: Layer, x: Tensor) -> Tensor:
        if self.may_run_ahead:
            self.may_run_ahead = False
            ys = self.adapt(self.layers, x, [each.base(x) for each in self.layers])
            thread = _thread()
            self.ahead = tuple([(i, thread, x, y) for i, y in enumerate(ys) if i != layer.index])
            return ys[layer.index]
        for index, thread, source, y in self.ahead:
            if index == layer.index and source is x and thread == _thread():
                self.ahead = tuple([entry for entry in self.ahead if entry[0] != index])
                return y
        return self.adapt([layer], x, [layer.base(x)])[0]

    def adapt(self, layers: Sequence[Layer], x: Tensor, ys: list[Tensor]) -> list[Tensor]:
        """Updates the base's outputs in place, for one layer or for all."""
        first = layers[0]
        if ys[0].device != first.a.device:
            raise ValueError(
                f"{first.name} has moved to {ys[0].device}, but its adapters are on {first.a.device}: "
                "close() the pool and make another"
            )
        table, compiling = self.routes.table(), torch.compiler.is_compiling()
        if self.tower is None:
            table.mix.check(ys[0], first.name)
        else:
            self.tower.check(table.mix, ys[0], first.name)
        if not compiling:
            if is_sharded(ys[0]):
                raise ValueError(
                    f"{first.name} was sharded after its pool was made: close() it and make another"
                )
            if table.mix.idle and ys[0].is_cpu:  # on a GPU, this call may be captured, or warm up for that
                return ys
            for y in ys:
                if y.requires_grad and not table.mix.idle:
                    y.register_hook(_refuse_gradient)

        slots, outputs = table.of(ys[0], self.tower is not None), [y.detach() for y in ys]
        x = x.detach() if x.device == slots.device else x.detach().to(slots.device)
        if all(y.dtype == first.a.dtype for y in ys):
            self._add(layers, x, outputs, slots)
        else:  # under autocast, or after the model was cast
            updates = [torch.zeros_like(y, dtype=first.a.dtype) for y in outputs]
            self._add(layers, x, updates, slots)
            for y, update in zip(outputs, updates, strict=True):
                y.add_(update)
        for layer, y in zip(layers, outputs, strict=True):
            layer.rescale(y, slots, compiling or table is self.routes.replayed)
        return ys

    def _add(self, layers: Sequence[Layer], x: Tensor, ys: list[Tensor], slots: Tensor) -> None:
        first, ranks, scales = layers[0], self.ranks, self.scales
        if len(layers) < len(self.layers):
            ranks, scales = ranks[first.index, None], scales[first.index, None]
        a, b = [layer.a for layer in layers], [layer.b for layer in layers]
        if first.is_embedding:
            torch.ops.qops.lora_expand(ys, [first.a.mT[_spread(slots, x.ndim), x]], b, slots, ranks, scales)
        else:
            x = x if x.dtype == first.a.dtype else x.to(first.a.dtype)
            torch.ops.qops.lora(ys, x, a, b, slots, ranks, scales)


class Parent(Override):
    """The `forward` of the module that holds some groups. No result that they keep outlives one call."""

    def __init__(self, module: nn.Module, groups: list[Group]) -> None:
        super().__init__(module, groups[0].routes)
        self.groups = groups

    def run(self, *args: Any, **kwargs: Any) -> Any:
        for group in self.groups:
            group.reset(may_run_ahead=True)
        try:
            return self.base(*args, **kwargs)
        finally:
            for group in self.groups:
                group.reset(may_run_ahead=False)


def _spread(slots: Tensor, ndim: int) -> Tensor:
    """`slots`, shaped to broadcast over tokens of `ndim` dimensions."""
    return slots[(..., *[None] * (ndim - slots.ndim))]


def _thread() -> int:
    """Two threads may give a layer the same tensor, each with its own adapters."""
    return 0 if torch.compiler.is_dynamo_compiling() else threading.get_ident()


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError("an AdapterPool is for inference: no gradient passes through its adapters")
