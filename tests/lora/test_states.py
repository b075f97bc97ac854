"""The pool as a state machine, against a dict of names and a stack of routings."""

import contextlib
import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import qops
from tests.lora.adapters import Block, assert_near, write

SLOTS, BATCH = 2, 3
names = st.sampled_from("xyz")


class Pool(RuleBasedStateMachine):
    def __init__(self, model, ids, outputs, folder):
        super().__init__()
        self.model, self.ids, self.outputs, self.folder = copy.deepcopy(model), ids, outputs, folder
        self.pool = qops.lora.AdapterPool(self.model, slots=SLOTS, max_rank=8)
        self.loaded, self.blocks = {}, []  # each name's adapter, and each open `use` with its names

    @staticmethod
    def refused_if(condition):
        return pytest.raises(ValueError) if condition else contextlib.nullcontext()

    @rule(name=names, adapter=st.sampled_from(["wide", "narrow", "dora", "too large"]))
    def load(self, name, adapter):
        with self.refused_if(name in self.loaded or len(self.loaded) == SLOTS or adapter == "too large"):
            self.pool.load(name, self.folder / adapter)
            self.loaded[name] = adapter

    @rule(name=names)
    def unload(self, name):
        with self.refused_if(name not in self.loaded or any(name in used for _, used in self.blocks)):
            self.pool.unload(name)
            self.loaded.pop(name, None)

    @rule(data=st.data())
    def enter(self, data):
        known = st.sampled_from([*self.loaded, None])
        routing = data.draw(st.tuples(*[known] * (BATCH - 1), known | names))
        with self.refused_if(set(routing) - {*self.loaded, None}):
            block = self.pool.use(routing)
            block.__enter__()
            self.blocks.append((block, routing))

    @precondition(lambda self: self.blocks)
    @rule(error=st.sampled_from([None, KeyError]))
    def leave(self, error):
        assert not self.blocks.pop()[0].__exit__(error, error and error(), None)

    @rule()
    def start_again(self):
        with self.refused_if(self.blocks):
            self.pool.close()
            self.pool, self.loaded = qops.lora.AdapterPool(self.model, slots=SLOTS, max_rank=8), {}

    @invariant()
    def each_sequence_gets_its_own_adapter(self):
        assert self.pool.names == list(self.loaded)
        y, routing = self.model(self.ids), self.blocks[-1][1] if self.blocks else [None] * BATCH
        assert_near(
            y, torch.stack([self.outputs[self.loaded.get(name)][i] for i, name in enumerate(routing)])
        )
        assert all(torch.equal(y[i], self.outputs[None][i]) for i, name in enumerate(routing) if name is None)

    def teardown(self):
        while self.blocks:
            self.leave(None)


@torch.no_grad()
def test_any_sequence_of_calls(device, tmp_path):
    model, ids = Block().to(device), torch.randint(50, (BATCH, 2), device=device)
    qops.quantize_(model, qops.marlin_int4(32))
    merged = {
        "wide": write(tmp_path / "wide", model, rank=8),
        "narrow": write(tmp_path / "narrow", model, ["k_proj", "out"], rank=3),
        "dora": write(tmp_path / "dora", model, dora=True),
        "too large": write(tmp_path / "too large", model, rank=9),
        None: model,
    }
    outputs = {adapter: each(ids) for adapter, each in merged.items()}
    run_state_machine_as_test(
        lambda: Pool(model, ids, outputs, tmp_path), settings=settings(stateful_step_count=30)
    )
