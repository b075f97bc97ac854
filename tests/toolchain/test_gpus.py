"""The architectures that a build compiles for."""

import platform

import pytest
from torch.utils.cpp_extension import _get_cuda_arch_flags

from qops_cuda.toolchain import Unavailable, gpus

NVCC_12_8 = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120}
NVCC_13_0 = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}


def codes(arch_list, known=NVCC_13_0):
    return " ".join(flag.rpartition("=")[2] for flag in gpus.gencodes(gpus.wanted(arch_list), known))


@pytest.mark.parametrize(
    "arch_list",
    ["8.0+PTX", "8.0;8.6 12.0", "Ampere", "Ampere+Tegra", "Ada;Hopper", "Blackwell", "Blackwell+Tegra"],
)
def test_the_flags_are_torchs_but_for_hoppers_own_instructions(monkeypatch, arch_list):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    ours = gpus.gencodes(gpus.wanted(arch_list), NVCC_13_0)
    assert sorted(flag.replace("90a", "90") for flag in ours) == _get_cuda_arch_flags()


@pytest.mark.parametrize(
    ("arch_list", "known", "expected"),
    [
        ("9.0 9.0a", NVCC_13_0, "sm_90a"),
        ("Hopper", NVCC_13_0, "compute_90 sm_90a"),
        ("10.0f;12.0a", NVCC_13_0, "sm_100 sm_120"),
        ("7.0;7.5;8.6", NVCC_13_0, "sm_86"),
        ("Turing", NVCC_13_0, "compute_80"),
        ("12.1", NVCC_12_8, "sm_120"),
        ("10.3", NVCC_12_8, "sm_100"),
        ("11.0", NVCC_12_8, "compute_100"),
        ("13.0", NVCC_13_0, "compute_121"),
    ],
)
def test_each_target_gets_code_that_the_compiler_knows_and_that_runs_there(arch_list, known, expected):
    assert codes(arch_list, known) == expected


def test_by_default_the_local_gpus_or_else_every_family(machine, monkeypatch):
    assert codes("") == "sm_80 sm_90a sm_100 compute_120 sm_120"
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert codes("") == "sm_80 sm_87 sm_90a sm_100 sm_110 compute_120 sm_120"
    machine.gpus("8.9, 580.1", "7.5, 580.1", "8.9, 580.1", "12.1, 580.1")
    assert codes("") == codes("native") == "sm_89 sm_121"


def test_a_list_that_cannot_be_built_says_why():
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST holds 'sm_90'"):
        codes("8.0 sm_90")
    with pytest.raises(Unavailable, match="the build is for sm_70, sm_75"):
        codes("7.0 7.5")
