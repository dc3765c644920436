"""Shows the plugins' entries inside the host's modules. No file of the checkout is touched."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from domainbed_icrm import hparams, registry
from domainbed_icrm.algorithms import MAP_SUFFIX, NOT_WRAPPABLE
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Entry, Hparams
from domainbed_icrm.registry import Kind

#: Off while one of the host's scripts runs by its path: the lists are its default sweep.
extend_lists = True


def _plugin_entries(kind: Kind) -> list[Entry]:
    found = (registry.plugin_entry(kind, entry.name) for _, entry in registry.owned_entries(kind))
    return [entry for entry in found if entry]


def _load(entry: Entry) -> Any:
    try:
        return entry.load()
    except (AttributeError, ImportError):
        # Its module may be the one that is importing the host, or may lack a dependency of its
        # own. Neither should break the host, so look again when it is used.
        return lambda *args, **kwargs: entry.load()(*args, **kwargs)


def _publish(module: ModuleType, entries: list[Entry], listing: str) -> None:
    """The host finds a class in its module's globals, so each becomes a real attribute."""
    for entry in entries:
        for name in (entry.name, *entry.aliases):
            setattr(module, name, _load(entry))
    if extend_lists and hasattr(module, listing):
        listed = getattr(module, listing)
        listed.extend(entry.name for entry in entries if entry.name not in listed)


def add_algorithms(module: ModuleType) -> None:
    _publish(module, _plugin_entries("algorithm"), "ALGORITHMS")
    bases = [name for name in registry.names("algorithm") if name not in NOT_WRAPPABLE]
    wrapped = [name + MAP_SUFFIX for name in bases if not name.endswith(MAP_SUFFIX)]
    for entry in filter(None, (registry.plugin_entry("algorithm", name) for name in wrapped)):
        setattr(module, entry.name, _load(entry))


def add_datasets(module: ModuleType) -> None:
    _publish(module, _plugin_entries("dataset"), "DATASETS")


def add_launchers(module: ModuleType) -> None:
    for entry in _plugin_entries("launcher"):
        module.REGISTRY[entry.name] = _load(entry)


def add_hparams(module: ModuleType) -> None:
    def with_plugins(original: Callable[..., Hparams]) -> Callable[..., Hparams]:
        @functools.wraps(original)
        def lookup(algorithm: str, dataset: str, *args: Any, **kwargs: Any) -> Hparams:
            ours = registry.plugin_entry("algorithm", algorithm)
            if not ours and not registry.plugin_entry("dataset", dataset):
                return original(algorithm, dataset, *args, **kwargs)
            return hparams.resolve(algorithm, dataset, None, *args, **kwargs)

        return lookup

    for name in ("default_hparams", "random_hparams"):
        if hasattr(module, name):
            setattr(module, name, with_plugins(getattr(module, name)))


def add_backbones(module: ModuleType) -> None:
    """Every algorithm of the host builds its backbone through `Featurizer`, at call time."""
    original = getattr(module, "Featurizer", None)
    if original is None or hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def featurizer(input_shape: tuple[int, ...], hparams: Hparams) -> Any:
        if "backbone" not in hparams:
            return original(input_shape, hparams)
        if hparams["backbone"] == "host":
            return _host_featurizer(original, input_shape, hparams)
        from domainbed_icrm.networks.backbone import build_backbone

        return build_backbone(input_shape, hparams)

    vars(module)["Featurizer"] = featurizer


def _host_featurizer(build: Any, input_shape: tuple[int, ...], hparams: Hparams) -> Any:
    remedy = 'Set "backbone" to another, such as "resnet18"; `domainbed-icrm list` shows them.'
    if hparams.get("weights", "pretrained") != "pretrained":
        raise UserError(f'DomainBed\'s own backbone has no choice of "weights". {remedy}')
    try:
        return build(input_shape, hparams)
    except NotImplementedError:
        raise UserError(f"DomainBed has no backbone for shape {input_shape}. {remedy}") from None
    except Exception as error:  # Most often its download, whose client has errors of its own.
        cause = " ".join(repr(error).split())[:300]
        raise UserError(f"DomainBed could not build its backbone: {cause} {remedy}") from error
