"""`qops info`."""

from __future__ import annotations

import platform
from importlib import metadata

import torch

from qops.backends import cpu_kernel, cuda, dispatch
from qops.cli.options import device_name, devices


def info() -> None:
    """Show versions, devices, and which back end will run on each, and why."""
    library = cuda.library()
    facts = {name: version(name) for name in ("qops", "torch", "triton", "transformers")}
    facts["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    facts["CUDA"] = torch.version.cuda or "not in this build of PyTorch"
    facts["CUDA kernels"] = f"unavailable: {library}" if isinstance(library, str) else "loaded"
    for name, fact in facts.items():
        print(f"{name:<14}{fact}")

    for device in devices():
        chosen, _ = dispatch.choose(device)
        print(f"\n{device} ({_hardware(device)}) will run the {chosen} back end")
        for name in dispatch.BACKENDS:
            print(f"  {name:<12}{_verdict(name == chosen, dispatch.obstacle(name, device))}")

    print(f"\nThe cpu back end will take its {cpu_kernel.chosen()} path")
    for path in cpu_kernel.PATHS:
        slower = "can run, more slowly" + ", and serves 8-bit activations" * (path == cpu_kernel.PYTORCH)
        print(f"  {path:<12}{_verdict(path == cpu_kernel.chosen(), cpu_kernel.obstacle(path), slower)}")


def _verdict(chosen: bool, obstacle: str | None, otherwise: str = "can run if forced") -> str:
    if obstacle:
        return f"cannot run: {obstacle}"
    return "chosen: the fastest that can run" if chosen else otherwise


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device_name(device)}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
