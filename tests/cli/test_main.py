import shutil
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
    for importer in "qops.bench.plot", "qops.checkpoints.claims":
        monkeypatch.delitem(sys.modules, importer, raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert f'pip install ".[{extra}]"' in refused(command)


def test_debug_shows_the_traceback(run, monkeypatch):
    monkeypatch.setenv("QOPS_DEBUG", "1")
    with pytest.raises(ValueError, match="no device 'tpu'"):
        run("bench", "--device", "tpu")


@pytest.mark.parametrize("command", ["quantize", "eval", "generate"])
def test_what_is_wrong_with_a_folder_is_named(refused, folder, tmp_path, command):
    def error(model):
        text = tmp_path / "text"
        text.write_text("w1 w2 w3")
        arguments = {
            "quantize": (model, tmp_path / "out", "--calibration", text),
            "eval": (model, "--text", text),
            "generate": ("w1", "--model", model, "-n", 1),
        }
        return refused(command, *arguments[command], "--device", "cpu")

    model = shutil.copytree(folder, tmp_path / "model")
    for name in "model.safetensors", "config.json":
        assert f"{model / name} is a file, and a checkpoint is a folder" in error(model / name)
    assert f"{tmp_path} has no config.json" in error(tmp_path)
    (model / "model.safetensors").rename(model / "model-00001-of-00002.safetensors")
    assert "but not their index, model.safetensors.index.json" in error(model)
    (model / "tokenizer.json").write_text("{")
    assert f"{model} has no tokenizer that loads from" in error(model)
    (model / "tokenizer.json").unlink()
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert "has tokenizer_config.json, but no vocabulary" in error(model)
    (model / "tokenizer_config.json").unlink()
    assert f"{model} has no tokenizer" in error(model)
    assert not (tmp_path / "out").exists()
