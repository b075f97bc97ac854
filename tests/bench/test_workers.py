import os

from qops.bench import workers


def dies():
    os._exit(3)


def succeeds():
    return lambda: [os.getpid()]


def test_a_process_that_dies_leaves_the_other_jobs():
    crash, pid = workers.run([workers.Job("first", dies), workers.Job("second", succeeds)], processes=2)
    assert crash.job == "first" and crash.cause.startswith("BrokenProcessPool")
    assert isinstance(pid, int) and pid != os.getpid()
