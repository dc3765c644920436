"""Look-up of algorithms, datasets, backbones and launchers, across plugins and the host."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Literal, cast

import pluggy

from domainbed_icrm import hooks
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.hooks import AlgorithmEntry, DatasetEntry, Entry, Host, LauncherEntry

Kind = Literal["algorithm", "dataset", "launcher", "backbone"]

DISTRIBUTION = "domainbed-icrm"
NO_HOST = (
    "No DomainBed checkout was found; to use its names, run from the checkout "
    "or put it on PYTHONPATH."
)
# Each hook's answers override those of the plugins before it.
_BUILT_IN_ORDER = ("icrm-presets", "icrm-datasets", "icrm-algorithms")

_owners: dict[str, str] = {}


@cache
def plugins() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    found = [(p.dist.name if p.dist else p.name, p) for p in entry_points(group=hooks.GROUP)]
    if not any(owner == DISTRIBUTION for owner, _ in found):
        raise UserError(f"{DISTRIBUTION} is importable but not installed. Run: pip install .")
    rank = {name: position for position, name in enumerate(_BUILT_IN_ORDER)}
    found.sort(key=lambda f: (f[0] != DISTRIBUTION, rank.get(f[1].name, len(rank)), f[0]))
    for owner, point in found:
        name = f"{owner}:{point.name}"
        try:
            manager.register(point.load(), name)
        except Exception as error:
            raise UserError(
                f"The plugin {owner} ({point.value}) failed to load: {error!r}. "
                "Repair or uninstall it."
            ) from error
        _owners[name] = owner
    return manager


def host() -> Host | None:
    return cast(Host | None, plugins().hook.domainbed_host())


def owned_entries(kind: Kind) -> list[tuple[str, Entry]]:
    """Every plugin entry of a kind, with the distribution that brought it."""
    return [
        (_owners.get(hook.plugin_name, hook.plugin_name), entry)
        for hook in getattr(plugins().hook, f"domainbed_{kind}s").get_hookimpls()
        for entry in cast(list[Entry], hook.function() or [])
    ]


def host_entries(kind: Kind) -> Mapping[str, Entry]:
    checkout = host()
    return checkout.entries(kind) if checkout and kind != "backbone" else {}


def plugin_entry(kind: Kind, name: str) -> Entry | None:
    """The entry that a plugin gives under `name`, unless it only stands in for the host's."""
    claims = [(o, e) for o, e in owned_entries(kind) if name == e.name or name in e.aliases]
    owners = [owner for owner, _ in claims]
    if (checkout := host()) and name in host_entries(kind):
        claims = [(owner, entry) for owner, entry in claims if not entry.stand_in]
        owners = [f"the DomainBed checkout {checkout.root}", *(owner for owner, _ in claims)]
    if len(owners) > 1:
        raise UserError(
            f"The {kind} name {name!r} is claimed by both {owners[0]} and {owners[1]}. "
            "Rename or remove one of them."
        )
    if claims:
        return claims[0][1]
    if kind == "algorithm" and not owners:
        return cast(Entry | None, plugins().hook.domainbed_derived_algorithm(name=name))
    return None


def names(kind: Kind) -> list[str]:
    return list(dict.fromkeys([*host_entries(kind), *(e.name for _, e in owned_entries(kind))]))


def find(kind: Kind, name: str) -> Entry:
    if entry := plugin_entry(kind, name) or host_entries(kind).get(name):
        return entry
    hint = "`domainbed-icrm list` shows all names." if host() else NO_HOST
    raise UserError(f"Unknown {kind} {name!r}.{nearest(name, names(kind))} {hint}")


def algorithm(name: str) -> AlgorithmEntry:
    return cast(AlgorithmEntry, find("algorithm", name))


def dataset(name: str) -> DatasetEntry:
    return cast(DatasetEntry, find("dataset", name))


def launcher(name: str) -> LauncherEntry:
    return cast(LauncherEntry, find("launcher", name))
