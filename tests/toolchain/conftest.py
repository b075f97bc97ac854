import os
import platform

import pytest

from qops_cuda.toolchain import nvcc


class Machine:
    """Linux with no GPU, no toolkit and no package, until a test gives it some."""

    def __init__(self, root):
        self.root = root

    def program(self, path, output, status=0):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
        file.chmod(0o755)
        return str(file)

    def gpus(self, *rows):
        self.program("bin/nvidia-smi", "\n".join(rows))

    def nvcc(self, release, home="."):
        return self.program(f"{home}/bin/nvcc", f"Cuda compilation tools, release {release}, V{release}.1")

    def package(self, name, version, *files, site="site"):
        info = self.root / site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text("".join(f"nvidia/cu13/{file},,\n" for file in files))
        for file in files:
            self.program(f"{site}/nvidia/cu13/{file}", version)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("QOPS_", "SKBUILD_", "CMAKE_", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(nvcc, "USUAL_HOME", str(tmp_path / "usual"))
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    sites, real = [str(tmp_path / name) for name in ("site", "other")], nvcc.metadata.distributions
    monkeypatch.setattr(nvcc.metadata, "distributions", lambda name: real(name=name, path=sites))
    return Machine(tmp_path)
