import os
from pathlib import Path

# Idle threads of PyTorch would spin, and take the cores of the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("long", max_examples=1000, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _cpu_warning():
    """Spends the one warning about a missing CPU library, before a test takes it for an error."""
    from qops.backends import dispatch  # only once the environment is set

    dispatch.python_backend(torch.device("cpu"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("wgmma", "mma")])
def loop(request):
    """Forces each CUDA main loop in turn."""
    from qops.backends import dispatch

    if reason := dispatch.obstacle(request.param, torch.device("cuda")):
        pytest.skip(reason)
    with dispatch.backend(request.param):
        yield request.param


@pytest.fixture(scope="session")
def fixtures():
    """The folder of files written by other projects' tools."""
    folder = Path(os.environ.get("QOPS_FIXTURES", Path(__file__).parents[2] / "shared" / "fixtures"))
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no fixtures at {folder}; set QOPS_FIXTURES")
    return folder


@pytest.fixture
def undo_enable(monkeypatch):
    """Takes back what `qops.enable()` does to transformers, once the test is over."""
    from transformers import PreTrainedModel
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as table

    from qops.checkpoints.dialects import FAMILIES

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"])
    stock = {method: table[method] for method in FAMILIES if method in table}
    yield
    for method in FAMILIES:
        table.pop(method, None)
    table.update(stock)
