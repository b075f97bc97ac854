"""A covered layer whose weight is a DTensor. Each rank holds, and adds, only its own part of an update.

Where the channels are split, B is split with them. Where the inputs are, A is, and the rank's update joins
its partial sum before the layer reduces that. So adapters add no communication.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from qops.lora.layers import Layer, Tenant
from qops.lora.peft import Update
from qops.quantize.layers import is_conv1d


class ShardedLayer(Layer):
    def __init__(self, name: str, module: Any, *rest: Any) -> None:
        is_embedding, self.mesh = isinstance(module, nn.Embedding), module.weight.device_mesh
        channels = int(is_embedding or is_conv1d(module))
        # For each axis of the mesh, whether it splits the channels, and whether the inputs. An embedding
        # looks rows up by their index in the whole table, so its A stays whole.
        self.splits = [
            (p.is_shard(channels), p.is_shard(1 - channels) and not is_embedding)
            for p in module.weight.placements
        ]
        self.partial_sums = math.prod(self.mesh.size(i) for i, (_, k) in enumerate(self.splits) if k)
        super().__init__(name, module, *rest)

    def _placements(self, channels: Placement | None, inputs: Placement | None) -> list[Placement]:
        return [(channels if n else inputs if k else None) or Replicate() for n, k in self.splits]

    def _cut(self, t: Tensor, channels: int | None = None, inputs: int | None = None) -> Tensor:
        """This rank's part of `t`, given which of its dimensions run over channels and over inputs."""
        placements = self._placements(*(None if dim is None else Shard(dim) for dim in (channels, inputs)))
        return distribute_tensor(t, self.mesh, placements, src_data_rank=None).to_local()

    def held_shape(self) -> tuple[int, ...]:
        return self._cut(torch.empty(self.shape, device="meta"), channels=0, inputs=1).shape

    def held_bias(self) -> Tensor | None:
        bias: Any = super().held_bias()
        return None if bias is None else bias.to_local() / self.partial_sums

    def admit(self, update: Update) -> Tenant:
        a, b, scale, excess = super().admit(update)
        excess = None if excess is None else self._cut(excess, channels=0)
        return Tenant(self._cut(a, inputs=1), self._cut(b, channels=0), scale, excess)

    def run(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(input, DTensor):
            raise ValueError(
                f"{self.name} is sharded, but not by parallelize_module: its input is no DTensor"
            )
        y, last = self.base(input, *args, **kwargs), Shard(input.ndim - (not self.is_embedding))
        # The stock styles leave both as they are wanted here, but for the sum over an embedding's rows.
        x = input.redistribute(placements=self._placements(None, last))
        y = y.redistribute(placements=self._placements(last, Partial()))
        (local,) = self.group.adapt([self], x.to_local(), [y.to_local()])
        return DTensor.from_local(local, y.device_mesh, y.placements, shape=y.shape, stride=y.stride())
