"""Counts work and memory, which unlike a clock give the same answer on a busy machine."""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def count_steps(job):
    """The calls, to Python or to C, that `job()` makes."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(previous)
    return count


class Allocations(TorchDispatchMode):
    """Adds up the bytes of all new tensors, and fails at one of more than `limit`."""

    def __init__(self, limit=float("inf")):
        super().__init__()
        self.limit, self.total = limit, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or func._schema.is_mutable):
            for t in tree_leaves(result):
                if type(t) is torch.Tensor and not t.is_meta:
                    assert t.nbytes <= self.limit, f"{func} allocated {t.nbytes:,} bytes"
                    self.total += t.nbytes
        return result


def small_allocations():
    return Allocations(limit=2**20)
