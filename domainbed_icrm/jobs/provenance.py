"""What a job's records say beyond the scores: what it consumed, and which code it ran."""

import ast
import hashlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from domainbed_icrm import registry
from domainbed_icrm.core.records import Budget, Origin, Record
from domainbed_icrm.methods.base import FittedAtOnce
from domainbed_icrm.registry.backbones import is_from_scratch, own_modules
from domainbed_icrm.registry.hparams import defaults_and_a_draw, kind_of_defaults
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.unused import classes_of, is_foreign, looked_up, unused_hparams

LIBRARIES = ("torch", "torchvision", "numpy", "transformers", "timm", "pillow")
#: The parts of this package that are a method's code.
_OURS = ("domainbed_icrm.methods", "domainbed_icrm.adapt", "domainbed_icrm.networks")


def provenance_of(training: Training) -> Record:
    return {
        "host": getattr(registry.host(), "commit", None),
        "budget": budget_of(training),
        "origin": origin_of(training),
        "unused_hparams": sorted(unused_hparams(training)),
    }


def budget_of(training: Training) -> Budget:
    network = training.algorithm if training.backbone is None else training.backbone
    learns = training.method.trains and any(p.requires_grad for p in network.parameters())
    budget: Budget = {
        "examples_per_step": training.examples_per_step,
        "steps": training.hparams["steps"],
        "backbone": _backbone_name(training),
        "frozen_bn": training.has_frozen_bn,
        "frozen_backbone": hasattr(network, "over_frozen_encoder") or not learns,
        "augmentation": training.is_augmented,
    }
    if isinstance(training.method, FittedAtOnce):
        budget["at_once"] = True
    return budget


def _backbone_name(training: Training) -> str:
    settings = training.settings
    if training.backbone is None:
        return "its own" if training.method.trains else settings.backbone
    name = str(training.backbone.backbone_name)
    if settings.weights == "pretrained" or is_from_scratch(name):
        return name
    return f"{name} (weights: {settings.weights})"


def origin_of(training: Training) -> Origin:
    """Digests of the files that define the method, the backbone and the dataset."""
    defined = [*classes_of(training), *_backbone_and_dataset(training)]
    modules = {item.__module__ for item in defined}
    packages = {name.partition(".")[0] for name in modules if is_foreign(name)}
    foreign = _with_imports(modules, lambda n: n.partition(".")[0] in packages or _is_local(n))
    foreign += [
        _bytecode(i) for i in defined if is_foreign(i.__module__) and not _source(i.__module__)
    ]
    defaults = _defaults(training, registry.SHARED | looked_up("\n".join(foreign)))
    return {
        "code": _digest([*sorted(foreign), repr(defaults)]),
        "own_code": _digest(sorted(_with_imports(modules, lambda name: name.startswith(_OURS)))),
        "host_edited": getattr(registry.host(), "edited", False),
        "libraries": _libraries(),
    }


def remember_sources() -> None:
    """Before forking jobs: they run what is loaded now, whatever happens to the files."""
    for name in list(sys.modules):
        if name.startswith(_OURS) or _is_local(name):
            _source(name)


def _backbone_and_dataset(training: Training) -> list[Any]:
    name = training.settings.backbone
    dataset = getattr(training.experiment.source, "entry", None)
    entries = [registry.plugin_entry("backbone", name), dataset]
    found = [entry.load() for entry in entries if entry]
    if name == "host":
        found.append(getattr(sys.modules.get("domainbed.networks"), "Featurizer", object))
    elif (module := own_modules.get(name)) is not None:
        kinds = [module] if isinstance(module, type) else map(type, module.modules())
        found += [kind for kind in kinds if not _is_installed(kind.__module__)]
    with_bases = (base for item in found for base in getattr(item, "__mro__", [item]))
    return [item for item in dict.fromkeys(with_bases) if hasattr(item, "__qualname__")]


def _with_imports(names: Iterable[str], counts: Callable[[str], bool]) -> list[str]:
    """The source of each module that `counts`, among these and all that they import."""
    sources: dict[str, str] = {}
    queue = list(names)
    while queue:
        name = queue.pop()
        if name not in sources and counts(name):
            sources[name] = _source(name)
            package = getattr(sys.modules.get(name), "__package__", None)
            queue += _imported(sources[name], package or name.rpartition(".")[0])
    return list(filter(None, sources.values()))


@cache
def _imported(source: str, package: str) -> list[str]:
    names: list[str] = []
    # The file may be in the middle of an edit, or reach above its package.
    with suppress(SyntaxError, ValueError, ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return names


def _file(name: str) -> str:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""


def _is_installed(name: str) -> bool:
    return bool(re.search("(site|dist)-packages", _file(name)))


def _is_local(name: str) -> bool:
    """True for a loaded module of a project of one's own."""
    return bool(_file(name)) and is_foreign(name) and not _is_installed(name)


def _source(name: str) -> str:
    """As first read since the module was loaded; or from its package's folder, if it is not."""
    module = getattr(sys.modules.get(name), "__dict__", {})
    kept = getattr(module.get("__spec__"), "__dict__", {})  # A reload brings a new spec.
    if "icrm_source" not in kept:
        top, *parts = name.split(".")
        folders = getattr(sys.modules.get(top), "__path__", []) if parts else []
        paths = [Path(_file(name)), *(Path(f, *parts).with_suffix(".py") for f in folders)]
        texts = (path.read_text("utf-8", "replace") for path in paths if path.is_file())
        kept["icrm_source"] = next(texts, "")
    return kept["icrm_source"]


def _bytecode(item: Any) -> str:
    """A notebook's class has no file, so its functions' instructions and constants stand for it."""
    found = []
    for function in filter(inspect.isfunction, [item, *vars(item).values()]):
        code = function.__code__
        constants = [c for c in code.co_consts if isinstance(c, int | float | str | tuple)]
        found.append((code.co_code, code.co_names, constants))
    return repr(found)


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:7]


def _defaults(training: Training, names: Collection[str]) -> list[tuple[str, str]]:
    """An edit to a default or a search range changes the method, wherever it was made."""
    experiment = training.experiment
    chosen = kind_of_defaults(training.hparams) | experiment.chosen
    return [
        (name, f"{value:.6g}" if isinstance(value, float) else repr(value))
        for draw in defaults_and_a_draw(experiment.method, experiment.source, chosen)
        for name, value in sorted(registry.for_checkout(draw).items())
        if name in names
    ]


@cache
def _libraries() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # Such as pillow-simd in place of pillow.
            found[name] = version(name).partition("+")[0]
    return found
