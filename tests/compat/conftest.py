import pytest
import torch
from safetensors.torch import load_file

import qops
from qops.backends import cuda, dispatch


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in cuda.LOOPS)])
def device(request):
    """On a GPU, once in each main loop."""
    if request.param == "cpu":
        yield "cpu"
        return
    if reason := dispatch.obstacle(request.param, torch.device("cuda")):
        pytest.skip(reason)
    with qops.backend(request.param):
        yield "cuda"


@pytest.fixture
def vector(fixtures, device):
    """Loads a layer that another project's tool has packed."""
    return lambda name: load_file(fixtures / "layouts" / f"{name}.safetensors", device=device)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
