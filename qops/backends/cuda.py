"""Loads the compiled library of `qops_cuda/`, which registers itself as the CUDA kernel of `qops::linear`."""

from __future__ import annotations

import ctypes
import functools
from importlib import resources

import torch

LIBRARY_NAME = "libqops_cuda.so"
LOOPS = ("wgmma", "mma")  # best first; the position is the loop's number in qops_cuda/gemm.h
_BEST_LOOP, _NO_LOOP = -1, -2


@functools.cache
def library() -> ctypes.CDLL | str:
    """The loaded library, or the reason why there is none."""
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    path = resources.files("qops") / LIBRARY_NAME
    if not path.is_file():
        return "qops was installed without its CUDA library; install it again with nvcc on the PATH"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"the CUDA library did not load: {error}"


def obstacle(loop: str, device: torch.device) -> str | None:
    """Why that main loop cannot run on a CUDA device, or None if it can."""
    lib = library()
    if isinstance(lib, str):
        return lib
    major, minor = torch.cuda.get_device_capability(device)
    if loop == "wgmma" and major != 9:
        return f"it needs a Hopper GPU (sm_90), and this is sm_{major}{minor}"
    index = torch.cuda.current_device() if device.index is None else device.index
    if not lib.qops_loop_runs(LOOPS.index(loop), index):
        return f"the CUDA library holds no code that this driver can run on sm_{major}{minor}"
    return None


def force(backend: str | None) -> None:
    """Tells the library to use one loop, to hand every call to another back end, or (None) to choose."""
    lib = library()
    if not isinstance(lib, str):
        lib.qops_force_loop(
            _BEST_LOOP if backend is None else LOOPS.index(backend) if backend in LOOPS else _NO_LOOP
        )
