"""The public API, as programs depend on it. A line of api.txt that changes or goes may break one.

`EXPECTTEST_ACCEPT=1` adds new lines and optional arguments to it, and refuses to take any away.
"""

import importlib
import inspect
import operator
import os
import pkgutil
from pathlib import Path

import pytest
import torch
import typer

import qops
from qops.cli import app

SNAPSHOT = Path(__file__).with_name("api.txt")
# Outside `__all__`: what the docs name, and then what pickles do.
DOCUMENTED = ("qops.backends.cuda:tuning", "qops.bench.tiles:main", "qops.lora_ops")
PICKLED = {
    "qops.checkpoints.quantizer": "QopsConfig QopsQuantizer",
    "qops.checkpoints.saving": "SavePretrained",
    "qops.integrations.ddp": "_QuantizedNames",
    "qops.lora.attach": "_EncoderLayer _ExpandInputs _Generate _do_nothing",
    "qops.lora.layers": "Group Layer Parent",
    "qops.lora.routes": "Routes",
    "qops.lora.shards": "ShardedLayer",
    "qops.quantize.configs": "Config",
    "qops.quantize.report": "Report",
    "qops.scheme": "Scheme",
    "qops.tensor.core": "MarlinQTensor _unpickle",
    "qops.tensor.tokens": "QuantizedTokens",
}


def signature(function):
    """Names, kinds and defaults. Annotations may change."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name not in ("self", "cls")]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(name, value):
    if inspect.isclass(value):
        yield name + (
            signature(value.__init__) if "__init__" in vars(value) and value is not qops.MarlinQTensor else ""
        )
        for member in vars(value):
            if not member.startswith("_"):
                each = getattr(value, member)
                yield f"{name}.{member}{signature(each) if inspect.isroutine(each) else ''}"
    else:
        yield name + (signature(value) if inspect.isfunction(value) else "")


def python_names():
    found = (module.name for module in pkgutil.iter_modules(qops.compat.__path__))
    compat = [f"qops.compat.{name}" for name in found if not name.startswith("_")]
    for module in map(importlib.import_module, ["qops", "qops.lora", *compat]):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def other_names():
    for path in DOCUMENTED:
        module, _, name = path.partition(":")
        value = importlib.import_module(module)
        assert value is operator.attrgetter(module.removeprefix("qops."))(qops)
        value = getattr(value, name) if name else value
        yield path + (signature(value) if name == "tuning" else "")
    for module, names in PICKLED.items():
        yield from (
            f"{module}:{name}" for name in names.split() if hasattr(importlib.import_module(module), name)
        )
    report = qops.quantize_(torch.nn.Linear(32, 8), qops.marlin_int4())
    for value in report, qops.QuantizedTokens.from_float(torch.ones(1, 32)):
        yield from (f"{type(value).__name__}().{name}" for name in vars(value) if not name.startswith("_"))


def op_schemas():
    return [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("qops::")]


def options(words, command):
    yield words
    for p in command.params:
        spellings = "/".join([*p.opts, *p.secondary_opts])
        yield f"{words} {spellings}" + ("" if p.required else f" = {getattr(p.default, 'value', p.default)}")
    for name, each in getattr(command, "commands", {}).items():
        yield from options(f"{words} {name}", each)


def keeps(new, old):
    """Whether every call that the line `old` allows means the same under `new`."""
    if new == old or not (old.endswith(")") and new.partition("(")[0] == old.partition("(")[0]):
        return new == old
    (ordered, keywords), (old_ordered, old_keywords) = parameters(new), parameters(old)
    added = ordered[len(old_ordered) :] + [each for each in keywords if each not in old_keywords]
    is_whole = ordered[: len(old_ordered)] == old_ordered and set(old_keywords) <= set(keywords)
    return is_whole and all("=" in each or each.startswith("*") for each in added)


def parameters(line):
    """Those that have a position, and those that do not."""
    ordered, _, keywords = line.partition("(")[2].removesuffix(")").partition("*, ")
    return [[each for each in part.split(", ") if each] for part in (ordered, keywords)]


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=1, c=2, *, e=4, d=3)", True),
        ("f(a, c=2, b=1, *, d=3)", False),
        ("f(a, b=2, *, d=3)", False),
        ("f(a, b=1, *, d=3, e)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, d=3)", False),
    ],
)
def test_only_an_optional_argument_may_join_a_signature(new, is_kept):
    assert keeps(new, "f(a, b=1, *, d=3)") == is_kept


def test_the_public_api_is_the_snapshot():
    parts = python_names(), op_schemas(), options("qops", typer.main.get_command(app)), other_names()
    text = "\n".join("".join(f"{line}\n" for line in sorted(part)) for part in parts)
    promised = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    assert [old for old in promised if not any(keeps(new, old) for new in text.splitlines())] == []
    if os.environ.get("EXPECTTEST_ACCEPT"):
        SNAPSHOT.write_text(text, encoding="utf-8")
    assert text.splitlines() == SNAPSHOT.read_text(encoding="utf-8").splitlines()
