"""The public API, as programs depend on it. A line of api.txt that changes or goes may break one."""

import importlib
import inspect
import os
import pkgutil
from pathlib import Path

import torch
import typer

import qops
from qops.cli import app

SNAPSHOT = Path(__file__).with_name("api.txt")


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


def op_schemas():
    return [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("qops::")]


def options(words, command):
    yield words
    for p in command.params:
        spellings = "/".join([*p.opts, *p.secondary_opts])
        yield f"{words} {spellings}" + ("" if p.required else f" = {getattr(p.default, 'value', p.default)}")
    for name, each in getattr(command, "commands", {}).items():
        yield from options(f"{words} {name}", each)


def test_the_public_api_is_the_snapshot():
    parts = python_names(), op_schemas(), options("qops", typer.main.get_command(app))
    text = "\n".join("".join(f"{line}\n" for line in sorted(part)) for part in parts)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        SNAPSHOT.write_text(text, encoding="utf-8")
    assert text.splitlines() == SNAPSHOT.read_text(encoding="utf-8").splitlines()
