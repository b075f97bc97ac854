from types import SimpleNamespace

import pytest
import torch

import qops
from tests.lora.adapters import Block, write


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def served(device, tmp_path):
    """A quantized block whose pool holds "a", "b" and the DoRA adapter "d", and has one slot free."""
    model = Block().to(device).requires_grad_(False)
    qops.quantize_(model, qops.marlin_int4(32))
    merged = {
        "a": write(tmp_path / "a", model, rank=8),
        "b": write(tmp_path / "b", model, ["k_proj", "out"], rank=3),
        "c": write(tmp_path / "c", model, ["q_proj"], rank=1),
        "d": write(tmp_path / "d", model, dora=True),
    }
    ids = torch.randint(50, (4, 3), device=device)
    outputs = {name: each(ids).detach() for name, each in {**merged, None: model}.items()}
    pool = qops.lora.AdapterPool(model, slots=4, max_rank=8)
    for name in "abd":
        pool.load(name, tmp_path / name)

    def expected(names):
        return torch.stack([outputs[name][i] for i, name in enumerate(names)])

    return SimpleNamespace(model=model, pool=pool, ids=ids, expected=expected, folder=tmp_path)


@pytest.fixture
def impatient(monkeypatch):
    """A thread goes past another's idle block at once."""
    monkeypatch.setattr("qops.lora.routes.IDLE_SECONDS", 0)
