"""Loads the library that is compiled from this folder. It registers itself as the CPU kernel of `linear`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from qops.backends import libraries
from qops.backends.switch import Switch

LIBRARY_NAME = "libqops_cpu.so"
PYTORCH = "pytorch"  # qops/backends/cpu.py, which needs no library
PATHS = ("avx512", "avx2", "portable", PYTORCH)  # best first

_NEEDS = {"avx512": "AVX-512", "avx2": "AVX2 and FMA"}
_forced: str | None = None
_enabled = True


@functools.cache
def library() -> ctypes.CDLL | str:
    """The loaded library, or the reason why there is none."""
    return libraries.load(LIBRARY_NAME, "CPU", "install it again with GCC or Clang on the PATH")


def obstacle(path: str) -> str | None:
    """Why one of `PATHS` cannot run here, or None if it can."""
    if path == PYTORCH:
        return None
    lib = library()
    if isinstance(lib, str):
        return lib
    return None if lib.qops_cpu_runs(path.encode()) else f"it needs a processor with {_NEEDS[path]}"


def check(path: str) -> str:
    """`path`, if it can run."""
    if path not in PATHS:
        raise ValueError(f"unknown CPU path {path!r}: expected one of {', '.join(PATHS)}")
    if reason := obstacle(path):
        raise RuntimeError(f"the {path} path cannot run: {reason}")
    return path


def chosen() -> str:
    """The path that the cpu back end takes."""
    return _forced or next(path for path in PATHS if obstacle(path) is None)


def configure(enabled: bool | None = None) -> None:
    """Loads the library and tells it what to run. Unless `enabled`, it hands every call back."""
    global _enabled
    _enabled = _enabled if enabled is None else enabled
    lib = library()
    if not isinstance(lib, str):
        lib.qops_cpu_use((chosen() if _enabled else PYTORCH).encode())


@contextlib.contextmanager
def forced(path: str) -> Iterator[None]:
    """Makes the cpu back end take one of `PATHS` in the whole process, for tests and benchmarks."""
    with _path.set(check(path)):
        yield


def _force(path: str | None) -> None:
    global _forced
    _forced = path
    configure()


_path = Switch[str | None](None, _force)
