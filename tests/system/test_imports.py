"""Imports point downward only, through the layers that docs/internals/architecture.md lists, and are all declared."""

import ast
import graphlib
import re
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("qops/**/*.py"))
TABLE = re.search(
    r"## Layers.*?\|---.*?\n(.*?)\n\n",
    (ROOT / "docs/internals/architecture.md").read_text("utf-8"),
    re.DOTALL,
)
LAYERS = [re.findall(r"`(qops/.*?)`", row.split("|")[2]) for row in TABLE[1].splitlines()]  # from the top


def depth(source):
    rows = [i for i, places in enumerate(LAYERS) if any(fnmatch(source, f"{place}*") for place in places)]
    assert rows, f"{source} is in no layer of docs/internals/architecture.md"
    return rows[-1]


def imports(source):
    """The dotted name of everything that a file imports, at its top or in a function."""
    for node in ast.walk(ast.parse((ROOT / source).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{source} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    path = name.replace(".", "/")
    found = {f"{path}.py", f"{path}/__init__.py"}.intersection(SOURCES)
    return found.pop() if found else file_of(name.rpartition(".")[0])


def graph():
    """The files of ours that each file imports."""
    return {a: {file_of(name) for name in imports(a) if name.partition(".")[0] == "qops"} for a in SOURCES}


def test_imports_point_downward():
    depths = {source: depth(source) for source in SOURCES}
    edges = [(a, b) for a, imported in graph().items() for b in imported]
    assert len(edges) > 100
    assert sorted((a, b) for a, b in edges if depths[b] < depths[a]) == []


def test_imports_form_no_cycle():
    assert (
        sorted(graphlib.TopologicalSorter(graph()).static_order()) == SOURCES
    )  # or it raises, with the cycle


def test_few_modules_lie_loose():
    assert len(list(ROOT.glob("qops/*.py"))) <= 6


def test_one_install_brings_all_that_the_package_imports():
    """Elsewhere, one install is not enough: https://github.com/intel/torch-xpu-ops/issues/3124"""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = {
        name: lines
        for name, lines in project["optional-dependencies"].items()
        if name not in ("test", "lint")
    }
    declared = {
        re.match(r"\w+", line)[0] for lines in (project["dependencies"], *extras.values()) for line in lines
    }
    known = declared | sys.stdlib_module_names | {"qops", "huggingface_hub"}  # which comes with transformers
    # These serve whatever is installed.
    guests = (
        "qops/bench/peers.py",
        "qops/bench/quantizers.py",
        "qops/checkpoints/diffusers.py",
        "qops/integrations/torchao.py",
        "qops/plugins/entry.py",
        "qops/plugins/sglang.py",
        "qops/plugins/vllm.py",
    )
    core = [source for source in SOURCES if source not in guests]
    assert {(a, name) for a in core for name in imports(a) if name.partition(".")[0] not in known} == set()
