"""Experts that a checkpoint stores other than as linear layers, such as gpt-oss's stacks of MXFP4 blocks."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from qops.checkpoints.dialects.dialect import Dialect
from qops.checkpoints.experts import PROJECTIONS, StoredExperts, layer_of
from qops.plugins.proxy import Proxy, Stored
from qops.quantize.experts.form import Form
from qops.scheme import PlainWeight
from qops.tensor import MarlinQTensor, to_plain


class Stacks:
    """It keeps the tensors until the call ends, which costs nothing while they are mapped from a file."""

    def __init__(self, dialect: Dialect, form: Form, dtype: torch.dtype) -> None:
        self.dialect, self.form, self.dtype = dialect, form, dtype
        self.pending: dict[str, dict[str, Tensor]] = {}  # by layer, and by key
        self.known: dict[str, set[str]] = {}

    def take(self, key: str, t: Tensor) -> bool:
        if (layer := layer_of(key)) is None or not layer.endswith(".experts"):
            return False
        if re.match(r"\.\d+\.", key.removeprefix(layer)) and not self.form.interleaved:
            return False
        self.pending.setdefault(layer, {})[key] = t
        return True

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """As the model's float checkpoint would have them."""
        for layer, tensors in list(self.pending.items()):
            if not self.known.setdefault(layer, set(tensors)).issubset(tensors):
                self.pending[layer] = {
                    key: t.clone() for key, t in tensors.items()
                }  # the buffer may be reused
                continue
            del self.pending[layer]
            headers = {
                key: (t.shape, t.is_floating_point() and t.element_size() > 1) for key, t in tensors.items()
            }
            stored = StoredExperts(self.dialect, (layer,), headers, self.form)
            for projection in PROJECTIONS:
                yield from self._projection(layer, stored, projection, tensors)

    def _projection(
        self, layer: str, stored: StoredExperts, projection: str, tensors: dict[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        name = self.form.names[projection == "down"]
        count, n, k = self.form.shape(name)

        @functools.cache
        def on(device: torch.device, key: str) -> Tensor:
            return tensors[key].to(device)

        @functools.lru_cache(1)  # gate and up are asked for in turn
        def read(expert: int, device: torch.device) -> PlainWeight:
            w = stored.weight(projection, lambda key: on(device, key), self.dtype, [expert])[0]
            assert isinstance(w, MarlinQTensor)
            return to_plain(w)

        matrices = tuple(Stored(f"{layer}.{e}", (n, k), functools.partial(read, e)) for e in range(count))
        stack = Proxy.of(matrices, (count, n, k), self.dtype, "cpu")
        leaves = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        if not self.form.interleaved:
            for e, w in enumerate(stack):
                for leaf, part in zip(leaves, w.chunk(len(leaves)), strict=True):
                    yield f"{layer}.{e}.{leaf}.weight", part
            return
        order = torch.arange(n, device="cpu").view(len(leaves), -1).t().flatten()
        rows = stack.rows[:, order, :1].expand(count, n, k)
        yield f"{layer}.{name}", Proxy(matrices, rows, stack.columns, self.dtype, stack.device).mT
        if (bias := stored.bias(projection, tensors.__getitem__)) is not None:
            yield f"{layer}.{name}_bias", bias[:, order]
