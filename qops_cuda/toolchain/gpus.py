"""The GPUs of this machine, and the architectures to compile for."""

from __future__ import annotations

import platform
import re
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from . import Unavailable

OLDEST, HOPPER = 80, 90

# As torch.utils.cpp_extension reads them.
_NAMES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Rubin": "10.7+PTX",
}
# Code for x.y runs on every later x.z, but NVIDIA promises that neither from a Tegra nor to one.
_TEGRAS = (87, 101, 110)
_DEFAULT, _DEFAULT_ON_ARM = "8.0 9.0 10.0 12.0+PTX", "8.0 8.7 9.0 10.0 11.0 12.0+PTX"


class Gpu(NamedTuple):
    architecture: int  # 90 for sm_90
    driver: int  # its branch, such as 580


def local() -> list[Gpu]:
    command = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    rows = re.findall(r"^(\d+)\.(\d), *(\d+)", table, re.MULTILINE)
    return [Gpu(int(major + minor), int(driver)) for major, minor, driver in rows]


def wanted(arch_list: str) -> list[tuple[int, bool]]:
    """Each architecture of a TORCH_CUDA_ARCH_LIST, and whether it asks for PTX too."""
    if arch_list.strip() in ("", "native"):
        if gpus := local():
            return [(gpu.architecture, False) for gpu in gpus]
        arch_list = _DEFAULT_ON_ARM if platform.machine() == "aarch64" else _DEFAULT
    targets = []
    for word in re.findall(r"[^\s;,]+", arch_list):
        for entry in _NAMES.get(word, word).split():
            if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST holds {word!r}: expected the like of 9.0, 8.0+PTX or Hopper"
                )
            targets.append((int(match[1] + match[2]), bool(match[3])))
    return targets


def gencodes(targets: list[tuple[int, bool]], known: Collection[int]) -> list[str]:
    """nvcc's flags for the targets. For one that it does not know, the nearest code that runs there."""
    codes = set()
    for target, with_ptx in targets:
        runs = (arch for arch in known if arch == target or (arch < target and arch not in _TEGRAS))
        nearest = max([OLDEST, *runs])
        if nearest // 10 == target // 10:
            arch = f"{nearest}a" if nearest == HOPPER else nearest  # wgmma exists only in sm_90a
            codes.add((nearest, f"-gencode=arch=compute_{arch},code=sm_{arch}"))
        if with_ptx or nearest // 10 < target // 10:
            codes.add((nearest, f"-gencode=arch=compute_{nearest},code=compute_{nearest}"))
    if not codes:
        names = ", ".join(f"sm_{target}" for target, _ in targets)
        raise Unavailable(f"the kernels need sm_{OLDEST} or later, and the build is for {names}")
    return [flag for _, flag in sorted(codes)]
