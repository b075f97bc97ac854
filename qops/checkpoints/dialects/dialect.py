"""What loading and saving need to know about a family of checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from qops.limits import MAX_FEATURES
from qops.scheme import PlainWeight


@dataclass(frozen=True)
class LayerFormat:
    """How one layer is stored."""

    required: tuple[str, ...]  # the tensors that it cannot do without
    read: Callable[[Mapping[str, Tensor], int, int], PlainWeight]  # from its tensors by name, N and K
    scales_follow_model: bool = False  # float16 scales stand for bfloat16 ones in a bfloat16 model


class Dialect(Protocol):
    """A parsed `quantization_config`. Making one refuses whatever qops cannot run."""

    def layer(self, names: Sequence[str], module: nn.Module, present: Collection[str]) -> LayerFormat | None:
        """The format of a layer that has the tensors `present`, or None if the config leaves it in float.

        `names` are the layer's name in the file and in the model, which transformers may have changed.
        """


class Writer(Protocol):
    """Turns a model's weights into tensors, one by one, and then says what its config must be."""

    def add(self, names: Sequence[str], module: nn.Module, plain: PlainWeight) -> dict[str, Tensor]:
        """The tensors of the layer that goes by `names`. Refuses a weight that the format cannot hold."""

    def config(self, float_layers: Sequence[str], head: str | None) -> dict[str, Any]:
        """The `quantization_config` for all that was added."""


def check_bits(bits: Any) -> None:
    if bits not in (4, 8) or not isinstance(bits, int):
        raise ValueError(f"{bits!r}-bit weights are not supported: qops runs 4 and 8 bits")


def check_group_size(size: Any) -> None:
    if size is not None and not (isinstance(size, int) and (0 < size <= MAX_FEATURES or size == -1)):
        raise ValueError(f"group_size must be -1 or an integer from 1 to {MAX_FEATURES:,}, got {size!r}")
