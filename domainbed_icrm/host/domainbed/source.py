"""A checkout's code, read and never run: importing it would load torch, and may fail."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import NamedTuple

PACKAGE = "domainbed"


class Definition(NamedTuple):
    module: str
    node: ast.stmt


class ParsedCode:
    """Modules go by their full names. A missing one is empty; a broken one raises SyntaxError."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._definitions: dict[str, dict[str, Definition]] = {}

    def path(self, module: str) -> Path | None:
        stem = self.root.joinpath(*module.split("."))
        return next((p for p in (stem / "__init__.py", Path(f"{stem}.py")) if p.is_file()), None)

    @cache
    def tree(self, module: str) -> ast.Module:
        path = self.path(module)
        with warnings.catch_warnings():  # Python gives them when it imports the module.
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes() if path else b"", str(path))

    @cached_property
    def texts(self) -> dict[Path, str]:
        """Each readable file of the package, its tests aside."""
        package = self.root / PACKAGE
        paths = [path for path in sorted(package.rglob("*.py")) if path.is_file()]
        code = [p for p in paths if p.relative_to(package).parts[0] not in ("test", "tests")]
        return {path: text for path in code if (text := _text(path))}

    def text_around(self, module: str) -> str:
        """The module's text, and that of the checkout's modules which it imports."""
        names = [module]
        for node in ast.walk(self.tree(module)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                origin = self._origin(module, node)
                names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
        return "\n".join(_text(path) for path in map(self.path, dict.fromkeys(names)) if path)

    @cache
    def mentions(self, pattern: str) -> frozenset[str]:
        return frozenset().union(*(re.findall(pattern, t, re.M) for t in self.texts.values()))

    def definitions(self, module: str) -> dict[str, Definition]:
        """What the module defines, or imports from elsewhere in the checkout."""
        if module not in self._definitions:
            statements = list(top_level(self.tree(module).body))
            found = self._definitions[module] = {}  # Stored first, since imports may be circular.
            for node in statements:
                if isinstance(node, ast.ImportFrom):
                    found |= self._imported(module, node)
                else:
                    found |= dict.fromkeys(_bound_by(node), Definition(module, node))
        return self._definitions[module]

    def listed(self, module: str, variable: str) -> list[str]:
        """The texts that go into a list, or the keys of a dict, in however many statements."""
        defined = self.definitions(module).get(variable)
        modules = dict.fromkeys([defined.module, module] if defined else [])
        statements = [node for name in modules for node in top_level(self.tree(name).body)]
        adds = re.compile(rf"{variable}\s*([:=[]|\+=|\.(append|extend|insert|update)\()")
        simple = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr
        adding = [n for n in statements if isinstance(n, simple) and adds.match(ast.unparse(n))]
        return list(dict.fromkeys(text for node in adding for text in _texts_in(node)))

    def members(self, module: str, name: str) -> dict[str, ast.stmt]:
        """What a class's body defines, with what it inherits from classes in the checkout."""
        members: dict[str, ast.stmt] = {}
        queue, seen = [(module, name)], set()
        while queue:
            module, name = queue.pop(0)
            found = self.definitions(module).get(name)
            if found and isinstance(found.node, ast.ClassDef) and found not in seen:
                seen.add(found)
                members = {n: line for line in found.node.body for n in _bound_by(line)} | members
                queue += [(found.module, ast.unparse(base)) for base in found.node.bases]
        return members

    def _imported(self, module: str, node: ast.ImportFrom) -> dict[str, Definition]:
        origin = self._origin(module, node)
        try:
            there = self.definitions(origin)
        except SyntaxError:  # The import may be one that is allowed to fail.
            return {}
        if node.names[0].name != "*":
            return {a.asname or a.name: there[a.name] for a in node.names if a.name in there}
        public = self.listed(origin, "__all__") or [n for n in there if not n.startswith("_")]
        return {name: there[name] for name in public if name in there}

    def _origin(self, module: str, node: ast.ImportFrom) -> str:
        path = self.path(module)
        package = module if path and path.stem == "__init__" else module.rpartition(".")[0]
        try:
            return resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return "nowhere"


def top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that run on import, including those under `if`, `try` and `with`."""
    for node in body:
        yield node
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            for part in [*getattr(node, "handlers", []), node]:
                for block in ("body", "orelse", "finalbody"):
                    yield from top_level(getattr(part, block, []))


def takes(arguments: ast.arguments, count: int) -> bool:
    """True if a call with `count` positional arguments fits."""
    named = len(arguments.posonlyargs) + len(arguments.args)
    return named - len(arguments.defaults) <= count and (count <= named or bool(arguments.vararg))


def _text(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Python could not import it either.
        return ""


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else []
    targets = node.targets if isinstance(node, ast.Assign) else targets  # type: ignore[assignment]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _texts_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not isinstance(node, ast.comprehension):  # Its texts are usually what it leaves out.
        for child in node.keys if isinstance(node, ast.Dict) else ast.iter_child_nodes(node):
            yield from _texts_in(child) if child else ()
