"""Loading the host's algorithms, datasets, featurizer and hyperparameters for a routed job."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.host import checkout, patches, wilds_patch
from domainbed_icrm.registry import NO_HOST


def host_module(name: str) -> ModuleType:
    found = checkout.find()
    if found is None:
        raise UserError(NO_HOST)
    if "domainbed" not in sys.modules and str(found.root) not in sys.path:
        sys.path.append(str(found.root))  # A console script does not search the current folder.
    try:
        if name == "datasets":
            wilds_patch.skip_version_check()
        module = importlib.import_module(f"domainbed.{name}")
    except ImportError as error:
        raise UserError(f"The checkout {found.root} fails to import {name}: {error}.") from error
    if networks := sys.modules.get("domainbed.networks"):
        patches.add_backbones(networks)  # The start-up hook may be off.
    return module


class _Lookup:
    def __init__(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return self._load(name)


def _algorithm(name: str) -> Any:
    from domainbed_icrm.host.repairs import repaired

    return repaired(getattr(host_module("algorithms"), name))


algorithms = _Lookup(_algorithm)
datasets = _Lookup(lambda name: getattr(host_module("datasets"), name))


def host_hparams(algorithm: str, dataset: str, seed: int | None) -> Hparams:
    registry = host_module("hparams_registry")
    name, arguments = ("default_hparams", ()) if seed is None else ("random_hparams", (seed,))
    function = getattr(registry, name)
    values = getattr(function, "__wrapped__", function)(algorithm, dataset, *arguments)
    # Its draws include numpy integers, which JSON rejects.
    return {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}


def host_backbone(input_shape: tuple[int, ...], hparams: Hparams) -> Any:
    if checkout.find() is None:
        raise UserError(
            f'The backbone "host" is DomainBed\'s. {NO_HOST} Or choose another backbone.'
        )
    return host_module("networks").Featurizer(input_shape, hparams)


def preload() -> None:
    host_module("algorithms")
    host_module("datasets")
