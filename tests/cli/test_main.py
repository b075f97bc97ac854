import subprocess
import sys

import pytest
import torch

from qops.backends import cpu_kernel, dispatch


def test_info_runs_as_a_module_without_the_extras():
    script = (
        "import runpy, sys; sys.modules.update(transformers=None, matplotlib=None, safetensors=None);"
        "sys.argv[1:] = ['info']; runpy.run_module('qops', run_name='__main__')"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "will run the cpu back end" in out
    assert "wgmma       cannot run: it needs a CUDA GPU" in out


def test_info_names_the_back_end_that_runs(run, device):
    code, out, _ = run("info")
    (line,) = (
        line for line in out.splitlines() if line.startswith(("cpu (",) if device == "cpu" else "cuda:0")
    )
    assert code == 0
    assert f"the {dispatch.choose(torch.device(device))[0]} back end" in line


def test_info_names_the_cpu_path_and_what_stops_the_better_ones(run, monkeypatch):
    assert f"  {cpu_kernel.chosen():<12}chosen" in run("info").out
    monkeypatch.setattr(cpu_kernel, "library", lambda: "no compiler")
    out = run("info").out
    assert "will take its pytorch path" in out
    assert "avx2        cannot run: no compiler" in out


@pytest.mark.parametrize(
    ("command", "package", "extra"), [("generate", "transformers", "hf"), ("bench", "matplotlib", "bench")]
)
def test_a_missing_extra_is_named(refused, monkeypatch, command, package, extra):
    monkeypatch.delitem(sys.modules, "qops.bench.plot", raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert f'pip install ".[{extra}]"' in refused(command)


def test_debug_shows_the_traceback(run, monkeypatch):
    monkeypatch.setenv("QOPS_DEBUG", "1")
    with pytest.raises(ValueError, match="no device 'tpu'"):
        run("bench", "--device", "tpu")
