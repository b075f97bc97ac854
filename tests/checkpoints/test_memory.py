"""Loading peaks within 1.15 times the loaded model plus its largest layer."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qops
from tests.support.writer import tiny

HIDDEN, INNER = 512, 2048
LARGEST_LAYER = 2 * HIDDEN * INNER
CONFIG = qops.marlin_int4(search=False)
FORMATS = ("float", "compressed-tensors", "gptq")
STATUS = Path("/proc/self/status")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    for name, model in (
        ("warm-up", tiny()),
        ("large", tiny(hidden=HIDDEN, inner=INNER, num_hidden_layers=24)),
    ):
        model.save_pretrained(folder / name / "float")
        qops.quantize_(model, CONFIG)
        for format in FORMATS[1:]:
            model.save_pretrained(folder / name / format, format=format)
    return folder


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_peak_on_the_gpu(folder, format):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = qops.from_pretrained(
        folder / "large" / format, CONFIG if format == "float" else None, device_map="cuda"
    )
    assert torch.cuda.max_memory_allocated() - before <= 1.15 * model.get_memory_footprint() + LARGEST_LAYER


@pytest.mark.skipif(not STATUS.exists() or "VmHWM" not in STATUS.read_text(), reason="no peak in /proc")
def test_peak_resident_memory(folder):
    """The models stay alive, so that each load starts at the process's high-water mark."""
    script = f"""if True:
        import re, sys, qops
        def status(field):
            return 1024 * int(re.search(field + r":\\s+(\\d+)", open("{STATUS}").read())[1])
        models = []
        for size in ("warm-up", "large"):
            for format in {FORMATS}:
                before = status("VmRSS")
                config = qops.marlin_int4(search=False) if format == "float" else None
                models.append(qops.from_pretrained(f"{{sys.argv[1]}}/{{size}}/{{format}}", config))
                print(status("VmHWM") - before, models[-1].get_memory_footprint())
    """
    result = subprocess.run(
        [sys.executable, "-c", script, folder], check=True, stdout=subprocess.PIPE, text=True
    )
    lines = result.stdout.splitlines()[len(FORMATS) :]
    for format, line in zip(FORMATS, lines, strict=True):
        peak, model = map(float, line.split())
        assert model / 2 < peak <= 1.15 * model + LARGEST_LAYER, format
