"""What loading and saving need to know about a family of checkpoints."""

from __future__ import annotations

import abc
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qops.checkpoints.dialects import w8a8
from qops.checkpoints.dialects.settings import CACHE, CACHE_DETAILS, HISTORY, ROTATIONS, SPELLINGS
from qops.formats.compressed_tensors import Peers
from qops.limits import MAX_FEATURES
from qops.scheme import PlainWeight, scale_values

_EVERYWHERE = HISTORY | CACHE | CACHE_DETAILS | {other for others in SPELLINGS.values() for other in others}


@dataclass(frozen=True)
class LayerFormat:
    """How one layer is stored. Loading names any tensor of the layer that this does not list."""

    required: tuple[str, ...]  # the tensors that it cannot do without
    read: Callable[[Mapping[str, Tensor], int, int], PlainWeight]  # from its tensors by name, N and K
    optional: tuple[str, ...] = ()  # those that it reads if they are there, or knows to be harmless
    scales_follow_model: bool = False  # float16 scales stand for bfloat16 ones in a bfloat16 model
    rounding: w8a8.Rounding | None = None  # of W8A8. A stack of experts does without
    likely: tuple[str, ...] = ()  # optional ones that the config leads a stream to wait for

    def decode(self, tensors: Mapping[str, Tensor], n: int, k: int, dtype: torch.dtype) -> PlainWeight:
        """The [n, k] weight that `tensors` hold, checked, for a model of `dtype`."""
        plain = self.read(tensors, n, k)
        if plain.codes.shape != (n, k):
            raise ValueError(
                f"{self.required[0]} holds a weight of shape {list(plain.codes.shape)}, "
                f"but the model's config makes it {[n, k]}"
            )
        tables = scale_values(plain.scheme.weight_type, plain.scales), plain.offsets, plain.channel_scales
        if not all(t is None or t.isfinite().all() for t in tables):
            names = [name for name in self.required if name == "s" or "scale" in name]
            raise ValueError(f"{' or '.join(names)} gives scales that are not finite")
        if self.scales_follow_model and (plain.scales.dtype, dtype) == (torch.half, torch.bfloat16):
            return replace(plain, scales=plain.scales.bfloat16())
        return plain


class Dialect(abc.ABC):
    """A parsed `quantization_config`. Making one refuses whatever qops cannot run."""

    settings: ClassVar[frozenset[str]]  # those that it understands, or knows to be harmless
    markers: ClassVar[frozenset[str]]  # a layer that has one of these tensors is quantized

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.unknown: set[str] = set()
        self.activations: set[str] = set()  # the types that it asks for, and qops does not round to
        self.runs_w8a8, self.offers_w8a8 = config.get(w8a8.SETTING), False
        self.cache = [key for key in sorted(CACHE) if config.get(key) not in (None, "", "none", {})]
        self._warned: set[str] = set()
        self.review(config, self.settings | _EVERYWHERE | {w8a8.SETTING})

    @abc.abstractmethod
    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        """The format of a layer that has the tensors `present`, or None if the config leaves it in float.

        `names` are the layer's name in the file and in the model, which transformers may have changed.
        """

    def review(self, settings: Mapping[str, Any], known: Collection[str], within: str = "") -> None:
        """Takes note of the keys beyond `known`, in the config or in the part of it that is `within`."""
        for key, value in settings.items():
            if key in ROTATIONS and value:
                raise ValueError(f"rotated weights are not supported, and {within}{key} is {value!r}")
            if key not in known and key not in ROTATIONS and value not in (None, "", [], {}):
                self.unknown.add(within + key)
        if (bits := settings.get("act_bits") or 16) < 16:
            self.activations.add(f"{'FP' if 'fp' in str(settings.get('act_data_type')) else 'int'}{bits}")

    def rounding_for(self, kind: str, rounding: w8a8.Rounding) -> w8a8.Rounding | None:
        """`rounding`, if W8A8 is on. If nothing says whether it is, loading warns that it is not."""
        if self.runs_w8a8 is None:
            self.activations.add(kind)
            self.offers_w8a8 = True
        return rounding if self.runs_w8a8 else None

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=3)


class Writer(abc.ABC):
    """Turns a model's weights into tensors, one by one, and then says what its config must be."""

    stacks_experts: ClassVar[bool] = False  # and else it has each matrix of each expert as a linear layer

    def __init__(self) -> None:
        self.experts: dict[str, list[str]] = {}  # the names of each layer's matrices, by the layer's
        self.stops_transformers = False  # whether that would load the experts wrongly, and say nothing
        self.schemes: dict[str, Any] = {}  # by layer: what the config will say of it
        self.objections: dict[str, str] = {}  # what another reader will do with the file: the first layer

    @abc.abstractmethod
    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        """The tensors of the layer that goes by `names`. Refuses a weight that the format cannot hold."""

    def add_matrix(self, name: str, module: nn.Module, plain: PlainWeight, peers: Peers) -> dict[str, Tensor]:
        """`add` for one matrix of an expert. Its `peers` are its layer's two stacks."""
        return self.add([name], module, plain)

    @abc.abstractmethod
    def config(self, float_layers: Sequence[str], others: Sequence[str], head: str | None) -> dict[str, Any]:
        """The `quantization_config` for all that was added.

        `others` are regular expressions, for float modules that only the engines take for linear layers.
        """

    def abridged(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """`schemes` by name, less the layers whose experts are all alike; and theirs, by pattern."""
        kinds = {layer: {self.schemes[name] for name in names} for layer, names in self.experts.items()}
        alike = {layer: next(iter(own)) for layer, own in kinds.items() if len(own) == 1}
        covered = {name for layer in alike for name in self.experts[layer]}
        named = {name: scheme for name, scheme in self.schemes.items() if name not in covered}
        if len(set().union(*kinds.values())) == 1:
            return named, {rf".*\.{layer.rpartition('.')[2]}": scheme for layer, scheme in alike.items()}
        return named, {under_any_prefix(layer, kinds): scheme for layer, scheme in alike.items()}

    def record(self, names: Sequence[str], scheme: Hashable, objections: Collection[str]) -> None:
        self.schemes |= dict.fromkeys(names, scheme)
        for objection in objections:
            self.objections.setdefault(objection, names[0])


def under_any_prefix(name: str, others: Collection[str]) -> str:
    """A regular expression for a module, and none of `others`. The engines rename what precedes its block."""
    tail = re.search(r"\.\w+\.\d+\..*", name)
    if tail is None or any(other != name and other.endswith(tail[0]) for other in others):
        return re.escape(name)
    return f".*{re.escape(tail[0])}"


def check_bits(bits: Any, widths: Sequence[int] = (4, 8)) -> None:
    if bits not in widths or not isinstance(bits, int):
        *others, last = map(str, widths)
        raise ValueError(
            f"{bits!r}-bit weights are not supported: qops reads {', '.join(others)} and {last} bits "
            "in this format"
        )


def check_group_size(size: Any) -> None:
    if size is not None and not (isinstance(size, int) and (0 < size <= MAX_FEATURES or size == -1)):
        raise ValueError(f"group_size must be -1 or an integer from 1 to {MAX_FEATURES:,}, got {size!r}")


def parse_block(key: str, block: Any) -> tuple[int, int]:
    """The channels and the inputs that share a scale."""
    sizes = [int(size) for size in (block.split("x") if isinstance(block, str) else block)]
    if len(sizes) != 2 or min(sizes) < 1 or max(sizes) > MAX_FEATURES:
        raise ValueError(f"{key} must be from 1 to {MAX_FEATURES:,} on each of two axes, got {block}")
    return sizes[0], sizes[1]
