import pytest

from qops import ops
from qops.backends import cpu_kernel

SMALL = ("--rounds", 2, "--prompt-tokens", 4)


def test_times_each_scheme_head_and_path(run, folder):
    paths = dict.fromkeys([cpu_kernel.chosen(), "pytorch"])
    options = "--scheme", "int4,fp8", "--head", "int8", "--paths", ",".join(paths), "--batch", 2
    code, out, err = run("bench", "cpu", "--model", folder, *options, *SMALL)
    assert code == 0, err
    names = [line.split("|")[1].strip() for line in out.splitlines()[4:]]
    models = "int4", "int4 with int8 head", "fp8", "fp8 with int8 head"
    assert names == ["float32", *(f"{model}, {path}" for model in models for path in paths)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_result_gets_no_time(run, folder, monkeypatch, dtype):
    assert run("bench", "cpu", "--model", folder, "--dtype", dtype, *SMALL).code == 0
    linear = ops.linear
    monkeypatch.setattr(ops, "linear", lambda *arguments: linear(*arguments).roll(1, -1))
    code, out, err = run("bench", "cpu", "--model", folder, "--dtype", dtype, *SMALL)
    assert (code, out) == (1, "")
    assert "wrong results from int4" in err


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--paths", "sse", "unknown CPU path 'sse'"), ("--scheme", "qqq", "has no scheme 'qqq'")],
)
def test_bad_options_are_refused_before_loading(refused, option, value, message):
    assert message in refused("bench", "cpu", "--model", "nowhere", option, value)
