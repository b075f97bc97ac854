"""Blocks that overlap, and end in any order."""

import itertools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qops
from qops.backends import cpu_kernel, cuda, dispatch, invariance


@pytest.fixture
def told(monkeypatch):
    """What the CUDA library last heard."""
    heard = {"qops_force_loop": -1, "qops_set_batch_invariant": False, "qops_set_tuning": [-1] * 6}
    setters = {name: lambda value, name=name: heard.update({name: value}) for name in heard}
    monkeypatch.setattr(cuda, "library", lambda: types.SimpleNamespace(**setters))
    return heard


def cases(told):
    """For each switch, three blocks with what each should show, and how to look."""
    return {
        "backend": (
            [(qops.backend(n), (n, loop)) for n, loop in (("reference", -2), ("mma", 1), ("cuda", -1))],
            lambda: (dispatch._forced, told["qops_force_loop"]),
        ),
        "batch_invariant": (
            [(qops.batch_invariant(), (True, True)) for _ in range(3)],
            lambda: (invariance.required, told["qops_set_batch_invariant"]),
        ),
        "tuning": ([(cuda.tuning(split=n), n) for n in (1, 2, 3)], lambda: told["qops_set_tuning"][1]),
        "forced": (
            [(cpu_kernel.forced(path), path) for path in ("pytorch", cpu_kernel.chosen(), "pytorch")],
            cpu_kernel.chosen,
        ),
    }


@pytest.mark.parametrize("switch", ["backend", "batch_invariant", "tuning", "forced"])
def test_the_newest_open_block_decides(switch, told):
    for order in itertools.permutations(range(3)):
        blocks, look = cases(told)[switch]
        shown = {None: look()}
        for index, (block, value) in enumerate(blocks):
            block.__enter__()
            shown[index] = value
            assert look() == value
        for index in order:
            blocks[index][0].__exit__(None, None, None)
            del shown[index]
            assert look() == [*shown.values()][-1]


def test_a_block_holds_in_the_whole_process_and_may_end_anywhere():
    def look():
        return dispatch.choose(torch.device("cpu"))[0], invariance.required

    def steps():
        with qops.backend("reference"), qops.batch_invariant():
            yield

    with ThreadPoolExecutor(1) as worker:
        next(blocks := steps())
        assert worker.submit(look).result() == ("reference", True)
        worker.submit(blocks.close).result()
    assert look() == ("cpu", False)
