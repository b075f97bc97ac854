"""Lets `DistributedDataParallel` wrap a quantized model.

It copies each parameter from the first rank as a flat tensor, which a packed weight cannot become. Those
weights never change in training, so it is told to pass them over.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from qops.quantize.experts import attached
from qops.tensor import MarlinQTensor

# torch.compile and PEFT show a model's attributes as their own, and its parameters under longer names.
_WRAPPERS = ("", "_orig_mod.", "base_model.model.", "_orig_mod.base_model.model.")


def exempt_quantized_weights(model: nn.Module) -> None:
    earlier = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    if not isinstance(earlier, _QuantizedNames):
        vars(model)["_ddp_params_and_buffers_to_ignore"] = _QuantizedNames(model, list(earlier))


class _QuantizedNames:
    """Found when they are asked for: a weight that has become dense since must have its gradients summed."""

    def __init__(self, model: nn.Module, others: list[str]) -> None:
        # To hold the model itself would be a cycle, and keep its weights until the next garbage collection.
        self.contents, self.others = nn.Module(), others
        vars(self.contents).update(_modules=model._modules, _parameters=model._parameters)

    def __iter__(self) -> Iterator[str]:
        for module in attached(self.contents).values():
            from qops.quantize.experts.routed import give_up_if_trained

            give_up_if_trained(
                module
            )  # in the first pass it would be too late to have their gradients summed
        yield from self.others
        for name, w in self.contents.named_parameters(remove_duplicate=False):
            if isinstance(w, MarlinQTensor):
                yield from (wrapper + name for wrapper in _WRAPPERS)
