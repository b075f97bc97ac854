import pytest

from qops_cuda.toolchain import Unavailable, nvcc


def test_cuda_home_comes_first_and_qops_nvcc_before_it(machine, monkeypatch):
    on_path, at_home, chosen = (machine.nvcc("13.0", home) for home in (".", "home", "chosen"))
    assert nvcc.of_system() == on_path
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "home"))
    assert nvcc.of_system() == at_home
    monkeypatch.setenv("QOPS_NVCC", chosen)
    assert nvcc.of_system() == chosen
    machine.nvcc("11.8", "chosen")
    with pytest.raises(ValueError, match=r"QOPS_NVCC is .*chosen"):
        nvcc.of_system()


def test_packages_in_two_folders_become_one_toolkit_of_one_release(machine):
    home = machine.root / "toolkit"
    machine.package("nvidia-cuda-runtime", "13.5.1", "lib/libcudart.so.13")
    machine.package("nvidia-cuda-runtime", "13.0.96", "lib/libcudart.so.13", site="other")
    machine.package("nvidia-cuda-nvcc", "13.0.88", "bin/nvcc")
    machine.package("nvidia-nvvm", "13.0.88", "nvvm/bin/cicc")
    machine.package("nvidia-cuda-crt", "13.0.88", "include/crt/host_config.h")
    with pytest.raises(Unavailable, match=r"pip install .*nvidia-cuda-cccl"):
        nvcc.of_pypi(home)

    machine.package("nvidia-cuda-cccl", "13.0.85", "include/nv/target")
    for _ in range(2):  # a kept build folder is configured again
        assert nvcc.of_pypi(home) == str(home / "bin/nvcc")
    assert "13.0.96" in (home / "lib64/libcudart.so").read_text()
    assert all((home / file).is_file() for file in ("bin/nvcc", "nvvm/bin/cicc", "include/nv/target"))
