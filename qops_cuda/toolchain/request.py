"""Whether an install asks for NVIDIA's compiler from PyPI."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from . import Unavailable, gpus, nvcc

Settings = Mapping[str, str | list[str]]
_FALSE = ("", "0", "OFF", "NO", "N", "FALSE")  # to CMake


def cuda_mode(settings: Settings) -> str:
    """The QOPS_CUDA that CMake will see, as AUTO, ON or OFF."""

    def given(name: str) -> list[str]:
        values = (settings.get(prefix + name, []) for prefix in ("", "skbuild."))
        return [word for value in values for word in ([value] if isinstance(value, str) else value)]

    # A later one wins.
    lists = [*given("cmake.define"), os.environ.get("SKBUILD_CMAKE_DEFINE", ""), *given("cmake.args")]
    lists += [os.environ.get(name, "") for name in ("SKBUILD_CMAKE_ARGS", "CMAKE_ARGS")]
    values = [os.environ.get("QOPS_CUDA", "AUTO"), *given("cmake.define.QOPS_CUDA")]
    values += re.findall(r"QOPS_CUDA(?::\w+)?=(\w*)", " ".join(lists))
    mode = values[-1].upper()
    return mode if mode == "AUTO" else "OFF" if mode in _FALSE else "ON"


def compiler_requirements(settings: Settings) -> list[str]:
    mode = cuda_mode(settings)
    if mode == "OFF" or nvcc.of_system():
        return []
    if mode == "AUTO" and not any(gpu.architecture >= gpus.OLDEST for gpu in gpus.local()):
        return []
    try:
        return nvcc.pypi_requirements()
    except Unavailable:
        return []  # CMake says why, and fails if it must
