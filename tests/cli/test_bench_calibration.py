import re

import pytest

from qops.bench.shapes import MODELS, Architecture
from qops.quantize import gptq, sampling

pytest.importorskip("transformers")

TINY = ("bench", "calibration", "--model", "tiny", "--sequences", 4, "--window", 128)


@pytest.fixture(autouse=True)
def _tiny_model(monkeypatch):
    monkeypatch.setitem(MODELS, "tiny", Architecture(128, 256, 2, 1, 64, 10, 1000))


@pytest.mark.parametrize("flags", [(), ("--offload",)])
def test_it_measures_two_blocks_and_scales_to_all(run, device, flags):
    code, out, err = run(*TINY, "--device", device, *flags)
    assert code == 0, err
    rows = re.findall(r"\| (\d+), (\w+) +\| +[\d.]+ \| +(\S+) \|", out)
    assert [row[:2] for row in rows] == [("2", "measured"), ("10", "scaled")]
    assert all((peak == "-") == (device == "cpu") for _, _, peak in rows)


@pytest.mark.parametrize("flags", [(), ("--thorough",)])
def test_it_times_a_whole_model_on_its_own_text(run, device, flags, monkeypatch):
    shapes = []
    monkeypatch.setitem(MODELS, "tiny", Architecture(128, 256, 2, 1, 64, 3, 1000))
    monkeypatch.setattr(sampling, "text_shape", lambda *_: shapes.append((64, 8)) or shapes[-1])
    code, out, err = run(*TINY, "--self", "--device", device, *flags)
    assert code == 0, err
    assert "its own text" in out and "3, measured" in out
    assert len(shapes) == 1


def test_a_wrong_result_fails_the_run(run, monkeypatch):
    refine = gptq.refine
    monkeypatch.setattr(gptq, "refine", lambda weights, *rest: refine([w / 2 for w in weights], *rest))
    code, _, err = run(*TINY, "--device", "cpu")
    assert code == 1
    assert "calibration made the result worse" in err


def test_more_blocks_than_the_model_has_are_refused(refused):
    assert "has only 10 blocks" in refused(*TINY, "--blocks", 11)
