import functools
import os

from qops.bench import turns


def work(name):
    yield turns.TURN
    yield name
    if name == "dies":
        os._exit(3)
    yield turns.TURN
    raise ValueError("it\nbroke")


def test_a_job_that_fails_or_dies_loses_no_result():
    jobs = [turns.Job(name, functools.partial(work, name), 1) for name in ("dies", "raises")]
    assert set(turns.run(jobs, processes=2, memory=2)) == {
        "dies",
        "raises",
        turns.Crash("dies", "its process ended with status 3"),
        turns.Crash("raises", "ValueError: it broke"),
    }
