"""Tests of the imports between the modules of hvdarts."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT


def imported_modules(path, known):
    """Return the modules in `known` that a file imports, even under TYPE_CHECKING."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            modules.update(name if name in known else node.module for name in names)
    return modules & set(known)


def test_there_is_no_import_cycle_even_counting_imports_for_type_checking():
    files = {
        ".".join(["hvdarts", *path.relative_to(ROOT).with_suffix("").parts]): path
        for package in ROOT.glob("*/__init__.py")
        for path in package.parent.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {name: imported_modules(path, files) for name, path in files.items()}
    assert "hvdarts.nas.method" in graph["hvdarts.nas"]  # Imported only under TYPE_CHECKING.
    TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the cycle.
