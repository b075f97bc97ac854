import pytest
import torch
from safetensors.torch import load_file


@pytest.fixture
def vector(fixtures, device):
    """Loads a layer that another project's tool has packed."""
    return lambda name: load_file(fixtures / "layouts" / f"{name}.safetensors", device=device)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
