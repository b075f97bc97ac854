"""Lets `load_state_dict` bring quantized experts to a float module, and float ones to a quantized module.

A layer needs no help with that, but experts change their forward and perhaps their layout. PyTorch has no
hook for a module that qops has never seen. A state dict without stacked experts takes the usual path.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from qops.quantize.experts import Experts, experts_in
from qops.quantize.experts.form import DOWN
from qops.tensor import MarlinQTensor

_load = nn.Module._load_from_state_dict


@functools.wraps(_load)
def load_from_state_dict(
    self: nn.Module, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
) -> None:
    """The parent comes first, and Llama-4's experts need theirs. `state_dict` is PyTorch's own copy."""
    places = [(child, self, f"{prefix}{name}.") for name, child in self.named_children()]
    for module, parent, path in (*places, (self, None, prefix)):
        down = state_dict.get(path + DOWN)
        differs = isinstance(down, Tensor) and isinstance(down, MarlinQTensor) != (
            "_qops_form" in vars(module)
        )
        if differs and isinstance(experts := experts_in(module, parent, path[:-1]), Experts):
            _reconcile(experts, state_dict, path, local_metadata.get("assign_to_params_buffers", False))
    _load(self, state_dict, prefix, local_metadata, *args, **kwargs)


def _reconcile(experts: Experts, state: dict[str, Any], path: str, assigns: bool) -> None:
    from qops.quantize.experts import routed

    given = {name: state[path + name] for name in experts.form.names if path + name in state}
    if not isinstance(given[DOWN], MarlinQTensor):  # as release 0.1.0 stored them
        routed.give_up(experts.module, "the state dict holds float ones")
    elif assigns and len(given) == len(experts.form.names):
        experts.install(*given.values())
    else:
        state.update({path + name: routed.stock_weight(experts.form, name, w) for name, w in given.items()})


nn.Module._load_from_state_dict = load_from_state_dict  # type: ignore[method-assign]
