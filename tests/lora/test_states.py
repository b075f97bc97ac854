"""The pool as a state machine, against a dict of names and a list of who has which block open."""

import asyncio
import contextlib
import copy
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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
ROOM = {"slots": SLOTS, "max_rank": 8, "layers": ["embed", "q_proj", "k_proj"]}
ACTORS = ["main", "thread 1", "thread 2", "task 1", "task 2", "generator 1", "generator 2"]
names, actors = st.sampled_from("xyz"), st.sampled_from(ACTORS)


def outcome(job):
    try:
        return job()
    except Exception as error:
        return error


def thread(cleanup):
    worker = cleanup.enter_context(ThreadPoolExecutor(1))
    return lambda job: worker.submit(outcome, job).result(60)


def task(cleanup):
    loop = cleanup.enter_context(contextlib.closing(asyncio.new_event_loop()))
    jobs, results = asyncio.Queue(), asyncio.Queue()

    async def serve():
        while job := await jobs.get():
            results.put_nowait(outcome(job))

    cleanup.callback(loop.run_until_complete, loop.create_task(serve()))
    cleanup.callback(jobs.put_nowait, None)
    return lambda job: (jobs.put_nowait(job), loop.run_until_complete(results.get()))[1]


def generator(cleanup):
    def serve(result=None):
        while True:
            result = outcome((yield result))

    next(steps := serve())
    return steps.send


class Pool(RuleBasedStateMachine):
    def __init__(self, model, ids, outputs, folder):
        super().__init__()
        self.model, self.ids, self.outputs, self.folder = copy.deepcopy(model), ids, outputs, folder
        self.pool = qops.lora.AdapterPool(self.model, **ROOM)
        self.loaded, self.blocks = {}, []  # each name's adapter, and each open `use` with its names and owner
        self.cleanup, self.turns = contextlib.ExitStack(), itertools.cycle(ACTORS)
        kinds = {"main": lambda _: outcome, "thread": thread, "task": task, "generator": generator}
        self.actors = {actor: kinds[actor.split()[0]](self.cleanup) for actor in ACTORS}

    def succeeds(self, actor, job, refused):
        result = self.actors[actor](job)
        assert isinstance(result, ValueError) if refused else not isinstance(result, Exception), result
        return not refused

    @rule(actor=actors, name=names, adapter=st.sampled_from(["wide", "narrow", "dora", "too large"]))
    def load(self, actor, name, adapter):
        refused = name in self.loaded or len(self.loaded) == SLOTS or adapter == "too large"
        if self.succeeds(actor, lambda: self.pool.load(name, self.folder / adapter), refused):
            self.loaded[name] = adapter

    @rule(actor=actors, name=names)
    def unload(self, actor, name):
        refused = name not in self.loaded or any(name in used for _, used, _ in self.blocks)
        if self.succeeds(actor, lambda: self.pool.unload(name), refused):
            del self.loaded[name]

    @rule(actor=actors, data=st.data())
    def enter(self, actor, data):
        known = st.sampled_from([*self.loaded, None])
        routing = data.draw(st.tuples(*[known] * (BATCH - 1), known | names))
        block = self.pool.use(routing)
        if self.succeeds(actor, block.__enter__, refused=set(routing) - {*self.loaded, None}):
            self.blocks.append((block, routing, actor))

    @precondition(lambda self: self.blocks)
    @rule(index=st.integers(0, 5), elsewhere=st.none() | actors, error=st.sampled_from([None, KeyError]))
    def leave(self, index, elsewhere, error):
        block, _, owner = self.blocks.pop(index % len(self.blocks))
        assert not self.actors[elsewhere or owner](lambda: block.__exit__(error, error and error(), None))

    @rule(actor=actors)
    def start_again(self, actor):
        if self.succeeds(actor, self.pool.close, refused=self.blocks):
            self.pool, self.loaded = qops.lora.AdapterPool(self.model, **ROOM), {}

    @invariant()
    def each_actor_gets_its_own_adapters_or_an_error(self):
        assert self.pool.names == list(self.loaded)
        newest = {owner: routing for _, routing, owner in self.blocks}
        owners = [*newest]
        for actor in dict.fromkeys([*owners[:1], *owners[-1:], next(self.turns)]):
            y = self.actors[actor](lambda: self.model(self.ids))
            routing = newest.get(actor, newest.get("main") if "generator" in actor else None)
            if routing is None and any(any(used) for _, used, _ in self.blocks):
                assert isinstance(y, RuntimeError) and "outside use()" in str(y)
                continue
            rows = [self.loaded.get(name) for name in routing or [None] * BATCH]
            assert_near(y, torch.stack([self.outputs[adapter][i] for i, adapter in enumerate(rows)]))
            assert all(torch.equal(y[i], self.outputs[None][i]) for i, row in enumerate(rows) if row is None)

    def teardown(self):
        while self.blocks:
            self.leave(0, None, None)
        self.cleanup.close()


@pytest.mark.usefixtures("impatient")
def test_any_sequence_of_calls(device, tmp_path):
    model, ids = Block().to(device).requires_grad_(False), torch.randint(50, (BATCH, 2), device=device)
    qops.quantize_(model, qops.marlin_int4(32))
    merged = {
        "wide": write(tmp_path / "wide", model, ["embed", "q_proj"], rank=8),
        "narrow": write(tmp_path / "narrow", model, ["k_proj"], rank=3),
        "dora": write(tmp_path / "dora", model, ["q_proj"], dora=True),
        "too large": write(tmp_path / "too large", model, ["q_proj"], rank=9),
        None: model,
    }
    outputs = {adapter: each(ids).detach() for adapter, each in merged.items()}
    run_state_machine_as_test(
        lambda: Pool(model, ids, outputs, tmp_path), settings=settings(stateful_step_count=30)
    )


LOOKS_WHILE_GARBAGE_IS_DUE = """
import gc, threading
from qops.lora import blocks

gc.freeze()
for threshold in range(1, 30):
    gc.collect()
    gc.set_threshold(threshold)
    cycle = [threading.local()]  # as in a pool that was dropped
    cycle.append(cycle)
    del cycle
    assert threading.get_ident() in blocks.current_frames() and gc.isenabled()
"""


def test_a_collection_during_the_look_at_other_threads_does_not_hang():
    subprocess.run([sys.executable, "-c", LOOKS_WHILE_GARBAGE_IS_DUE], check=True, timeout=120)
