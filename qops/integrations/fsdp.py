"""Has FSDP2 shard a quantized weight by channel, or a stack by expert, and gather its packed bytes.

FSDP2 copies each shard into a flat dense buffer before it asks a tensor subclass anything. So the record that
it keeps of a quantized parameter is a subclass of its own, and every other parameter's is as it was.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, alloc_storage, free_storage
from torch.distributed.tensor import DTensor, Shard

from qops.layout import TILE_N, PackedWeight, select_channels
from qops.tensor import MarlinQTensor
from qops.tensor.core import assemble, parts_of
from qops.tensor.errors import unsupported

# The parts that run along the channels, and on which axis. The widest types come first, to stay aligned.
_AXES = {"codes": 0, "channel_scales": -1, "scales": -1, "offsets": -1, "zeros": -1}


def _resized(w: PackedWeight, channels: int) -> dict[str, Tensor]:
    """Those parts, cut or padded to the tiles that `channels` take."""
    more = -(-channels // TILE_N) - len(w.codes)
    return {
        name: F.pad(t, (0, more * TILE_N) if axis else (0, 0, 0, 0, 0, more)) if more else t
        for name, axis in _AXES.items()
        if (t := getattr(w, name)) is not None
    }


class _QuantizedParam(FSDPParam):
    @torch.no_grad()
    def _init_sharded_param(self, param: Any, device: torch.device, _: Any, *args: Any) -> None:  # type: ignore[override]
        if isinstance(param, DTensor):
            raise unsupported("FSDP on top of tensor parallelism")
        axis = int(param.transposed and param.ndim == 2)
        stand_in = nn.Parameter(torch.empty(param.shape, dtype=param.dtype, device="meta"), False)
        super()._init_sharded_param(stand_in, device, lambda _: Shard(axis), *args)
        self._setattr_on_modules(param)  # in case it is refused
        self._channels, self._step = param.shape[axis], self.padded_sharded_param_size[axis]
        if (
            param.ndim == 2
            and self._step * (getattr(self.mesh_info, "shard_mesh_size", 1) - 1) >= self._channels
        ):
            raise unsupported(f"FSDP over so many ranks that one gets none of its {self._channels} channels")
        if self.post_forward_mesh_info not in (None, self.mesh_info):
            raise unsupported("a number as FSDP's reshard_after_forward")

        start = min(self._step * getattr(self.mesh_info, "shard_mesh_rank", 0), self._channels)
        shard = param.detach().narrow(axis, start, self.sharded_size[axis]).clone()
        if self.offload_to_cpu:
            shard = shard.cpu().pin_memory() if self.pin_memory else shard.cpu()
        self.sharded_param = nn.Parameter(self.to_sharded_dtensor(shard), requires_grad=False)
        self._setattr_on_modules(self.sharded_param)
        self.fsdp_placement = Shard(0)  # of the bytes, which FSDP would otherwise rearrange

    def init_dtype_attrs(self, mp_policy: Any) -> None:
        """With a `param_dtype`, FSDP would cast a dense buffer and never ask for `all_gather_inputs`."""
        super().init_dtype_attrs(mp_policy)
        self._dtype, self.param_dtype = self.param_dtype or self.orig_dtype, None

    def reset_sharded_param(self) -> None:
        self.sharded_param = getattr(self._module_info.module, self._module_info.param_name)
        self._sharding_spec = self.sharded_param._spec  # type: ignore[attr-defined]

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        parts = self._parts_to_send(self._shard().packed).values()
        return [torch.cat([t.to(self.device, non_blocking=True).flatten().view(torch.uint8) for t in parts])]

    @torch.no_grad()
    def init_unsharded_param(self) -> None:
        w = self._gathered()
        free_storage(self.all_gather_outputs[0])
        if not hasattr(self, "_unsharded_param"):
            self._unsharded_param = nn.Parameter(w.clone(), requires_grad=False)
            self._unsharded_inner_tensors = list(parts_of(self._unsharded_param).values())  # type: ignore[arg-type]
            return
        # Autograd has saved these tensors, and FSDP has since freed their memory.
        for kept, t in zip(self._unsharded_inner_tensors, parts_of(w).values(), strict=True):
            alloc_storage(kept)
            kept.data.copy_(t)

    def _shard(self) -> MarlinQTensor:
        return self._sharded_local_tensor  # type: ignore[return-value]

    def _parts_to_send(self, w: PackedWeight) -> dict[str, Tensor]:
        return _resized(w, self._step)

    def _received(self) -> dict[str, tuple[Tensor, ...]]:
        """Each part, from each rank."""
        likes = self._parts_to_send(self._shard().to("meta").packed)  # type: ignore[attr-defined]
        sizes = [like.nbytes for like in likes.values()]
        columns = self.all_gather_outputs[0].view(-1, sum(sizes)).split(sizes, dim=1)
        return {
            name: column.view(like.dtype).view(-1, *like.shape).unbind()
            for (name, like), column in zip(likes.items(), columns, strict=True)
        }

    def _gathered(self) -> MarlinQTensor:
        shard, tiles = self._shard(), -(-self._step // TILE_N)
        parts = {name: torch.cat(pieces, _AXES[name]) for name, pieces in self._received().items()}
        order, (_, k, _) = shard.packed.order, shard.packed.extent.shape
        options: dict[str, Any] = {"dtype": self._dtype, "device": self.device}
        w = shard.packed._replace(
            extent=torch.empty(len(parts["codes"]) * TILE_N, k, 0, **options),
            order=None if order is None else order.to(self.device),
            **parts,  # type: ignore[arg-type]
        )
        if self._step % TILE_N:  # each shard ends in padding
            channels = torch.arange(self._channels, device=self.device)
            w = select_channels(w, channels // self._step * tiles * TILE_N + channels % self._step)
        w = w._replace(extent=torch.empty(self._channels, k, 0, **options), **_resized(w, self._channels))  # type: ignore[arg-type]
        return MarlinQTensor(w, shard.scheme, shard.transposed)


class _QuantizedStack(_QuantizedParam):
    """Its experts take the place of channels. Every part runs along them, and a rank may have none."""

    def _parts_to_send(self, w: PackedWeight) -> dict[str, Tensor]:
        parts = {name: t for name in (*_AXES, "order") if (t := getattr(w, name)) is not None}
        missing = self._step - len(w.codes)
        return {
            name: F.pad(t, (0, 0) * (t.ndim - 1) + (0, missing)) if missing else t
            for name, t in parts.items()
        }

    def _gathered(self) -> MarlinQTensor:
        shard, count = self._shard(), self._channels
        parts = {name: torch.cat(pieces)[:count] for name, pieces in self._received().items()}
        extent = torch.empty(count, *shard.packed.extent.shape[1:], dtype=self._dtype, device=self.device)
        return assemble(parts | {"extent": extent}, shard.scheme, shard.transposed)


def _new(cls: type, param: Tensor | None = None, *_: Any, **__: Any) -> FSDPParam:
    if isinstance(w := getattr(param, "_local_tensor", param), MarlinQTensor):
        cls = _QuantizedParam if w.ndim == 2 else _QuantizedStack
    return object.__new__(cls)


FSDPParam.__new__ = staticmethod(_new)  # type: ignore[assignment]
