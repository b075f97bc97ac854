"""Runs jobs that get ready side by side, but measure one at a time on an idle machine."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any, NamedTuple

import torch


class Job(NamedTuple):
    name: str
    prepare: Callable[[], Callable[[], list[Any]]]  # it goes by pickle, and returns what measures


class Crash(NamedTuple):
    """The result of a job that did not finish."""

    job: str
    cause: str


_ready: list[Callable[[], list[Any]]] = []  # in a worker, between its two calls


def run(jobs: Sequence[Job], processes: int) -> Iterator[Any]:
    """The jobs' results in their order. One process means this one."""
    for start in range(0, len(jobs), processes):
        wave = jobs[start : start + processes]
        if processes == 1:
            with _reported(wave[0], results := []):
                results += wave[0].prepare()()
            yield from results
            continue
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in wave]
            preparations = [worker.submit(_prepare, job) for worker, job in zip(workers, wave, strict=True)]
            wait(preparations)
            for job, worker, preparation in zip(wave, workers, preparations, strict=True):
                with _reported(job, results := []):
                    preparation.result()
                    results += worker.submit(_measure).result()
                yield from results
            for worker in workers:  # all at once, since each takes seconds to end
                worker.shutdown(wait=False)


def _prepare(job: Job) -> None:
    _ready.append(job.prepare())


def _measure() -> list[Any]:
    try:
        return _ready.pop()()
    finally:  # to end the process would take seconds
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _reported(job: Job, results: list[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if os.environ.get("QOPS_DEBUG"):
            raise
        results.append(Crash(job.name, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))
