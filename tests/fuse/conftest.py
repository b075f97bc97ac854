import pytest

from qops.fuse import nodes


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Lets the pass make all its rewrites on any device."""
    monkeypatch.setattr(nodes, "on_hopper", lambda device: True)
