"""A DomainBed checkout. Its names are read from its source, so that listing them needs no torch."""

import ast
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import AlgorithmEntry, DatasetEntry, Entry, Hparams, LauncherEntry

CLASSES = "domainbed_icrm.host.classes"
#: Read, and found to give no meaning to a minibatch's position. The others, and any that a fork
#: adds, get every environment at each step.
ANY_ENVS = frozenset(
    [
        "ERM",
        "ERMPlusPlus",
        "Fish",
        "IRM",
        "Mixup",
        "MLDG",
        "CORAL",
        "MMD",
        "SagNet",
        "ARM",
        "VREx",
        "RSC",
        "SD",
        "ANDMask",
        "SANDMask",
        "IGA",
        "SelfReg",
        "IB_ERM",
        "IB_IRM",
        "CAD",
        "CondCAD",
        "Transfer",
        "CausIRL_CORAL",
        "CausIRL_MMD",
        "EQRM",
        "RDM",
        "URM",
    ]
)
SMALL_IMAGES = ("Debug28", "RotatedMNIST", "ColoredMNIST")
_LISTS = {"algorithm": ("algorithms", "ALGORITHMS"), "dataset": ("datasets", "DATASETS")}


def find() -> "Checkout | None":
    """The checkout on `sys.path`, or else in the current folder, where `python -m` looks."""
    module = sys.modules.get("domainbed")
    spec = getattr(module, "__spec__", None) or PathFinder.find_spec("domainbed")
    folders = [*(spec.submodule_search_locations or [] if spec else []), Path.cwd() / "domainbed"]
    found = next((Path(f) for f in folders if (Path(f) / "algorithms.py").is_file()), None)
    return _checkout(found.resolve().parent) if found else None


@cache
def _checkout(root: Path) -> "Checkout":
    return Checkout(root)


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries: dict[str, Mapping[str, Entry]] = {}

    @cached_property
    def commit(self) -> str:
        if not (self.root / ".git").exists():
            return "unknown"
        try:
            command = ["git", "-C", str(self.root), "rev-parse", "HEAD"]
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)[:7]
        except (OSError, subprocess.CalledProcessError):
            return "unknown"

    def entries(self, kind: str) -> Mapping[str, Entry]:
        if kind not in self._entries:
            self._entries[kind] = {name: self._entry(kind, name) for name in self._names(kind)}
        return self._entries[kind]

    def default_sweep(self, kind: str) -> list[str]:
        return [name for name in self._listed(*_LISTS[kind]) if "Debug" not in name]

    def hparam_names(self) -> frozenset[str]:
        return self._hparam_names

    @cached_property
    def _hparam_names(self) -> frozenset[str]:
        declared = re.findall(r"""_hparam\(\s*['"](\w+)""", self._source("hparams_registry"))
        code = "".join(
            map(self._source, ("algorithms", "networks", "datasets", "hparams_registry"))
        )
        return frozenset([*declared, *re.findall(r"""hparams(?:\[|\.get\()['"](\w+)""", code)])

    def hparams(self, algorithm: str, dataset: str, seed: int | None) -> Hparams:
        from domainbed_icrm.host.classes import host_hparams

        return host_hparams(algorithm, dataset, seed)

    def _names(self, kind: str) -> list[str]:
        if kind == "launcher":
            return self._listed("command_launchers", "REGISTRY")
        module, listing = _LISTS[kind]
        # The host finds a class by its name, whether or not it is listed.
        tree = self._tree(module).body
        classes = [node.name for node in tree if isinstance(node, ast.ClassDef)]
        return list(dict.fromkeys([*self._listed(module, listing), *classes]))

    @staticmethod
    def _entry(kind: str, name: str) -> Entry:
        target = f"{CLASSES}:{kind}s.{name}" if name.isidentifier() else ""
        if kind == "algorithm":
            traits = {"any_envs": name in ANY_ENVS, "distributed": name == "ERM"}
            return AlgorithmEntry(name, target, from_host=True, **traits)  # type: ignore[arg-type]
        if kind == "dataset":
            small, debug = name in SMALL_IMAGES, name.startswith("Debug")
            return DatasetEntry(
                name, target, from_host=True, small_images=small, needs_data_dir=not debug
            )

        def launch(commands: list[str]) -> None:
            from domainbed_icrm.host.classes import host_module

            host_module("command_launchers").REGISTRY[name](commands)

        return LauncherEntry(name, launch, waits=name in ("local", "multi_gpu"))

    def _listed(self, module: str, variable: str) -> list[str]:
        """The texts in a top-level list, or the keys of a top-level dict."""
        for node in self._tree(module).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable:
                items = getattr(node.value, "elts", None) or getattr(node.value, "keys", [])
                return [str(item.value) for item in items if isinstance(item, ast.Constant)]
        return []

    def _tree(self, module: str) -> ast.Module:
        try:
            return ast.parse(self._source(module))
        except SyntaxError as error:
            raise UserError(f"{self.root}/domainbed/{module}.py does not parse: {error}") from error

    def _source(self, module: str) -> str:
        path = self.root / "domainbed" / f"{module}.py"
        return path.read_text(encoding="utf-8") if path.is_file() else ""
