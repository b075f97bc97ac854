"""Turns a quantized checkpoint's tensors, as they pass, into what looks like a float checkpoint's."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from qops.checkpoints.dialects.dialect import Dialect, LayerFormat
from qops.checkpoints.experts import linear_stand_in
from qops.checkpoints.strays import CACHE_SCALES, NEEDED
from qops.plugins.proxy import Proxy, Stored
from qops.plugins.stacks import Stacks
from qops.quantize.experts.form import Form
from qops.scheme import PlainWeight

Weights = Iterable[tuple[str, Tensor]]
_CODES = ("weight", "qweight", "weight_packed", "B")
# A shard may end within a layer, and one that is read from first byte to last comes a dtype at a time. Once
# this many more layers have begun, the others have shown which tensors to wait for.
_LAG = 4


class Stream:
    """It outlives a load, since a trainer may send new weights one tensor to a call."""

    def __init__(
        self, dialect: Dialect | None, dtype: torch.dtype, transposed: bool, experts: Form | None = None
    ) -> None:
        self.dialect, self.dtype = dialect, dtype
        self.transposed = transposed  # the model's linear layers are transformers' Conv1D
        self.pending: dict[str, dict[str, Tensor]] = {}  # by layer, and by the tensor's own name
        self.kinds: set[str] = set()  # the names of the tensors that any layer has had
        self.known: dict[str, set[str]] = {}  # and those that each has had
        self.passed: set[str] = set()  # keys that only looked like a quantized layer's
        self._module = linear_stand_in()
        self.stacks = Stacks(dialect, experts, dtype) if dialect and experts else None

    def __call__(self, weights: Weights, is_whole: bool) -> Iterator[tuple[str, Tensor]]:
        """With `is_whole`, no later call brings what a layer still lacks."""
        begun: set[str] = set()
        recent: dict[str, int] = {}  # how many had begun at each layer's latest tensor
        for key, t in weights:
            name, _, leaf = key.rpartition(".")
            if self.dialect and NEEDED.search(key):
                raise ValueError(f"{key} changes a layer in a way that is not supported")
            if self.dialect and self.dialect.cache and CACHE_SCALES.search(key):
                continue
            if self.stacks and self.stacks.take(key, t):
                continue
            if key in self.passed or not self._is_quantized(name, leaf, t):
                yield (f"{name}.weight" if leaf == "qweight" else key), t  # Quark misnames float weights
                continue
            self.kinds.add(leaf)
            self.pending.setdefault(name, {})[leaf] = t
            begun.add(name)
            recent[name] = len(begun)
            for older in [each for each, count in recent.items() if count + _LAG <= len(begun)]:
                del recent[older]
                if self._is_ready(older):
                    yield self._weight(older)
        yield from self.stacks.weights() if self.stacks else ()
        for name, tensors in list(self.pending.items()):
            if self._is_ready(name) or (is_whole and _has_codes(tensors)):
                yield self._weight(name)
            elif is_whole:
                yield from self._strays(name)
            elif name in begun:  # the sender may use its buffer again
                self.pending[name] = {leaf: t.clone() for leaf, t in tensors.items()}

    def abandon(self) -> None:
        """What a failed load has left must not join the next one's tensors."""
        self.pending.clear()
        if self.stacks:
            self.stacks.pending.clear()

    def _format(self, name: str, present: Iterable[str]) -> LayerFormat | None:
        return self.dialect.layer((name,), self._module, {*present}) if self.dialect else None

    def _is_quantized(self, name: str, leaf: str, t: Tensor) -> bool:
        if leaf in _CODES and not _has_codes({leaf: t}):
            return False
        found = self._format(name, (leaf, *self.pending.get(name, ())))
        if found is None and leaf in _CODES:
            why = (
                "the config leaves that layer in float" if self.dialect else "there is no quantization_config"
            )
            raise ValueError(f"{name}.{leaf} is quantized, but {why}")
        return found is not None and leaf in (*_CODES, *found.required, *found.optional)

    def _is_ready(self, name: str) -> bool:
        found = self._format(name, tensors := self.pending[name])
        assert found is not None
        awaited = self.known.get(name, self.kinds.union(found.likely)).intersection(found.optional)
        return _has_codes(tensors) and awaited.union(found.required).issubset(tensors)

    def _weight(self, name: str) -> tuple[str, Tensor]:
        found = self._format(name, tensors := self.pending.pop(name))
        assert found is not None
        if missing := [f"{name}.{leaf}" for leaf in found.required if leaf not in tensors]:
            raise ValueError(f"missing {', '.join(missing)}, which the quantization config calls for")
        self.known[name], shape = set(tensors), _shape(tensors)

        @functools.cache
        def read(device: torch.device) -> PlainWeight:
            try:
                return found.decode({leaf: t.to(device) for leaf, t in tensors.items()}, *shape, self.dtype)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name}: {error}") from None

        w = Proxy.of((Stored(name, shape, read),), shape, self.dtype, tensors[found.required[0]].device)
        return f"{name}.weight", w.t() if self.transposed and name != "lm_head" else w

    def _strays(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Tensors without codes beside them."""
        assert self.dialect is not None
        tensors = self.pending.pop(name)
        if ".experts." in name:  # vLLM does not read the codes of another rank's experts
            return
        if list(tensors) == ["scales"] and (tensors["scales"] == 1).all():  # AWQ's, for an activation
            return
        if self.dialect.markers.intersection(tensors):
            raise ValueError(f"{name} has {', '.join(tensors)}, but its quantized weight is missing")
        for leaf, t in tensors.items():
            self.passed.add(f"{name}.{leaf}")
            yield f"{name}.{leaf}", t


def _has_codes(tensors: Mapping[str, Tensor]) -> bool:
    candidates = (t for leaf, t in tensors.items() if leaf in _CODES and t.ndim == 2)
    return any(t.element_size() == 1 or not t.is_floating_point() for t in candidates)


def _shape(tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    """N and K, by the tensors alone. The reader checks them against each other, and the engine the result."""
    if "weight_shape" in tensors:
        n, k = tensors["weight_shape"].tolist()
    elif "B" in tensors:  # Marlin's tiles
        n, k = tensors["B"].shape[1] // 2, tensors["B"].shape[0] * 16
    elif "qweight" in tensors:
        k, columns = tensors["qweight"].shape
        n = tensors["qscales" if "qscales" in tensors else "scales"].shape[-1]
        if columns == n:  # GPTQ packs along K, as tightly as its zero points along N
            k = len(tensors["g_idx"]) if "g_idx" in tensors else k * n // tensors["qzeros"].shape[-1]
    else:
        codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
        n, k = codes.shape[0], codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)
    return n, k
