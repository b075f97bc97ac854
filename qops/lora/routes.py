"""Puts each caller's mix of adapters where its call of the model will read it.

A call that runs Python, if only torch.compile's guards, finds its block and reads a table that no other
thread writes meanwhile. A CUDA graph runs none, so all graphs read one table: that of the newest block.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from qops.lora.blocks import Block, Blocks, NoRoutingError, current_frames, stack
from qops.lora.tables import Mix, Table

# The block that a thread waits for may be waiting for that thread. So it stops waiting after these seconds:
IDLE_SECONDS = 1.0  # since the block last ran the model
TURN_SECONDS = 60.0  # in any case
_POLL_SECONDS = 0.01

_CALLING = ("qops.lora.layers", "torch.nn.modules.module", "torch._dynamo.eval_frame")
_COMPILING = ("torch._dynamo.convert_frame",)

F = TypeVar("F", bound=Callable)


def _never_compiled(function: F) -> F:
    """`torch.compiler.disable`, but at no cost for each call, and without importing the compiler."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class _Seat(threading.local):
    def __init__(self, table: Table) -> None:
        self.table = table


class Routes:
    def __init__(
        self, devices: Iterable[torch.device], has_towers: bool = False, outside: list[int] | None = None
    ) -> None:
        self.has_towers, self.outside = has_towers, Mix(outside)
        self.replayed = Table(devices, has_towers, self.outside)
        self.tables = [Table(self.replayed.buffers, has_towers, self.outside)]  # more if calls overlap
        self.seat, self.blocks = _Seat(self.replayed), Blocks()
        self.lock = threading.Condition()  # over the blocks, the writes to tables, and the pool's slots
        self.queue: list[object] = []  # a ticket for each `use` that waits, so that none starves
        self.holders = 0  # how deep the lock's owner is in `held`
        self.has_graphs = False  # whether there may be a graph that is replayed outside `held`

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is in no block."""
        return {"tables": self.replayed.buffers, "slots": self.outside.slots, "has_towers": self.has_towers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 stored the slots of the block that was open, and such a model keeps them."""
        devices = [t.device for t in state["tables"].values()]
        Routes.__init__(self, devices, state.get("has_towers", False), state["slots"])

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for table in (self.replayed, self.tables[0]) for t in table.buffers.values())

    # What a layer asks

    def table(self) -> Table:
        """The table that holds the caller's mix."""
        if not self._seated:
            raise AssertionError
        return self.seat.table

    # torch.compile traces a property that is written in Python. One that is a builtin it reads for real, and
    # guards on the value. So `__next__` runs once before each call of compiled code, and adds nothing to it.
    _seated: Any = property(next)

    @_never_compiled
    def __next__(self) -> bool:
        block = self.blocks.callers()
        mix, table = self.outside if block is None else block.mix, self.seat.table
        if table.streams and torch.cuda.is_current_stream_capturing():
            self.seat.table = self.replayed
            self.has_graphs |= not self.holders
        elif table.written is not mix or table.reader != threading.get_ident():
            with self.lock:
                self._sit(mix)
        return True

    def _sit(self, mix: Mix) -> None:
        """Takes the first table that is free. So, unless calls overlap, compiled graphs see one address."""
        me = threading.get_ident()
        table = next((table for table in self.tables if table.reader == me), None)
        table = table or next(filter(_vacate, self.tables), None)
        if table is None:
            self.tables.append(table := Table(self.replayed.buffers, self.has_towers, mix))
        table.write(mix)
        table.reader, self.seat.table = me, table

    # Blocks

    @_never_compiled
    def enter(self, choose: Callable[[], Mix]) -> Block:
        """Opens a `use` block for the caller, when it is its turn."""
        with self.lock:
            outer = None
            with contextlib.suppress(NoRoutingError):
                outer = self.blocks.callers()
            rivals, mix = self._wait(outer), choose()
            if self.has_graphs and any(use.mix.slots != mix.slots for use in rivals):
                raise RuntimeError(
                    "another thread, task or generator is inside use(), and a CUDA graph of the model has "
                    "been captured. A replay cannot tell the two apart, so end that block first"
                )
            return self._open(mix, outer, is_call=False)

    @contextlib.contextmanager
    def generating(self, streamer: Any) -> Iterator[None]:
        """A block for one call of `generate`. A call that streams belongs to the block that reads it."""
        try:
            block = self._enter_call(streamer)
            try:
                yield
            finally:
                self.leave(block)
        except NoRoutingError:
            if streamer is not None:
                streamer.end()  # or its reader would wait for ever
            raise

    @_never_compiled
    def _enter_call(self, streamer: Any) -> Block:
        try:
            outer = self.blocks.callers()
        except NoRoutingError:
            if streamer is None:
                raise
            deadline = time.monotonic() + IDLE_SECONDS  # the reader may not have begun yet
            while (outer := self.blocks.reading(streamer)) is None:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)
        with self.lock:
            return self._open(self.outside if outer is None else outer.mix, outer, is_call=True)

    @_never_compiled
    def repeat(self, copies: int) -> None:
        """Gives each slot of the caller's block to `copies` sequences in a row."""
        with self.lock:
            if (block := self.blocks.callers()) is not None:
                block.mix = block.mix.repeated(copies)
                self._publish()

    @_never_compiled
    def leave(self, block: Block) -> None:
        with self.lock:
            self.blocks.leave(block)
            self.lock.notify_all()
            self._publish()

    def _open(self, mix: Mix, outer: Block | None, is_call: bool) -> Block:
        block = self.blocks.enter(mix, sys._getframe(2), outer, is_call)  # the context manager's frame
        try:
            self._publish()
        except BaseException:
            self.blocks.leave(block)
            raise
        return block

    def _publish(self) -> None:
        if not self.holders:
            self.replayed.write(self._newest())
        with contextlib.suppress(NoRoutingError):
            next(self)  # for code that was traced once, and runs with no guards

    def _newest(self) -> Mix:
        blocks = reversed(self.blocks.open)
        return next((block.mix for block in blocks if block.use and block.use.is_open), self.outside)

    def _wait(self, outer: Block | None) -> list[Block]:
        """Waits for other threads' blocks, as a model may keep state between calls. Returns those left."""
        own, since, ticket = [*outer.chain()] if outer else [], dict[Block, float](), object()
        self.queue.append(ticket)
        try:
            while True:
                rivals, now = [use for use in self.blocks.uses if use not in own], time.monotonic()
                if any(block.use for block in own) or threading.get_ident() in (r.thread for r in rivals):
                    return rivals  # they may be waiting for the caller
                recent = [use for use in rivals if now - since.setdefault(use, now) < TURN_SECONDS]
                if self.queue[0] is ticket and not any(map(self._is_at_work, recent)):
                    return rivals
                self.lock.wait(10 * _POLL_SECONDS)
        finally:
            self.queue.remove(ticket)
            self.lock.notify_all()

    def _is_at_work(self, use: Block) -> bool:
        """Neither a replay nor a compilation runs a layer's Python."""
        if any(_is_in(frame, _COMPILING) for frame in current_frames().values()):
            use.last_call = time.monotonic()
        return self.has_graphs or time.monotonic() - use.last_call < IDLE_SECONDS

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Within this, CUDA graphs read the caller's mix, and other threads cannot change that."""
        with self.lock:
            block = self.blocks.callers()
            self.replayed.write(self.outside if block is None else block.mix)
            self.holders += 1
            try:
                next(self)  # so that no layer has to copy from the host
                yield
            finally:
                self.holders -= 1
                if not self.holders and (newest := self._newest()) is not self.replayed.written:
                    self.replayed.write(newest)


def _vacate(table: Table) -> bool:
    """Takes a table from its reader, unless that is within a call of the model."""
    # Taking it comes first: a reader that begins a call after the look at its stack must find it gone.
    reader, table.reader = table.reader, None
    if reader is not None and _is_in(current_frames().get(reader), _CALLING):
        table.reader = reader
    return table.reader is None


def _is_in(frame: FrameType | None, modules: Collection[str]) -> bool:
    return any(each.f_globals.get("__name__") in modules for each in stack(frame))
