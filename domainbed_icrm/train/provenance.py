"""Which code and libraries a job runs, and which of its hyperparameters that code ignores."""

from __future__ import annotations

import ast
import hashlib
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from domainbed_icrm.core import hparams as hyperparameters
from domainbed_icrm.core import registry
from domainbed_icrm.core.backbones import own_modules
from domainbed_icrm.core.hparams import defaults_and_a_draw, kind_of_defaults
from domainbed_icrm.core.presets import OF_A_FILE
from domainbed_icrm.core.records import Budget, Origin
from domainbed_icrm.core.registry import HOSTS, SHARED, for_checkout
from domainbed_icrm.settings import Hparams, JobSettings

if TYPE_CHECKING:
    from domainbed_icrm.train.experiment import Experiment

LIBRARIES = ("torch", "torchvision", "numpy", "transformers", "timm", "pillow")
#: The parts of this package that are a method's code.
_OURS = ("domainbed_icrm.methods", "domainbed_icrm.adapt", "domainbed_icrm.networks")
_FRAMEWORKS = {*sys.stdlib_module_names, "torch", "torchvision", "wilds", "domainbed_icrm"}
#: Every job declares these, but only some backbones and datasets read them.
_IF_READ = {"weights", "feature_dropout", "input_noise", "train_holdout", "freeze_backbone"}
_IF_READ |= {*OF_A_FILE, "max_tokens"}
_READ_BY_THE_LOOP = {"batch_size", "class_balanced"}

Code = list[ast.AST]


def origin_of(
    experiment: Experiment, hparams: Hparams, algorithm: Any, helpers: Sequence[object]
) -> Origin:
    backbone, host = JobSettings(hparams).backbone, registry.host()
    entries = [
        registry.plugin_entry("backbone", backbone),
        getattr(experiment.source, "entry", None),
    ]
    roots = [*_classes_of(algorithm, helpers), *(entry.load() for entry in entries if entry)]
    if backbone == "host":
        roots.append(getattr(sys.modules.get("domainbed.networks"), "Featurizer", object))
    elif module := own_modules.get(backbone):
        kinds = [module] if isinstance(module, type) else map(type, module.modules())
        roots += [kind for kind in kinds if not _is_installed(kind.__module__)]
    # Every method of DomainBed's names its featurizer, which runs only as the backbone "host".
    foreign = _foreign_code(roots, skipped=set() if backbone == "host" else {"Featurizer"})
    ours = _with_imports({i.__module__ for i in _defined(roots)}, lambda n: n.startswith(_OURS))
    return {
        "code": _digest(foreign, _defaults(experiment, hparams, SHARED | _quoted(foreign))),
        "own_code": _digest(node for source in ours.values() for node in _parsed(source)),
        "host_edited": bool(host and host.edited),
        "libraries": _libraries(),
    }


def remember_sources() -> None:
    """Before forking jobs: they run what is loaded now, whatever happens to the files."""
    for name in [name for name in list(sys.modules) if name.startswith(_OURS) or _is_local(name)]:
        _source(name)


def _classes_of(algorithm: Any, helpers: Sequence[object]) -> list[Any]:
    """The algorithm's class, that of any which it wraps, and those of its trainer and feed."""
    kinds = [type(part) for part in algorithm.modules() if callable(getattr(part, "update", None))]
    # A class that was made at run time has no source that names its parts.
    kinds += [value for kind in kinds for value in vars(kind).values() if isinstance(value, type)]
    return [*kinds, *map(type, helpers)]


def _defined(roots: Iterable[Any]) -> list[Any]:
    found = (item for root in roots for item in getattr(root, "__mro__", [root]))
    return [item for item in dict.fromkeys(found) if hasattr(item, "__qualname__")]


def _foreign_code(roots: Iterable[Any], skipped: set[str]) -> Code:
    """From the files that define `roots`, and their project's files that they import.

    One file holds all of DomainBed's methods, so a statement counts only if `roots` lead to it.
    """
    own = [i for i in _defined(roots) if i.__module__.partition(".")[0] not in _FRAMEWORKS]
    homes = {item.__module__ for item in own}
    packages = {name.partition(".")[0] for name in homes}
    files = _with_imports(homes, lambda name: name.partition(".")[0] in packages or _is_local(name))
    modules = {name.rpartition(".")[2] for name in files}
    rest = {node: _defines(node) for source in files.values() for node in _parsed(source)}
    wanted = {item.__qualname__.partition(".")[0] for item in own}
    found: Code = [_bytecode(item) for item in own if not files.get(item.__module__)]
    while new := [node for node, names in rest.items() if names & wanted]:
        for node in new:
            del rest[node]
            found += [] if isinstance(node, ast.ImportFrom) else [node]
            wanted |= set(_names_in(node, modules, wanted)) - skipped
    return found


def _with_imports(names: set[str], counts: Callable[[str], bool]) -> dict[str, bytes]:
    """The source of each module that `counts`, among these and all that they import."""
    files: dict[str, bytes] = {}
    queue = sorted(names)
    while queue:
        if (name := queue.pop()) in files or not counts(name):
            continue
        files[name] = _source(name)
        package = getattr(sys.modules.get(name), "__package__", None) or name.rpartition(".")[0]
        for node in _imports(files[name]):
            if isinstance(node, ast.Import):
                queue += [alias.name for alias in node.names]
            elif node.level <= package.count(".") + bool(package):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                queue += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return {name: source for name, source in files.items() if source}


def _file(name: str) -> str:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""


def _is_installed(name: str) -> bool:
    return bool(re.search("(site|dist)-packages", _file(name)))


def _is_local(name: str) -> bool:
    """True for a loaded module of a project of one's own."""
    return (
        bool(_file(name)) and name.partition(".")[0] not in _FRAMEWORKS and not _is_installed(name)
    )


def _source(name: str) -> bytes:
    """As first read since the module was loaded; or from its package's folder, if it is not."""
    module = getattr(sys.modules.get(name), "__dict__", {})
    kept = getattr(module.get("__spec__"), "__dict__", {})  # A reload brings a new spec.
    if "icrm_source" not in kept:
        top, *parts = name.split(".")
        folders = getattr(sys.modules.get(top), "__path__", []) if parts else []
        paths = [
            Path(_file(name)),
            *(Path(f, *parts).with_suffix(".py") for f in folders),
        ]
        kept["icrm_source"] = next((p.read_bytes() for p in paths if p.is_file()), b"")
    return kept["icrm_source"]


@cache
def _parsed(source: bytes) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source).body
    except (SyntaxError, ValueError):  # It is being edited.
        return []


@cache
def _imports(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    nodes = (node for statement in _parsed(source) for node in ast.walk(statement))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


@cache
def _defines(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return {node.name}
    if isinstance(node, ast.ImportFrom):
        return {alias.asname for alias in node.names if alias.asname}
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
        return set()
    parts = list(ast.walk(node))
    stored = (p for p in parts if isinstance(getattr(p, "ctx", None), ast.Store))  # `ERM.update =`
    names = {re.split(r"[.\[]", ast.unparse(part))[0] for part in stored}
    return names | {p.name for p in parts if isinstance(p, ast.ClassDef | ast.FunctionDef)}


def _names_in(statement: ast.stmt, modules: set[str], wanted: set[str]) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.alias) and node.asname in {None, *wanted}:
            yield node.name
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] in modules:
            yield node.attr


def _bytecode(item: Any) -> ast.AST:
    """A notebook's class has no file, so its functions' instructions and constants stand for it."""

    def constants(value: Any) -> list[Any]:
        if not isinstance(code := getattr(value, "__code__", value), CodeType):
            return [value] if isinstance(value, int | float | str | tuple) else []
        return [code.co_code, *code.co_names, *(c for k in code.co_consts for c in constants(k))]

    members = [item, *(v for k, v in vars(item).items() if k not in ("__doc__", "__firstlineno__"))]
    return ast.Tuple([ast.Constant(c) for member in members for c in constants(member)], ast.Load())


def _digest(code: Iterable[ast.AST], *more: object) -> str:
    """Blind to comments, docstrings, layout, position in the file and the Python version."""
    parts = [*sorted(map(_statement_shape, code)), *map(repr, more)]
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:7]


@cache
def _statement_shape(statement: ast.AST) -> str:
    return _shape(statement)


def _shape(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(filter(None, map(_shape, node)))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    fields = (f"{k}={_shape(v)}" for k, v in ast.iter_fields(node) if v is not None and v != [])
    return f"{type(node).__name__}({','.join(fields)})"


def _quoted(code: Code) -> set[str]:
    """The words that the code might look up among hyperparameters."""
    words = set()
    for node in (node for statement in code for node in ast.walk(statement)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
        elif isinstance(node, ast.Attribute) and re.search(
            r"(hp\w*|cfg|config|settings)$", ast.unparse(node.value)
        ):
            words.add(node.attr)
    return words


def _defaults(
    experiment: Experiment, hparams: Hparams, names: Collection[str]
) -> list[tuple[str, str]]:
    """An edit to a default or a search range changes the method, wherever it was made."""
    chosen = kind_of_defaults(hparams) | experiment.chosen
    draws = defaults_and_a_draw(experiment.method, experiment.source, chosen)
    return [
        (name, f"{value:.6g}" if isinstance(value, float) else repr(value))
        for draw in draws
        for name, value in sorted(for_checkout(draw).items())
        if name in names
    ]


@cache
def _libraries() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        try:
            found[name] = version(name).partition("+")[0]
        except PackageNotFoundError:  # Such as pillow-simd in place of pillow.
            continue
    return found


class Watched(dict[str, Any]):
    """Hyperparameters that note which of them are read, in their copies too."""

    def __init__(self, values: Mapping[str, Any] = {}, read: set[str] | None = None) -> None:
        super().__init__(values)
        self.read = set() if read is None else read

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def copy(self) -> Watched:
        return Watched(self, self.read)

    def __or__(self, other: Any) -> Any:
        return Watched({**self, **other}, self.read)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def unused_hparams(
    experiment: Experiment,
    hparams: Hparams,
    read: Collection[str],
    algorithm: Any,
    helpers: Sequence[object],
    budget: Budget,
) -> dict[str, str]:
    """The chosen values without effect, each with the reason. `read` is what building looked up."""
    method, source = experiment.method, experiment.source
    others = _foreign_code(_classes_of(algorithm, helpers), skipped={"Featurizer"})
    declared = hyperparameters.declared(method, source, JobSettings(hparams).preset)
    used = {*read, *_quoted(others), *_READ_BY_THE_LOOP}
    reasons = _overridden(experiment, budget)
    reasons |= hyperparameters.without_effect(method, source.name, hparams)
    unused = {}
    for key in experiment.chosen:
        name = registry.unmarked(key)
        ours = name != key or HOSTS + name not in hparams
        if ours and name in reasons:
            unused[key] = reasons[name]
        elif not (name in used or name in declared - _IF_READ or _is_composed(name, others)):
            unused[key] = "neither the method, its backbone nor the dataset reads it"
    return unused


def _overridden(experiment: Experiment, budget: Budget) -> dict[str, str]:
    chosen = experiment.chosen
    flags = [name for name in ("steps", "checkpoint_freq") if getattr(experiment, name)]
    reasons = {n: f"--{n} overrides it" for n in flags if chosen.get(n) != getattr(experiment, n)}
    if budget["frozen_bn"] is None:
        reasons["freeze_bn"] = "the backbone has no BatchNorm"
    elif chosen.get("freeze_bn", budget["frozen_bn"]) != budget["frozen_bn"]:
        state = "frozen" if budget["frozen_bn"] else "live"
        reasons["freeze_bn"] = f"the backbone's BatchNorm is {state} whatever it says"
    if chosen.get("data_augmentation") and not budget["augmentation"]:
        reasons["data_augmentation"] = "the dataset has no augmentation"
    if (chosen.get("examples_per_pass") or 0) >= budget["examples_per_step"]:
        reasons["examples_per_pass"] = "a step has no more examples than that"
    if budget["backbone"] == "its own":
        reasons["backbone"] = "the method builds a network of its own"
    rest = {name: value for name, value in chosen.items() if name != "preset"}
    if chosen.get("preset") not in (None, hyperparameters.usual_preset(experiment.source, rest)):
        given, usual = (
            [
                v | {"preset": ""}
                for v in defaults_and_a_draw(experiment.method, experiment.source, values)
            ]
            for values in (chosen, rest)
        )
        if given == usual:
            reasons["preset"] = "it gives the same values as the default one"
    return reasons


def _is_composed(name: str, code: Code) -> bool:
    """True if a look-up such as `hparams[f"{prefix}_lambda"]` could mean it."""
    for node in (node for statement in code for node in ast.walk(statement)):
        if isinstance(node, ast.Subscript) and "hparams" in ast.unparse(node.value):
            texts = [n.value for n in ast.walk(node.slice) if isinstance(n, ast.Constant)]
            pattern = ".*".join(re.escape(text) for text in texts if isinstance(text, str))
            if not isinstance(node.slice, ast.Constant) and re.search(pattern, name):
                return True
    return False


UNUSED = "The hyperparameter {} is not used by"


def unused_sentence(name: str, reason: str, where: str) -> str:
    return f"{UNUSED.format(name)} {where}, so it has no effect: {reason}."
