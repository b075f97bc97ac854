"""New values for a model's parameters, kept apart from it until all are ready."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from qops.quantize.offload import Homes, Slot
from qops.tensor import MarlinQTensor

Edits = dict[Slot, Tensor]


def edited(edits: Edits, module: nn.Module, attribute: str = "weight") -> Tensor:
    """What a parameter will be."""
    return edits.get((module, attribute), getattr(module, attribute)).detach()


@contextlib.contextmanager
def trying(edits: Edits) -> Iterator[None]:
    """Puts the edits into the model for a while."""
    originals = {(module, attribute): module._parameters[attribute] for module, attribute in edits}
    try:
        for (module, attribute), value in edits.items():
            module._parameters[attribute] = nn.Parameter(value, requires_grad=False)
        yield
    finally:
        for (module, attribute), original in originals.items():
            module._parameters[attribute] = original


def commit(edits: Edits, homes: Homes) -> None:
    """Makes the edits for good, in the places of the parameters that they replace and so free."""
    targets: dict[int, list[Slot]] = {}  # a tied weight stays tied
    for slot, value in edits.items():
        targets.setdefault(id(value), []).append(slot)

    def replace_all() -> None:
        for tied in targets.values():
            value = edits[tied[0]]
            homes.write(tied, value, getattr(*tied[0]).requires_grad and not isinstance(value, MarlinQTensor))

    try:
        replace_all()
    except KeyboardInterrupt:  # there is no way back by now, and half of a smoothing would be a wrong model
        replace_all()
        raise
