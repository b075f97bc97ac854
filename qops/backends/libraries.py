"""Loads the compiled libraries, each of which registers its kernels as it loads."""

from __future__ import annotations

import ctypes
from importlib import resources


def load(file_name: str, kind: str, remedy: str) -> ctypes.CDLL | str:
    """The loaded library, or the reason why there is none."""
    file = resources.files("qops") / file_name
    if not file.is_file():
        return f"qops was installed without its {kind} library; {remedy}"
    try:
        return ctypes.CDLL(str(file))
    except OSError as error:
        return f"the {kind} library did not load: {error}"
