"""Loads the compiled library of `qops_cuda/`, which registers itself as the ops' CUDA kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence

import torch

from qops.backends import libraries
from qops.backends.switch import Switch

LIBRARY_NAME = "libqops_cuda.so"
LOOPS = ("wgmma", "mma")  # best first; the position is the loop's number in qops_cuda/gemm/gemm.h
_BEST_LOOP, _NO_LOOP = -1, -2
_UNTUNED: tuple[int, ...] = (-1,) * 7  # a `Tuning` of qops_cuda/gemm/plan/plan.h


@functools.cache
def library() -> ctypes.CDLL | str:
    """The loaded library, or the reason why there is none."""
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    advice = "install it again with QOPS_CUDA=ON set, which builds it or says why it cannot"
    return libraries.load(LIBRARY_NAME, "CUDA", advice)


def _loaded() -> ctypes.CDLL:
    if isinstance(lib := library(), str):
        raise RuntimeError(lib)
    return lib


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


def typed(error: Exception) -> Exception:
    """The error that PyTorch itself would have raised. The stable ABI passes on no type."""
    lib = library()
    is_oom = type(error) is RuntimeError and not isinstance(lib, str) and lib.qops_take_out_of_memory()
    return torch.OutOfMemoryError(*error.args) if is_oom else error


def set_batch_invariant(on: bool) -> None:
    lib = library()
    if not isinstance(lib, str):
        lib.qops_set_batch_invariant(on)


def _ints(*values: int) -> ctypes.Array:
    """A C struct whose members are all ints."""
    return (ctypes.c_int * len(values))(*values)


@functools.cache
def tile_names(loop: str | None = None) -> tuple[str, ...]:
    """The tiles of a loop, as tokens x channels x inputs of a stage. By default, of this GPU's best loop."""
    lib = library()
    if isinstance(lib, str):
        return ()
    if loop is None:
        runs = (
            name for name in LOOPS if torch.cuda.is_available() and not obstacle(name, torch.device("cuda"))
        )
        return next(map(tile_names, runs), ())
    names: list[str] = []
    sizes = _ints(0, 0, 0)
    while lib.qops_describe_tile(LOOPS.index(loop), len(names), sizes):
        names.append("x".join(map(str, sizes)))
    return tuple(names)


@contextlib.contextmanager
def tuning(
    tile: str | int = -1,
    split: int = -1,
    stages: int = -1,
    prefetch: int = -1,
    pair: int = -1,
    channel_tiles: int = -1,
    mail: int = -1,
) -> Iterator[None]:
    """Overrides the cost model in this thread, as `Tuning` in qops_cuda/gemm/plan/plan.h says.

    A tile is one of `tile_names()`, or its position in the list of the loop that runs. Blocks may
    overlap. Only this thread can reset the library: a block that ends in another counts until its next one.
    """
    _loaded()
    index = tile_names().index(tile) if isinstance(tile, str) else tile
    with _tunings.switch.set((index, split, stages, prefetch, pair, channel_tiles, mail)):
        yield


class _Tunings(threading.local):
    def __init__(self) -> None:
        self.switch = Switch(_UNTUNED, functools.partial(_tune, threading.get_ident()))


def _tune(thread: int, values: tuple[int, ...]) -> None:
    if thread == threading.get_ident() and not isinstance(lib := library(), str):
        lib.qops_set_tuning(_ints(*values))


_tunings = _Tunings()


def _described(loop: str, choice: ctypes.Array) -> str:
    tile, split, stages, _, pair, _, mail = choice
    ways = ", paired" * (pair == 2) + (", by mail" if split > 1 else ", streamed") * (mail > 0)
    return f"{tile_names(loop)[tile]}, split {split}, {stages} stages{ways}"


def _gpu(clusters: Sequence[int], shared_kb: int) -> ctypes.Array:
    """`clusters` counts those of 1 to 8 CTAs that fit. Of an SM's `shared_kb`, a CTA may have all but one."""
    return _ints(0, *clusters, shared_kb * 1024, (shared_kb - 1) * 1024)


def describe_plan(loop: str, m: int, n: int, k: int, clusters: Sequence[int], shared_kb: int = 228) -> str:
    """The cost model's choice for 4-bit weights."""
    launches, choice = [], _ints(*_UNTUNED)
    for is_tail in False, True:
        if _loaded().qops_plan(LOOPS.index(loop), m, n, k, _gpu(clusters, shared_kb), is_tail, choice):
            launches.append(f"then {choice[-2]} of " * is_tail + _described(loop, choice))
    return "; ".join(launches)


def describe_experts_plan(
    loop: str, rows: int, sizes: tuple[int, int, int], clusters: Sequence[int], shared_kb: int = 228
) -> str:
    """The same for the two GEMMs of gated experts. `sizes` are E, H and I, and `rows` is tokens x top-k."""
    launches, choice, gpu = [], _ints(*_UNTUNED), _gpu(clusters, shared_kb)
    for is_down in False, True:
        _loaded().qops_plan_experts(LOOPS.index(loop), rows, _ints(*sizes), gpu, is_down, choice)
        launches.append(_described(loop, choice))
    return "; ".join(launches)
