"""What the adapters share. A GEMM call may be traced or captured, so it must never wait for its device."""

from __future__ import annotations

from torch import Tensor


def check_one_device(**tensors: Tensor | None) -> None:
    (first, device), *others = [(name, t.device) for name, t in tensors.items() if t is not None]
    for name, other in others:
        if other != device:
            raise ValueError(f"{first} is on {device}, but {name} is on {other}")


def check_result(name: str, out: Tensor, shape: tuple[int, ...]) -> None:
    """Refuses a tensor of the caller's that cannot take a product of that shape."""
    if out.shape != shape:
        raise ValueError(f"{name} has shape {list(out.shape)}, expected {list(shape)}")
    if not out.is_floating_point():
        raise TypeError(f"{name} has dtype {out.dtype}, expected a float type")


def present(t: Tensor | None) -> Tensor | None:
    """Callers spell an absent tensor as None, or as an empty one on any device."""
    return None if t is None or t.numel() == 0 else t
