"""Loading the host's algorithms, datasets, featurizer and hyperparameters for a routed job."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.host import checkout, patches, wilds_patch
from domainbed_icrm.hparam_owners import for_checkout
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
    except Exception as error:  # Most often it was written for another version of a library.
        raise UserError(
            f"The checkout {found.root} fails to import {name}: {error!r}. Repair that, or use "
            "only plugins' names, such as icrm:ERM."
        ) from error
    if (networks := sys.modules.get("domainbed.networks")) and found.has("networks"):
        patches.add_backbones(networks)  # The start-up hook may be off.
    return module


class _Lookup:
    def __init__(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return self._load(name)


def _algorithm(name: str) -> Any:
    from domainbed_icrm.host.repairs import repaired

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


def host_hparams(algorithm: str, dataset: str, seed: int | None) -> Hparams:
    registry = host_module("hparams_registry")
    name, arguments = ("default_hparams", ()) if seed is None else ("random_hparams", (seed,))
    asking = patches.asking_host.set(True)
    try:
        values = getattr(registry, name)(algorithm, dataset, *arguments)
    finally:
        patches.asking_host.reset(asking)
    # Its draws include numpy integers, which JSON rejects.
    return {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}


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
