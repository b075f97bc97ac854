"""What PyTorch's autograd for custom ops leaves out: forward mode, and the transforms of `torch.func`.

Both would take such an op's result for a constant, without a word.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether a tensor may carry a derivative that its `requires_grad` does not show."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


is_transformed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def autograd_kernel(op: Any, backward: Callable, setup_context: Callable | None) -> Callable:
    """That of `torch.library.register_autograd`, but it refuses a tangent."""
    reverse = make_autograd_impl(op, Info(backward, setup_context))

    def kernel(keys: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"{op} has no forward-mode derivative; F.linear on the weight has one")
        return reverse(keys, *args)

    return kernel


def _has_tangent(t: Any) -> bool:
    return isinstance(t, Tensor) and t.is_floating_point() and forward_ad.unpack_dual(t).tangent is not None
