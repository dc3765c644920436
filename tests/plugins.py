"""Plugins for one test, and what is registered, from which tests draw their cases."""

import contextlib
import importlib
import types

from domainbed_icrm import registry
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.hooks import hookimpl
from tests.helpers import ROOT


def registered(kind):
    return [entry.name for _, entry in registry.owned_entries(kind)]


#: These take no gradient steps, and have tests of their own.
STEPLESS = ("CLIP_ZeroShot", "Constant", "LinearModel", "CentredLinear", "BoostedTrees")
ALGORITHMS = [name for name in registered("algorithm") if name not in STEPLESS]
#: One base of each sort, under each wrapper.
WRAPPED = [base + w.suffix for w in registry.wrappers() for base in ("IRM", "VREx", "ICRM")]


@contextlib.contextmanager
def plugged_in(plugin):
    registry.plugins().register(plugin)
    try:
        yield
    finally:
        registry.plugins().unregister(plugin)


def offering(**entries):
    """A plugin, as in `offering(scenarios=[ScenarioEntry(...)])`."""

    def hook(found):
        return hookimpl(lambda: found)

    hooks = {f"domainbed_{kinds}": hook(found) for kinds, found in entries.items()}
    plugin = types.ModuleType(f"plugin {id(hooks)} {entries}")
    vars(plugin).update(hooks)
    return plugged_in(plugin)


def example(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / name)
    return plugged_in(importlib.import_module(f"{name}.plugin"))


class Centre(Adapter):
    """Subtracts the mean of what it has observed."""

    def reset(self):
        super().reset()
        self.mean = 0

    def observe(self, x):
        self.mean = x.mean(0)

    def predict(self, x):
        return super().predict(x - self.mean)
