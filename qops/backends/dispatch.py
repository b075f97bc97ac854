"""The one choice of back end."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

from qops.backends import cpu_kernel, cuda, invariance
from qops.backends.switch import Switch

BACKENDS = (*cuda.LOOPS, "triton", "cpu", "reference")  # best first
_forced: str | None = None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end in the whole process, for tests and benchmarks.

    `name` is "wgmma", "mma", "cuda" (the better of those two), "triton", "cpu" or "reference". A call that
    the back end cannot serve raises, but Triton stands in for the 8-bit activations that a CUDA loop lacks.
    Compiled code follows the choice; a captured CUDA graph keeps its own. Where blocks overlap, the newest
    that is still open decides.
    """
    if name != "cuda" and name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: expected one of cuda, {', '.join(BACKENDS)}")
    with _backend.set(name):
        yield


def _force(name: str | None) -> None:
    global _forced
    _forced = name
    cuda.force(None if _forced == "cuda" else _forced)
    cpu_kernel.configure(enabled=_forced in (None, "cpu"))


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Makes the bits of a row's result independent of the other rows, of their number and of its place.

    It holds for the GEMM, experts and LoRA ops in the whole process, while any such block is open, and costs
    speed at small batches. Compiled code follows it; a CUDA graph keeps the mode in which it was captured.
    """
    with _invariance.set(True):
        yield


def _require_invariance(required: bool) -> None:
    invariance.required = required
    cuda.set_batch_invariant(required)


_backend, _invariance = Switch[str | None](None, _force), Switch(False, _require_invariance)


def obstacle(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on `device`, or None if it can."""
    if name == "reference":
        return None
    if name == "cpu":
        return None if device.type == "cpu" else "it runs on CPU tensors only"
    interpreted = name == "triton" and _forced == name and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "it needs a CUDA GPU"
    if name in cuda.LOOPS:
        return cuda.obstacle(name, device)
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if not interpreted and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of sm_80 or later"
    return None if interpreted or not torch.cuda.is_initialized() else _triton_failure(device)


@functools.cache
def _triton_failure(device: torch.device) -> str | None:
    try:
        importlib.import_module("qops.backends.triton").build_a_kernel(device)
    except Exception as error:  # whatever the cause, the next back end can serve
        return f"it cannot build a kernel here: {type(error).__name__}: {error}"
    return None


def choose(device: torch.device) -> tuple[str, dict[str, str]]:
    """The back end that serves `device`, and why each better one does not."""
    candidates = BACKENDS if _forced is None else cuda.LOOPS if _forced == "cuda" else (_forced,)
    passed_over: dict[str, str] = {}
    for name in candidates:
        reason = obstacle(name, device)
        if reason is None:
            return name, passed_over
        passed_over[name] = reason
    raise RuntimeError(f"the forced back end {_forced!r} cannot run on {device}: {reason}")


@functools.cache
def _module(device: torch.device, forced: str | None) -> ModuleType:
    name, passed_over = choose(device)
    if forced is None and device.type != "cpu":
        reasons = "; ".join(f"{other}: {why}" for other, why in passed_over.items() if other != "cpu")
        warnings.warn(f"qops is using its slower {name} back end on {device} ({reasons})", stacklevel=2)
    return importlib.import_module(f"qops.backends.{name}")


@functools.cache
def _warn_without_cpu_library() -> None:
    if isinstance(reason := cpu_kernel.library(), str):
        warnings.warn(f"qops is using its slower PyTorch path on the CPU ({reason})", stacklevel=2)


def python_backend(device: torch.device) -> ModuleType:
    """The module for a call that no library took. Warns once if that is a loss of speed."""
    if device.type == "cpu" and _forced is None:
        _warn_without_cpu_library()
    return _module(device, _forced)


@functools.cache
def _a8_module(device: torch.device, forced: str | None) -> ModuleType:
    if choose(device)[0] not in cuda.LOOPS:
        return _module(device, forced)
    # The CUDA library runs here, and has no kernel for this scheme: there is nothing for the user to mend.
    return importlib.import_module(f"qops.backends.{'reference' if obstacle('triton', device) else 'triton'}")


def a8_backend(device: torch.device) -> ModuleType:
    """`python_backend` for 8-bit activations, of which the CUDA loops serve only the common schemes."""
    return _a8_module(device, _forced)


@functools.cache
def _warn_of_w8a8(device: torch.device) -> None:
    if choose(device)[0] in cuda.LOOPS:
        warnings.warn(
            f"qops is using its slower triton back end for W8A8 on {device} (the CUDA kernels take FP8 in "
            "a build for sm_89 or later, and blocks in FP8 on Hopper); they do serve the weights alone",
            stacklevel=2,
        )


def w8a8_backend(device: torch.device) -> ModuleType:
    """`a8_backend` for 8-bit weights, which have a faster way to run. Warns once of that."""
    if _forced is None:
        _warn_of_w8a8(device)
    return a8_backend(device)


@functools.cache
def _dequantize_module(device: torch.device, forced: str | None) -> ModuleType:
    portable = forced not in ("cpu", "reference") and not obstacle("triton", device)
    return importlib.import_module(f"qops.backends.{'triton.decode' if portable else 'cpu'}")


def dequantize_backend(device: torch.device) -> ModuleType:
    """The module that decodes a whole weight. All give the same bits, so none is ever refused."""
    return _dequantize_module(device, _forced)


@functools.cache
def _triton_or_plain(device: torch.device, forced: str | None, family: str) -> ModuleType:
    name, _ = choose(device)
    if name not in cuda.LOOPS:
        _module(device, forced)  # for its warning
    portable = name in (*cuda.LOOPS, "triton") and not obstacle("triton", device)
    return importlib.import_module(
        f"qops.backends.{f'triton.{family}' if portable else f'{family}_reference'}"
    )


def lora_backend(device: torch.device) -> ModuleType:
    """The module for a LoRA call that the CUDA library did not take."""
    return _triton_or_plain(device, _forced, "lora")


def experts_backend(device: torch.device) -> ModuleType:
    """The module for a block of experts that the CUDA library did not take."""
    return _triton_or_plain(device, _forced, "experts")


@functools.cache
def _fp8_runs(device: torch.device) -> bool:
    if reason := obstacle("wgmma", device):
        warnings.warn(
            f"qops runs w4a8_fp8 weight-only on {device}, without fp8 activations: "
            f"they take the wgmma kernel for Hopper ({reason})",
            stacklevel=2,
        )
    return reason is None


def fp8_runs(device: torch.device) -> bool:
    """Whether activations are worth rounding to fp8 on `device`, whichever back end is forced. Warns once."""
    return _fp8_runs(device)


# This is all that `torch.compiler.assume_constant_result` does, but that would import the compiler.
fp8_runs._dynamo_marked_constant = True  # type: ignore[attr-defined]
