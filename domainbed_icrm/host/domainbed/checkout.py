"""A DomainBed checkout or fork: its seams and its own names."""

import ast
import contextlib
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.entries import Entry, LauncherEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.host.domainbed import catalogue
from domainbed_icrm.host.domainbed.source import PACKAGE, ParsedCode, takes
from domainbed_icrm.settings import Hparams

#: Why a module lacks the seam, or None if it has it.
Check = Callable[[ParsedCode, str], str | None]


def _algorithms(source: ParsedCode, module: str) -> str | None:
    for name in ("Algorithm", BASELINE):
        members = source.members(module, name)
        build, update = members.get("__init__"), members.get("update")
        if isinstance(build, ast.FunctionDef) and not takes(build.args, 5):
            return f"{name} is not built from (input_shape, num_classes, num_domains, hparams)"
        if isinstance(update, ast.FunctionDef) and not _takes_minibatches(update.args):
            return f"{name}.update takes ({ast.unparse(update.args)}), not a list of minibatches"
    return None if source.definitions(module) else "it defines nothing"


def _takes_minibatches(arguments: ast.arguments) -> bool:
    names = [argument.arg for argument in arguments.args]
    return takes(arguments, 2) or (takes(arguments, 3) and names[2].startswith(("unl", "uda")))


def _datasets(source: ParsedCode, module: str) -> str | None:
    if not source.definitions(module).keys() & {"DATASETS", "get_dataset_class"}:
        return "it has neither DATASETS nor get_dataset_class"
    builds = [source.members(module, n).get("__init__") for n in source.listed(module, "DATASETS")]
    fits = [takes(build.args, 4) for build in builds if isinstance(build, ast.FunctionDef)]
    return "no dataset is built from (root, test_envs, hparams)" if fits and not any(fits) else None


def _function(name: str, *parameters: str) -> Check:
    def check(source: ParsedCode, module: str) -> str | None:
        node = getattr(source.definitions(module).get(name), "node", None)
        fits = isinstance(node, ast.FunctionDef) and takes(node.args, len(parameters))
        return None if fits else f"it has no {name}({', '.join(parameters)})"

    return check


def _launchers(source: ParsedCode, module: str) -> str | None:
    return None if "REGISTRY" in source.definitions(module) else "it has no REGISTRY"


#: By module, within the package.
SEAMS: dict[str, Check] = {
    "algorithms": _algorithms,
    "datasets": _datasets,
    "hparams_registry": _function("default_hparams", "algorithm", "dataset"),
    "networks": _function("Featurizer", "input_shape", "hparams"),
    "command_launchers": _launchers,
}


#: True while we ask for the checkout's own values. One of its functions may call the other.
asking_host = ContextVar("asking_host", default=False)
#: kind -> its seam, and the list of names there
LISTS = {
    "algorithm": ("algorithms", "ALGORITHMS"),
    "dataset": ("datasets", "DATASETS"),
    "launcher": ("command_launchers", "REGISTRY"),
}
_QUOTED = r"""(?<=['"])[-\w+.:]+(?=['"])"""
_KEY = r"""\s*['"](\w+)['"]"""
_READ = rf"hparams\w*\[{_KEY}"
#: Ways to give a hyperparameter a value or a default, or to ask whether it is there.
_OWNED = (
    rf"_hparam\({_KEY}",
    rf"{_READ}\]\s*=[^=]",
    rf"hparams\w*\.(?:get|pop|setdefault)\({_KEY}",
    rf"{_KEY} (?:not )?in [\w.]*hparams",
)
#: Every look-up of a name asks for the checkout, so each search that finds one is kept.
_located: dict[tuple[str, ...], Path] = {}


def locate() -> "Checkout | None":
    """The package on `sys.path`, or else in the current folder, where `python -m` looks."""
    spec = getattr(sys.modules.get(PACKAGE), "__spec__", None)
    where = (os.getcwd(), *(spec.submodule_search_locations or [] if spec else sys.path))  # noqa: PTH109
    if where not in _located:
        on_path = getattr(spec or PathFinder.find_spec(PACKAGE), "submodule_search_locations", None)
        folders = [*map(Path, on_path or []), Path.cwd() / PACKAGE]
        if found := next((folder for folder in folders if any(folder.glob("*.py"))), None):
            _located[where] = found.parent.resolve()
    return _checkout(_located[where]) if where in _located else None


def find() -> "Checkout | None":
    """The checkout, if its algorithms or its datasets can be used. Any other is left alone."""
    found = locate()
    return found if found and (found.has("algorithms") or found.has("datasets")) else None


@cache
def _quoted(text: str) -> frozenset[str]:
    return frozenset(re.findall(_QUOTED, text))


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.source = ParsedCode(root)

    def has(self, seam: str) -> bool:
        return not self.why_missing(seam)

    @cache
    def why_missing(self, seam: str) -> str | None:
        module = f"{PACKAGE}.{seam}"
        if not self.source.path(module):
            return "there is no such module"
        try:
            return SEAMS[seam](self.source, module)
        except SyntaxError as error:  # To pass it over would run a stand-in in its place.
            raise UserError(f"{error.filename} does not parse: {error}") from error

    @cached_property
    def commit(self) -> str:
        if (self.root / ".git").exists():
            with contextlib.suppress(OSError):
                return self._git("rev-parse", "--verify", "HEAD").stdout[:7] or "unknown"
        return "unknown"

    @cached_property
    def edited(self) -> bool:
        """True if its Python files have uncommitted changes."""
        asking = ("diff", "--quiet", "HEAD", "--", "*.py")
        return self.commit != "unknown" and self._git(*asking).returncode == 1

    def _git(self, *words: str) -> "subprocess.CompletedProcess[str]":
        command = ["git", "--no-optional-locks", "-C", str(self.root), *words]
        return subprocess.run(command, capture_output=True, text=True)

    @cache
    def entries(self, kind: str) -> Mapping[str, Entry]:
        """Its "algorithm", "dataset" or "launcher" entries, found without importing torch."""
        return {name: self._entry(kind, name) for name in self._names(kind)}

    def default_sweep(self, kind: str) -> list[str]:
        return [name for name in self._listed(kind) if "Debug" not in name]

    def claims(self, kind: str, name: str) -> bool:
        """True if its own scripts may mean something of theirs by `name`, wherever they keep it."""
        seam = LISTS[kind][0]
        if name in self.entries(kind):
            return True
        if not self.has(seam):
            return name in self.source.mentions(r"\w+")
        # A class in another file, or a name that a registry or the script looks up.
        files = (self.source.path(f"{PACKAGE}.{module}") for module in (seam, "scripts.train"))
        is_quoted = any(name in _quoted(self.source.texts.get(file, "")) for file in files if file)
        return is_quoted or name in self.source.mentions(r"^[ \t]*class (\w+)")

    def quotes(self, word: str) -> bool:
        """True if its code holds `word` as a text."""
        return word in self.source.mentions(_QUOTED)

    def reads_context(self, algorithm: str) -> bool:
        predict = self.source.members(f"{PACKAGE}.algorithms", algorithm).get("predict")
        if not isinstance(predict, ast.FunctionDef):
            return False
        return any(a.arg == "context" for a in [*predict.args.args, *predict.args.kwonlyargs])

    def environment_names(self) -> dict[str, list[str]]:
        """Of each dataset whose source spells them out."""
        said = {n: self._literal("datasets", n, "ENVIRONMENTS") for n in self.entries("dataset")}
        return {n: list(map(str, own)) for n, own in said.items() if isinstance(own, list | tuple)}

    def script_words(self, script: str) -> set[str]:
        """The quoted words of a script and of what it imports, among them its flags."""
        return set(_quoted(self.source.text_around(f"{PACKAGE}.scripts.{script}")))

    def hparam_names(self) -> frozenset[str]:
        """Every hyperparameter that its code reads."""
        return self.own_hparams | self.source.mentions(_READ)

    @cached_property
    def own_hparams(self) -> frozenset[str]:
        """Those that it gives a meaning. One that its code merely reads may be ours."""
        names = [name for pattern in _OWNED for name in self.source.mentions(pattern)]
        for seam, pattern in (("hparams_registry", rf"[{{,]{_KEY}\s*:"), ("networks", _READ)):
            if self.has(seam):
                names += re.findall(pattern, self.source.text_around(f"{PACKAGE}.{seam}"))
        return frozenset(names)

    def module(self, name: str) -> ModuleType:
        """One of its own, imported."""
        if PACKAGE not in sys.modules and str(self.root) not in sys.path:
            sys.path.append(str(self.root))  # A console script does not search the current folder.
        try:
            if name == "datasets":
                from domainbed_icrm.host.wilds import skip_version_check

                skip_version_check()
            return importlib.import_module(f"{PACKAGE}.{name}")
        except Exception as error:  # Most often it was written for another version of a library.
            raise UserError(
                f"The checkout {self.root} fails to import {name}: {error!r}. Repair that, or use "
                f"only plugins' names, such as icrm:{BASELINE}."
            ) from error

    def hparams(self, algorithm: str, dataset: str, seed: int | None) -> Hparams:
        """Its defaults (`seed` None) or its random draw."""
        if not self.has("hparams_registry"):
            return {}
        module = self.module("hparams_registry")
        name, arguments = ("default_hparams", ()) if seed is None else ("random_hparams", (seed,))
        asking = asking_host.set(True)
        try:
            values = getattr(module, name)(algorithm, dataset, *arguments)
        finally:
            asking_host.reset(asking)
        # Its draws include numpy integers, which JSON rejects.
        return {key: v.item() if hasattr(v, "item") else v for key, v in values.items()}

    def opening_data(self) -> contextlib.AbstractContextManager[None]:
        from domainbed_icrm.host.wilds.compat import any_pandas

        return any_pandas()

    def _names(self, kind: str) -> list[str]:
        seam, listing = LISTS[kind]
        if kind == "launcher" or not self.has(seam):
            return self._listed(kind)
        # The host finds a class by its name, whether or not it is listed.
        defined = self.source.definitions(f"{PACKAGE}.{seam}")
        classes = [
            n for n, d in defined.items() if isinstance(d.node, ast.ClassDef) or n[0].isupper()
        ]
        return list(dict.fromkeys([*self._listed(kind), *(n for n in classes if n != listing)]))

    def _listed(self, kind: str) -> list[str]:
        seam, listing = LISTS[kind]
        return self.source.listed(f"{PACKAGE}.{seam}", listing) if self.has(seam) else []

    def _literal(self, seam: str, name: str, attribute: str) -> Any:
        """A class's attribute, its own or inherited. None if it is absent or computed."""
        line = self.source.members(f"{PACKAGE}.{seam}", name).get(attribute)
        with contextlib.suppress(ValueError, TypeError):
            return ast.literal_eval(getattr(line, "value", "None"))

    def _entry(self, kind: str, name: str) -> Entry:
        if kind == "algorithm":
            return catalogue.algorithm_entry(name, self._literal("algorithms", name, "any_envs"))
        if kind == "dataset":
            return catalogue.dataset_entry(name)

        def launch(commands: list[str]) -> None:
            self.module("command_launchers").REGISTRY[name](commands)

        return LauncherEntry(name, launch, waits=name in ("local", "multi_gpu"))


_checkout = cache(Checkout)


@hookimpl
def domainbed_check_hparams(algorithm: str) -> None:
    found = locate()
    cause = found and found.why_missing("algorithms")
    if found and cause and found.claims("algorithm", algorithm):
        notices.note(
            f"This {algorithm} is a plugin's, not that of {found.root}, whose domainbed.algorithms "
            f"is not recognised: {cause}."
        )


@hookimpl
def domainbed_unused_hparams(hparams: Hparams) -> dict[str, str]:
    if hparams["backbone"] != "host":
        cause = f'it is for DomainBed\'s own network, and "backbone" is {hparams["backbone"]!r}'
        return dict.fromkeys(("resnet18", "resnet50_augmix", "vit", "dinov2"), f"{cause}; set that")
    unused = {"weights": "DomainBed's own network has no choice of weights"}
    if hparams.get("resnet18") and hparams.get("resnet50_augmix"):
        unused["resnet18"] = 'resnet50_augmix overrides it; set "backbone" to "resnet18"'
    return unused
