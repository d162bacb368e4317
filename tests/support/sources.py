"""The package's source, parsed."""

import ast
from pathlib import Path

import adamite

PACKAGE = Path(adamite.__file__).parent


def _name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {_name(file): ast.parse(file.read_text(encoding="utf-8")) for file in sorted(PACKAGE.rglob("*.py"))}


def nodes(module, kind):
    return [node for node in ast.walk(TREES[module]) if isinstance(node, kind)]


def imported_names(module):
    """The dotted name of all that a module imports, inside functions too."""
    plain = [alias.name for node in nodes(module, ast.Import) for alias in node.names]
    return plain + [f"{n.module}.{alias.name}" for n in nodes(module, ast.ImportFrom) for alias in n.names]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")
