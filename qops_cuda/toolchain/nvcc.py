"""The compiler: the system's if it has one, or else NVIDIA's from PyPI."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from . import Unavailable, gpus

OLDEST = (12, 8)
USUAL_HOME = "/usr/local/cuda"
# PyPI has nvcc from CUDA 13 on: nvidia-cuda-nvcc-cu12 holds only ptxas and NVVM. What any 13.x builds runs on
# every driver from this branch on.
PYPI_MAJOR, PYPI_DRIVER = 13, 580
_NVCC, _RUNTIME, _CCCL = "nvidia-cuda-nvcc", "nvidia-cuda-runtime", "nvidia-cuda-cccl"
_IN_STEP = (_NVCC, "nvidia-nvvm", "nvidia-cuda-crt", _RUNTIME)  # these must be of one release


def of_system() -> str | None:
    """The first nvcc that is new enough. QOPS_NVCC names the only one to try, or is "pypi" for none."""
    chosen = os.environ.get("QOPS_NVCC")
    if chosen == "pypi":
        return None
    if chosen:
        if not (found := _usable(chosen)):
            raise ValueError(f"QOPS_NVCC is {chosen!r}: expected pypi, or an nvcc of 12.8 or later")
        return found
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    candidates = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", f"{USUAL_HOME}/bin/nvcc"]
    return next(filter(None, map(_usable, candidates)), None)


def _usable(command: str) -> str | None:
    path = shutil.which(command)
    release = path and re.search(r"release (\d+)\.(\d+)", _ask(path, "--version"))
    return path if release and (int(release[1]), int(release[2])) >= OLDEST else None


def architectures(nvcc: str) -> set[int]:
    return set(map(int, re.findall(r"sm_(\d+)", _ask(nvcc, "--list-gpu-code"))))


def _ask(nvcc: str, flag: str) -> str:
    return subprocess.run([nvcc, flag], capture_output=True, text=True).stdout


def pypi_requirements() -> list[str]:
    """The packages of an nvcc whose code this machine's driver can run."""
    missing = "there is no nvcc of 12.8 or later"
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise Unavailable(f"{missing}, and PyPI's serves only Linux on x86_64 and aarch64")
    if drivers := [gpu.driver for gpu in gpus.local() if gpu.driver < PYPI_DRIVER]:
        raise Unavailable(
            f"{missing}, and PyPI's needs driver {PYPI_DRIVER}, not {drivers[0]}. "
            "Update the driver, or install the CUDA toolkit 12.8 or 12.9"
        )
    # torch has brought a runtime into the build's environment, and pip refuses to add another release of it.
    major, minor = _release(next(iter(metadata.distributions(name=_RUNTIME)), None)) or (PYPI_MAJOR, 0)
    if major != PYPI_MAJOR:
        raise Unavailable(f"{missing}, and PyPI's cannot be installed beside a torch for CUDA {major}")
    # CCCL counts its own versions after the major one.
    return [*(f"{name}=={major}.{minor}.*" for name in _IN_STEP), f"{_CCCL}>={major},<{major}.{minor + 1}"]


def _release(package: metadata.Distribution | None) -> tuple[int, ...] | None:
    return tuple(map(int, package.version.split(".")[:2])) if package else None


def of_pypi(home: Path) -> str:
    """Links the installed packages into one toolkit at `home`, and returns its nvcc.

    pip spreads a build's packages over two folders, and they lack two names that nvcc and CMake look for.
    """
    release = _release(next(iter(metadata.distributions(name=_NVCC)), None))
    packages = [
        next((p for p in metadata.distributions(name=name) if name == _CCCL or _release(p) == release), None)
        for name in (*_IN_STEP, _CCCL)
    ]
    if not all(packages):
        install = " ".join(f"'{requirement}'" for requirement in pypi_requirements())
        raise Unavailable(f"there is no nvcc of 12.8 or later. For NVIDIA's from PyPI: pip install {install}")

    links = {}
    for package in filter(None, packages):
        for file in package.files or ():
            if file.parts[0] == "nvidia":  # nvidia/cu13/bin/nvcc
                links[home.joinpath(*file.parts[2:])] = Path(file.locate())
    links[home / "lib64"] = home / "lib"
    links[home / "lib/libcudart.so"] = next(
        target for link, target in links.items() if link.match("libcudart.so.*")
    )
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    return str(home / "bin/nvcc")
