from typing import NamedTuple

import pytest

from qops.cli import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command line in this process."""
    monkeypatch.delenv("QOPS_DEBUG", raising=False)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(arg) for arg in args])
        return Finished(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(run):
    """Runs a command that must fail with one line, and gives that line."""

    def refused(*args):
        code, out, err = run(*args)
        assert (code, out, err.count("\n")) == (1, "", 1), err
        assert err.startswith("qops: error: ")
        return err

    return refused
