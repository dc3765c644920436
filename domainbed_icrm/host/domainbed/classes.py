"""Loading the host's algorithms, datasets, featurizer and hyperparameters for a routed job."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from domainbed_icrm.catalogue.hparam_owners import for_checkout
from domainbed_icrm.catalogue.registry import NO_HOST
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.domainbed import checkout, patches
from domainbed_icrm.settings import Hparams


def host_module(name: str) -> ModuleType:
    found = checkout.find()
    if found is None:
        raise UserError(NO_HOST)
    module = found.module(name)
    if (networks := sys.modules.get("domainbed.networks")) and found.has("networks"):
        patches.add_backbones(networks)  # The start-up hook may be off.
    return module


class _Lookup:
    def __init__(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return self._load(name)


def _algorithm(name: str) -> Any:
    from domainbed_icrm.host.domainbed.repairs import repaired

    host_class = repaired(_class("algorithms", name))
    return patches.converting(host_class, for_checkout) if patches.has_contest() else host_class


def _class(module: str, name: str) -> Any:
    loaded = host_module(module)
    if name in vars(loaded):
        return vars(loaded)[name]
    try:  # A fork may keep its classes in a registry of its own.
        return getattr(loaded, f"get_{module[:-1]}_class")(name)
    except (AttributeError, LookupError, NotImplementedError, ValueError):
        raise UserError(f"{loaded.__file__} lists {name}, but has no such class.") from None


algorithms = _Lookup(_algorithm)
datasets = _Lookup(lambda name: _class("datasets", name))


def host_backbone(input_shape: tuple[int, ...], hparams: Hparams) -> Any:
    found = checkout.find()
    if found is None or not found.has("networks"):
        cause = f"{found.root} has no networks.Featurizer." if found else NO_HOST
        raise UserError(f'The backbone "host" is DomainBed\'s. {cause} Or choose another backbone.')
    view = for_checkout(hparams | {"backbone": "host"})
    return host_module("networks").Featurizer(input_shape, view)


def preload() -> None:
    host_module("algorithms")
    host_module("datasets")
