"""Runs jobs that prepare side by side, but measure one at a time.

A job is a generator. It yields `TURN` once it is ready to measure, and all other jobs are then suspended
until it yields again. Whatever else it yields is a result.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

TURN = None


class Job(NamedTuple):
    name: str
    work: Callable[[], Iterator[Any]]  # goes to another process by pickle
    nbytes: int  # about the most memory that it takes
    queued_seconds: float = 0.1  # how long the kernels that it has launched may run once it is suspended


class Crash(NamedTuple):
    """The last result of a job that did not finish."""

    job: str
    cause: str


def run(jobs: Sequence[Job], processes: int, memory: float) -> Iterator[Any]:
    """Results as they come. Jobs start in order as far as `memory` allows. One process means this one."""
    if processes == 1:
        yield from (result for job in jobs for result in _results(job) if result is not TURN)
        return

    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    waiting = list(jobs)
    running: dict[Any, tuple[Job, Any]] = {}  # by its end of the pipe
    try:
        while waiting or running:
            for job in list(waiting):
                taken = sum(other.nbytes for other, _ in running.values())
                if not running or (len(running) < processes and taken + job.nbytes <= memory):
                    ours, theirs = context.Pipe()
                    process = context.Process(target=_serve, args=(job, theirs))
                    process.start()
                    theirs.close()
                    running[ours] = job, process
                    waiting.remove(job)
            pipe: Any = wait(list(running))[0]
            job, process = running[pipe]
            try:
                while (result := pipe.recv()) is TURN:
                    with _suspended([other for other in running.values() if other[1] is not process]):
                        pipe.send(TURN)
                        pipe.poll(None)
            except (EOFError, ConnectionError):
                del running[pipe]
                process.join()
                if process.exitcode:
                    yield Crash(job.name, f"its process ended with status {process.exitcode}")
            else:
                yield result
    finally:
        for _, process in running.values():
            process.kill()


def _results(job: Job) -> Iterator[Any]:
    try:
        yield from job.work()
    except Exception as error:
        if os.environ.get("QOPS_DEBUG"):
            raise
        yield Crash(job.name, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _serve(job: Job, pipe: Connection) -> None:
    for result in _results(job):
        pipe.send(result)
        if result is TURN:
            pipe.recv()


@contextlib.contextmanager
def _suspended(running: Sequence[tuple[Job, Any]]) -> Iterator[None]:
    pids = [process.pid for _, process in running]
    try:
        _signal(pids, signal.SIGSTOP)
        time.sleep(max((job.queued_seconds for job, _ in running), default=0))
        yield
    finally:
        _signal(pids, signal.SIGCONT)


def _signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.kill(pid, number)
