"""When an install downloads NVIDIA's compiler, and which."""

import platform

import pytest

from qops_cuda.toolchain import Unavailable, nvcc
from qops_cuda.toolchain.request import compiler_requirements, cuda_mode

H100, ON = "9.0, 580.65.06", {"cmake.define.QOPS_CUDA": "ON"}
CUDA_13_0 = [
    "nvidia-cuda-nvcc==13.0.*",
    "nvidia-nvvm==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-cccl>=13,<13.1",
]


def test_a_gpu_without_a_toolkit_gets_the_compiler_unless_told_not_to(machine):
    machine.gpus("7.5, 580.65.06", H100)
    assert compiler_requirements({}) == CUDA_13_0
    assert compiler_requirements({"cmake.define.QOPS_CUDA": "OFF"}) == []


@pytest.mark.parametrize(
    "smi", [None, ("NVIDIA-SMI has failed", 9), ("No devices were found", 6), ("7.5, 580.65.06", 0)], ids=str
)
def test_without_a_gpu_for_the_kernels_only_on_downloads(machine, smi):
    if smi:
        machine.program("bin/nvidia-smi", *smi)
    assert compiler_requirements({}) == []
    assert compiler_requirements(ON) == CUDA_13_0


@pytest.mark.parametrize("home", [".", "usual", "home"])
@pytest.mark.parametrize(("release", "downloads"), [("12.8", []), ("13.1", []), ("12.0", CUDA_13_0)])
def test_a_system_toolkit_serves_if_it_is_new_enough(machine, monkeypatch, home, release, downloads):
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "home"))
    machine.gpus(H100)
    machine.nvcc(release, home)
    assert compiler_requirements({}) == compiler_requirements(ON) == downloads
    monkeypatch.setenv("QOPS_NVCC", "pypi")
    assert compiler_requirements({}) == CUDA_13_0


def test_a_cuda_12_driver_downloads_nothing_and_learns_why(machine):
    machine.gpus("8.0, 570.124.06")
    assert compiler_requirements({}) == compiler_requirements(ON) == []
    with pytest.raises(Unavailable, match="needs driver 580, not 570"):
        nvcc.of_pypi(machine.root / "toolkit")


def test_other_systems_download_nothing(machine, monkeypatch):
    machine.gpus(H100)
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    assert compiler_requirements({}) == compiler_requirements(ON) == []


def test_the_compiler_is_of_the_release_of_torchs_runtime(machine):
    machine.package("nvidia-cuda-runtime", "13.2.51")
    assert compiler_requirements(ON) == [r.replace("13.1", "13.3").replace("13.0", "13.2") for r in CUDA_13_0]


@pytest.mark.parametrize(
    ("environment", "settings", "mode"),
    [
        ({}, {}, "AUTO"),
        ({"QOPS_CUDA": "on"}, {}, "ON"),
        ({"QOPS_CUDA": "0"}, {}, "OFF"),
        ({"QOPS_CUDA": "ON"}, {"cmake.define.QOPS_CUDA": "auto"}, "AUTO"),
        ({}, {"skbuild.cmake.define.QOPS_CUDA": "TRUE"}, "ON"),
        ({}, {"cmake.args": ["-GNinja", "-DQOPS_CUDA:STRING=OFF"]}, "OFF"),
        ({"SKBUILD_CMAKE_DEFINE": "QOPS_CPU=OFF;QOPS_CUDA=ON"}, {"cmake.define.QOPS_CUDA": "OFF"}, "ON"),
        ({"SKBUILD_CMAKE_DEFINE": "QOPS_CUDA=ON", "CMAKE_ARGS": "-DQOPS_CUDA=OFF"}, {}, "OFF"),
    ],
)
def test_every_way_to_set_qops_cuda(machine, monkeypatch, environment, settings, mode):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cuda_mode(settings) == mode
