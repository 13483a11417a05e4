"""Imports point one way, and shared code names no operation."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import sm12x_gemm

PACKAGE = Path(sm12x_gemm.__file__).parent
# A package may import from its own level and from those before it.
LEVELS = [
    {"base", "jit"},
    {"weights"},
    {"core", "reference"},
    {"ops"},
    {"utils", "nn", "build"},
    {"testing", "prewarm"},
    {"bench"},
    {"tuning"},
    {"checkup"},
    {"cli", "clients"},
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}
PARTS = sorted(path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "templates", "py.typed")))


def modules_of(part):
    return sorted((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]


def imported_levels(path):
    """Whatever comes from the package's top, such as a public call, counts as coming from above the operations."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = resolve_name("." * node.level + (node.module or ""), package) if hasattr(node, "level") else ""
            for alias in node.names:
                top, part, *_ = f"{start}.{alias.name}.".lstrip(".").split(".")
                if top == "sm12x_gemm":
                    yield f"{top}.{part}", LEVEL_OF.get(part, LEVEL_OF["testing"])


@pytest.mark.parametrize("part", PARTS)
def test_nothing_imports_from_above(part):
    imports = [(path.name, *found) for path in modules_of(part) for found in imported_levels(path)]
    assert not [(file, name) for file, name, level in imports if level > LEVEL_OF[part]]


def test_the_imports_are_seen():
    assert {"sm12x_gemm.core", "sm12x_gemm.base"} <= dict(imported_levels(PACKAGE / "ops/gemm/launch.py")).keys()


@pytest.mark.parametrize("operation", [path.parent.name for path in sorted(PACKAGE.glob("ops/*/__init__.py"))])
def test_core_names_no_operation(operation):
    name = re.compile(rf"(?<!sm12x[_-])\b{operation}(problem|plan)?\b")
    for path in modules_of("core"):
        identifiers = [getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(ast.parse(path.read_text()))]
        assert not [each for each in identifiers if name.search(each.lower())], path
