"""The code that a class or function can reach, outside libraries, read from its source."""

import ast
import hashlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from inspect import unwrap
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

#: The parts of this package that are a method's code. The rest is not followed.
METHODS_OWN = ("domainbed_icrm.methods", "domainbed_icrm.adapt", "domainbed_icrm.networks")
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True, eq=False)
class Statement:
    """One at the top level of a module."""

    module: str
    node: ast.stmt


def digest(statements: Iterable[Statement], *more: object) -> str:
    """Blind to comments, docstrings, layout, position in the file and the Python version."""
    parts = [*sorted(_shape(statement.node) for statement in statements), *map(repr, more)]
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:7]


def reachable(roots: Iterable[Any], skip: Iterable[Any] = ()) -> list[Statement]:
    """The definitions of `roots`, and of all that they name, except through `skip`."""
    queue = [place for root in roots for place in _places(root)]
    packages = {module.partition(".")[0] for module, _ in queue if not _is_framework(module)}
    seen = {place for value in skip for place in _places(value)}
    found: dict[Statement, None] = {}
    while queue:
        module, name = place = queue.pop()
        if place in seen or (_is_library(module) and module.partition(".")[0] not in packages):
            continue
        if module.startswith("domainbed_icrm.") and not module.startswith(METHODS_OWN):
            continue
        seen.add(place)
        queue += _places(vars(sys.modules[module]).get(name))
        by_name = _statements(module, _source(module))
        for statement in [*by_name.get(name, []), *by_name.get("*", [])]:
            if isinstance(statement.node, ast.ImportFrom):
                queue += _imported_as(name, module, statement.node)
                continue
            found[statement] = None
            queue += _named_by(statement)
            if not module.startswith("domainbed_icrm."):
                found |= dict.fromkeys(_imported_late(statement))
    return list(found)


def remember_sources() -> None:
    """Before forking jobs: they run what is loaded now, whatever happens to the files."""
    for module in [name for name in list(sys.modules) if not _is_library(name)]:
        _source(module)


def _places(value: Any) -> list[tuple[str, str]]:
    """Where a class, its bases, or a function is defined."""
    if isinstance(value, FunctionType):
        value = unwrap(value)
    defined = (
        value.__mro__ if isinstance(value, type) else [value] * isinstance(value, FunctionType)
    )
    places = [(item.__module__, item.__qualname__.partition(".")[0]) for item in defined]
    return [(module, name) for module, name in places if module in sys.modules]


def _named_by(statement: Statement) -> Iterator[tuple[str, str]]:
    names = vars(sys.modules[statement.module])
    for node in ast.walk(statement.node):
        if isinstance(node, ast.Name) and node.id in names:
            yield statement.module, node.id
        elif isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node.value).split(".")
            owner = names.get(first)
            for part in rest:
                owner = vars(owner).get(part) if isinstance(owner, ModuleType) else None
            if isinstance(owner, ModuleType) and owner.__name__ in sys.modules:
                yield owner.__name__, node.attr


def _origin(module: str, node: ast.ImportFrom) -> str:
    return resolve_name("." * node.level + (node.module or ""), sys.modules[module].__package__)


def _imported_as(name: str, module: str, node: ast.ImportFrom) -> list[tuple[str, str]]:
    """A constant does not say where it was defined, as a class does."""
    theirs = next((a.name for a in node.names if name == (a.asname or a.name)), name)
    origin = _origin(module, node)
    return [(origin, theirs)] if origin in sys.modules else []


def _imported_late(statement: Statement) -> Iterator[Statement]:
    """All of each module of its own package that a function imports: it may not be loaded yet."""
    package = statement.module.partition(".")[0]
    for node in ast.walk(statement.node):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            origin = _origin(statement.module, node)
            names = [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
        for name in [name for name in names if name.startswith(f"{package}.")]:
            for folder in getattr(sys.modules[package], "__path__", []):
                path = Path(folder, *name.split(".")[1:]).with_suffix(".py")
                yield from _parsed(name, path.read_bytes()) if path.is_file() else ()


@cache
def _parsed(module: str, source: bytes) -> list[Statement]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [Statement(module, node) for node in ast.parse(source).body]
    except (SyntaxError, ValueError):  # It is being edited.
        return []


@cache
def _statements(module: str, source: bytes) -> dict[str, list[Statement]]:
    """By name: the statements that define it, assign to it or import it."""
    by_name: dict[str, list[Statement]] = {}
    for statement in _parsed(module, source):
        for name in _changed_by(statement.node):
            by_name.setdefault(name, []).append(statement)
    return by_name


def _changed_by(node: ast.stmt) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names}
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
        return set()
    names = {part.name for part in ast.walk(node) if isinstance(part, _DEFINITIONS)}
    for part in ast.walk(node):
        if isinstance(getattr(part, "ctx", None), ast.Store):  # Also `ERM.update = ...`.
            names.add(ast.unparse(part).partition(".")[0].partition("[")[0])
    return names


def _source(module: str) -> bytes:
    """As first read since the module was loaded; a reload brings a new spec."""
    kept = getattr(getattr(sys.modules[module], "__spec__", None), "__dict__", {})
    if "icrm_source" not in kept:
        kept["icrm_source"] = _file(module).read_bytes() if _file(module).is_file() else b""
    return kept["icrm_source"]


def _file(module: str) -> Path:
    return Path(getattr(sys.modules[module], "__dict__", {}).get("__file__") or "")


def _is_framework(module: str) -> bool:
    return module.partition(".")[0] in {*sys.stdlib_module_names, "torch", "torchvision", "wilds"}


def _is_library(module: str) -> bool:
    parts = _file(module).parts
    return (
        not parts or "site-packages" in parts or "dist-packages" in parts or _is_framework(module)
    )


def _shape(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(filter(None, map(_shape, node)))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    fields = (f"{k}={_shape(v)}" for k, v in ast.iter_fields(node) if v is not None and v != [])
    return f"{type(node).__name__}({','.join(fields)})"
