"""New values for a model's parameters, kept apart from it until all are ready."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from qops.tensor import MarlinQTensor

Edits = dict[tuple[nn.Module, str], Tensor]  # by module and attribute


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


def commit(edits: Edits) -> None:
    """Makes the edits for good, on the devices of the parameters that they replace and so free."""
    parameters: dict[int, nn.Parameter] = {}  # a tied weight stays tied

    def replace_all() -> None:
        for (module, attribute), value in edits.items():
            if id(value) not in parameters:
                old = module.get_parameter(attribute)
                trains = old.requires_grad and not isinstance(value, MarlinQTensor)
                parameters[id(value)] = nn.Parameter(value.to(old.device), trains)
            setattr(module, attribute, parameters[id(value)])

    try:
        replace_all()
    except KeyboardInterrupt:  # there is no way back by now, and half of a smoothing would be a wrong model
        replace_all()
        raise
