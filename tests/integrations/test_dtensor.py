"""Tensor parallelism, in real processes over gloo. The cases are in ranks.py, and one launch runs them all."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.ranks import cases


def launch(size, folder):
    """Each rank's report: a traceback or None for each case."""
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    commands = (
        [sys.executable, "-m", "tests.integrations.ranks", str(i), str(size), folder] for i in range(size)
    )
    ranks = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env) for command in commands]
    try:
        codes = [rank.wait(timeout=900) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if any(codes):
        return [dict.fromkeys(cases(size), f"exit code {code}") for code in codes]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return functools.cache(lambda size: launch(size, tmp_path_factory.mktemp("ranks")))


@pytest.mark.parametrize(("size", "case"), [(size, case) for size in (2, 4) for case in cases(size)])
def test_every_rank_passes(size, case, reports):
    for rank, report in enumerate(reports(size)):
        if report[case] is not None:
            pytest.fail(f"rank {rank}:\n{report[case]}", pytrace=False)
