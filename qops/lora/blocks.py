"""Which open `use` block a call of the model belongs to.

A block belongs to the code that runs inside it. For a thread or a task, the context says what that is.
Generators share the context of whoever advances them, so for them only the stack does.
"""

from __future__ import annotations

import gc
import inspect
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

from qops.lora.tables import Mix

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}

_entered: ContextVar[tuple[Block, ...]] = ContextVar("qops.lora.blocks", default=())  # innermost last
_pausing_gc = threading.RLock()


class NoRoutingError(RuntimeError):
    """The pool cannot tell which adapters a call is meant to get."""


class Block:
    """One `with pool.use(...)`, or one call of `generate`, which repeats a routing for its own beams."""

    def __init__(
        self, blocks: Blocks, mix: Mix, frame: FrameType, outer: Block | None, is_call: bool
    ) -> None:
        self.blocks, self.mix, self.outer, self.is_open = blocks, mix, outer, True
        # The `use` that pins the adapters. A call outside any has none.
        self.use: Block | None = (outer and outer.use) if is_call else self
        self.thread, self.home, self.last_call = threading.get_ident(), _here(), time.monotonic()
        frames = [each for each in stack(frame) if not _is_entering(each)]
        self.opener: FrameType | None = frames[0]
        self.host = next(filter(_can_be_suspended, frames), None)
        # A copy of a generator's context may as well have been made by its consumer, between two items.
        self.is_inherited = not frames[0].f_code.co_flags & _GENERATOR

    def chain(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.outer


class Blocks:
    """The open blocks of one pool. Changes need the pool's lock, and questions do not."""

    def __init__(self) -> None:
        self._set(())

    def _set(self, blocks: tuple[Block, ...]) -> None:
        self.hosts = {block.host: block for block in blocks if block.host}
        self.open = blocks  # oldest first

    @property
    def uses(self) -> list[Block]:
        return [block for block in self.open if block.use is block]

    def enter(self, mix: Mix, frame: FrameType, outer: Block | None, is_call: bool = False) -> Block:
        block = Block(self, mix, frame, outer, is_call)
        self._set((*self.open, block))
        _entered.set((*(each for each in _entered.get() if each.is_open), block))
        return block

    def leave(self, block: Block) -> None:
        """Ends a block, in any order and from anywhere."""
        # From elsewhere, it cannot be taken out of its context, so later copies of that must overlook it.
        block.is_inherited &= block.home == _here()
        block.is_open, block.opener, block.host = False, None, None
        self._set(tuple(each for each in self.open if each is not block))
        _entered.set(tuple(each for each in _entered.get() if each is not block))

    def callers(self) -> Block | None:
        """The caller's innermost block, or None if it is plain that the caller wants no adapter."""
        block = (self.hosts and self._on_the_stack()) or self._in_the_context()
        if block is None:
            if self.open and not all(use.mix.idle for use in self.uses):
                raise NoRoutingError(
                    "the model was called outside use(), while another thread, task or generator is inside. "
                    "Give this call a use() of its own, with None for each sequence that takes no adapter"
                )
        elif block.use is not None:
            if not block.use.is_open:
                raise NoRoutingError(
                    "the use() block in which this work began has ended. "
                    "Wait for the work inside the block, or give it a use() of its own"
                )
            block.use.last_call = time.monotonic()
        return block

    def _on_the_stack(self) -> Block | None:
        hosts = self.hosts
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if frame in hosts:
                return hosts[frame]
            frame = frame.f_back
        return None

    def _in_the_context(self) -> Block | None:
        for block in reversed(_entered.get()):
            if block.blocks is not self:
                continue
            if block.is_open and block.host is None:
                return block
            if block.home == _here():
                continue  # it has ended, or is suspended beside the caller
            if block.is_inherited:
                return block
            if block.is_open:
                raise NoRoutingError(
                    "this thread or task was started while a generator had a use() block open, and may be "
                    "the generator's or its consumer's. Give it a use() of its own"
                )
        return None

    def reading(self, streamer: object) -> Block | None:
        """The innermost `use` whose code holds `streamer`. Python does not record who started a thread."""
        stacks = [list(stack(frame)) for frame in current_frames().values()]
        for use in reversed(self.uses):
            if (opener := use.opener) is not None:
                inner = next((frames[: frames.index(opener)] for frames in stacks if opener in frames), [])
                if any(
                    value is streamer for frame in (opener, *inner) for value in [*frame.f_locals.values()]
                ):
                    return use
        return None


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    Python 3.11 may collect garbage in there, under a lock that a dying `threading.local` waits for:
    https://github.com/python/cpython/issues/106883
    """
    with _pausing_gc:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _here() -> tuple[int, int]:
    """The thread, and the task if there is one."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return threading.get_ident(), id(asyncio.current_task()) if asyncio and loop else 0


def _is_entering(frame: FrameType) -> bool:
    """Whether this is part of a context manager, which opens a block for its caller and not for itself."""
    if frame.f_code.co_flags & _GENERATOR:
        return frame.f_back is not None and frame.f_back.f_code.co_name in _ENTERING
    return frame.f_code.co_name in _ENTERING


def _can_be_suspended(frame: FrameType) -> bool:
    """Whether this is a generator, or the outermost coroutine of a task."""
    flags, outer = frame.f_code.co_flags, frame.f_back.f_code.co_flags if frame.f_back else 0
    is_awaited = outer & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return bool(flags & _GENERATOR or (flags & inspect.CO_COROUTINE and not is_awaited))
