"""Look-up of every kind of entry across plugins and the host, and whose a shared name is."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import pluggy

from domainbed_icrm import hooks, notices
from domainbed_icrm.entries import AlgorithmEntry, DatasetEntry, Entry, MetricEntry, WrapperEntry
from domainbed_icrm.errors import UserError, nearest, one_line
from domainbed_icrm.settings import Hparams

if TYPE_CHECKING:
    from domainbed_icrm.host.domainbed.checkout import Checkout

Kind = Literal[
    "algorithm",
    "wrapper",
    "adapter",
    "dataset",
    "backbone",
    "scenario",
    "metric",
    "transform",
    "feed",
    "trainer",
    "launcher",
]

Algorithm = str | AlgorithmEntry

DISTRIBUTION = "domainbed-icrm"
#: Before a name, it means this package's, whoever else has that name.
PREFIX = "icrm:"
NO_HOST = (
    "No DomainBed checkout was recognised; to use its names, run from the checkout "
    "or put it on PYTHONPATH."
)

#: This package's own plugins. The one that reads a checkout is loaded only where there is one.
BUILT_IN = ("algorithms", "registry.backbones", "registry.catalogue")
HOST_PLUGIN = "host.domainbed.checkout"
#: This module has an algorithm's class for each adapter.
ADAPTED = "domainbed_icrm.adapt.episodic"

#: distribution -> why it is left out
broken: dict[str, str] = {}


class Claim(NamedTuple):
    #: The distribution that brought the entry.
    owner: str
    entry: Entry


def built_in(name: str) -> str:
    """The spelling that means this package's entry or hyperparameter, whoever else has the name."""
    return PREFIX + name


def is_marked(name: str) -> bool:
    """True if the name is spelt as `built_in` spells it."""
    return name.startswith(PREFIX)


def unmarked(name: str) -> str:
    return name.removeprefix(PREFIX)


@cache
def plugins() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    # Each hook's answers override those of the plugins before it.
    for module in BUILT_IN:
        _register_built_in(manager, module)
    found = [(p.dist.name if p.dist else p.name, p) for p in entry_points(group=hooks.GROUP)]
    for owner, point in sorted(found, key=lambda pair: pair[0]):
        if owner == DISTRIBUTION:  # An editable clone keeps those of the release that installed it.
            continue
        name = f"{owner}:{point.name}"
        try:
            manager.register(point.load(), name)
        except (Exception, SystemExit) as error:
            _leave_out(manager, name, error)
    return manager


def _register_built_in(manager: pluggy.PluginManager, module: str) -> Any:
    if not manager.is_registered(plugin := import_module(f"domainbed_icrm.{module}")):
        manager.register(plugin, f"{DISTRIBUTION}:{module}")
    return plugin


def _owner_of(plugin: str) -> str:
    return plugin.partition(":")[0]


def _leave_out(manager: pluggy.PluginManager, plugin: str, error: BaseException) -> None:
    owner = _owner_of(plugin)
    if owner == DISTRIBUTION:
        raise error
    if manager.has_plugin(plugin):
        manager.unregister(name=plugin)
    broken[owner] = one_line(repr(error))
    notices.warn(
        f"The plugin {owner} failed to load, so its entries are left out: {broken[owner]}. "
        "Repair or uninstall it.",
        about=f"plugin {owner}",
    )


def host() -> "Checkout | None":
    return _host(Path.cwd(), tuple(sys.path), sys.modules.get("domainbed"))


@lru_cache(maxsize=1)
def _host(folder: Path, search_path: tuple[str, ...], imported: object) -> "Checkout | None":
    """It looks again only when the places in which Python would look have changed."""
    if not (imported or PathFinder.find_spec("domainbed", [*search_path, str(folder)])):
        return None
    return _register_built_in(plugins(), HOST_PLUGIN).find()


def owned_entries(kind: Kind) -> Sequence[Claim]:
    """Every plugin's entries of a kind."""
    return _collect(kind, frozenset(plugins().get_plugins()))


@lru_cache(maxsize=32)
def _collect(kind: Kind, registered: frozenset[object]) -> Sequence[Claim]:
    """The hooks are called again only when a plugin has come or gone."""
    claims = []
    for hook in getattr(plugins().hook, f"domainbed_{kind}s").get_hookimpls():
        try:
            entries = list(hook.function() or [])
            if not all(isinstance(entry, Entry) for entry in entries):
                raise TypeError(f"domainbed_{kind}s must give {kind.capitalize()}Entry objects")
        except Exception as error:
            _leave_out(plugins(), hook.plugin_name, error)
        else:
            claims += [Claim(_owner_of(hook.plugin_name), entry) for entry in entries]
    if kind == "algorithm":
        claims += [_as_algorithm(*claim) for claim in owned_entries("adapter")]
        claims.sort(key=lambda claim: (claim.owner != DISTRIBUTION, claim.entry.stand_in))
    return tuple(claims)


def _as_algorithm(owner: str, adapter: Entry) -> Claim:
    unique_name = built_in(adapter.name) if owner == DISTRIBUTION else adapter.name
    entry = AlgorithmEntry(
        adapter.name,
        f"{ADAPTED}:{unique_name}",
        adapter.summary,
        aliases=adapter.aliases,
        has_settings=True,
        any_envs=True,
        distributed=True,
    )
    return Claim(owner, entry)


def _built_in_names(kind: Kind) -> list[str]:
    return [entry.name for owner, entry in owned_entries(kind) if owner == DISTRIBUTION]


def host_entries(kind: Kind) -> Mapping[str, Entry]:
    checkout = host() if kind in ("algorithm", "dataset", "launcher") else None
    return checkout.entries(kind) if checkout else {}


def _claims(kind: Kind, name: str) -> list[Claim]:
    return [c for c in owned_entries(kind) if name == c.entry.name or name in c.entry.aliases]


def _winners(kind: Kind, name: str) -> list[Claim]:
    """The checkout's name wins, then another package's. Two are a clash."""
    if is_marked(name):
        return [claim for claim in _claims(kind, unmarked(name)) if claim.owner == DISTRIBUTION]
    if name in host_entries(kind):
        return []
    claims = _claims(kind, name)
    claims = [claim for claim in claims if not claim.entry.stand_in] or claims
    return [claim for claim in claims if claim.owner != DISTRIBUTION] or claims


def _winning_owners(kind: Kind, name: str) -> list[str]:
    return [claim.owner for claim in _winners(kind, name)]


def plugin_entry(kind: Kind, name: str) -> Entry | None:
    """The plugin's entry that `name` means, under a name that means it too."""
    winners = _winners(kind, name)
    if len(winners) > 1:
        raise UserError(
            f"The {kind} name {name!r} is claimed by both {winners[0].owner} and "
            f"{winners[1].owner}. Rename or remove one of them."
        )
    if winners:
        owner, entry = winners[0]
        if _winning_owners(kind, entry.name) == [owner]:
            return entry
        return replace(entry, name=built_in(entry.name) if owner == DISTRIBUTION else name)
    if kind == "algorithm" and name not in host_entries(kind):
        return plugins().hook.domainbed_derived_algorithm(name=name) or _wrapped(name)
    return None


def wrappers() -> list[WrapperEntry]:
    return [cast(WrapperEntry, entry) for _, entry in owned_entries("wrapper")]


def wrapper_of(name: str) -> WrapperEntry | None:
    """By the name alone, so it also serves for the records of a base that is not here."""
    return next((w for w in reversed(wrappers()) if name.endswith(w.suffix)), None)


class _WrappedEntry(AlgorithmEntry):
    def load(self) -> Any:
        return super().load().around(self.name, self.base)


def _wrapped(name: str) -> AlgorithmEntry | None:
    """`icrm:X_W` is our W on our X, unless it only sets ours apart from another X_W."""
    if not (wrapper := wrapper_of(name)):
        return None
    base_name = name.removesuffix(wrapper.suffix)
    taken = names("algorithm")
    if unmarked(name) in taken or not plugin_entry("algorithm", base_name):
        base_name = unmarked(base_name)
    base = algorithm(base_name)
    reason = "it has adapters already" if base.base else base.not_wrappable
    if not base.base and base.trainer not in (None, "update", "gradient"):
        reason = f"its step is that of the trainer {base.trainer!r}, not its own update"
    if reason:
        raise UserError(f"{wrapper.name} cannot wrap {base.name} faithfully: {reason}.")
    twin = base.name + wrapper.suffix
    return _WrappedEntry(
        built_in(twin) if twin in taken else twin,
        wrapper.target,
        f"{base.name} with {wrapper.summary}",
        has_settings=True,
        any_envs=base.any_envs,
        sampling=base.sampling,
        trainer=wrapper.trainer,
        base=base.name,
    )


def adapter_behind(algorithm: str) -> Entry | None:
    """The adapter, if that is what the algorithm's name means."""
    entry = find("algorithm", algorithm)
    module, _, name = str(entry.target).partition(":")
    return find("adapter", name) if module == ADAPTED else None


def is_built_in(kind: Kind, name: str) -> bool:
    return is_marked(name) or _winning_owners(kind, name) == [DISTRIBUTION]


def ask(hook: str, algorithm: str, dataset: str, **arguments: Any) -> list[Any]:
    """Each plugin's answer, built-ins first. None takes another's entry for its own namesake."""
    job: list[tuple[Kind, str]] = [("algorithm", algorithm), ("dataset", dataset)]
    answers = []
    for function in getattr(plugins().hook, hook).get_hookimpls():
        owner = _owner_of(function.plugin_name)
        wanted = {*function.argnames, *function.kwargnames}
        given = {key: value for key, value in arguments.items() if key in wanted}
        given |= {kind: _name_for(owner, kind, name) for kind, name in job if kind in wanted}
        answers.append(function.function(**given))
    return [answer for answer in answers if answer is not None]


def _name_for(owner: str, kind: Kind, name: str) -> str:
    """The name as that distribution is told it."""
    if is_marked(name):
        return unmarked(name) if owner == DISTRIBUTION else name
    claimants = [claim.owner for claim in _claims(kind, name) if not claim.entry.stand_in]
    if owner in claimants and owner not in _winning_owners(kind, name):
        return f"{name} (another's)"
    return name


def names(kind: Kind) -> list[str]:
    return list(dict.fromkeys([*host_entries(kind), *(e.name for _, e in owned_entries(kind))]))


def every_name(kind: Kind) -> list[str]:
    """With those of this package's entries whose plain name is another's."""
    shadowed = [name for name in _built_in_names(kind) if not is_built_in(kind, name)]
    return [*names(kind), *map(built_in, shadowed)]


def find(kind: Kind, name: str) -> Any:
    """An entry of that kind's own class."""
    if entry := plugin_entry(kind, name) or host_entries(kind).get(name):
        return entry
    if is_marked(name):
        own = list(map(built_in, _built_in_names(kind)))
        raise UserError(f"{DISTRIBUTION} has no {kind} {name!r}.{nearest(name, own)}")
    hint = "`domainbed-icrm list` shows all names." if host() else NO_HOST
    raise UserError(f"Unknown {kind} {name!r}.{nearest(name, names(kind))} {hint}")


def entry_of(kind: Kind, given: Any) -> Entry:
    """The entry of a name, or one for a class or a function that was never registered."""
    if isinstance(given, str):
        return find(kind, given)
    return Entry(getattr(given, "__name__", type(given).__name__), given)


def algorithm(name: Algorithm) -> AlgorithmEntry:
    return lineage(name)[-1]


class Unregistered(AlgorithmEntry):
    """A class that was given in Python."""


def algorithm_of_class(given: type) -> AlgorithmEntry:
    """It has the hyperparameters and checks of the nearest registered class that it extends."""
    parent = _nearest_registered(given)
    if parent and issubclass(algorithm(parent).load(), given):
        return algorithm(parent)
    # A subclass may take a minibatch's place for its environment, unless its parent has context.
    in_context = bool(parent and getattr(algorithm(parent).load(), "uses_context", False))
    is_taken = given.__name__ in every_name("algorithm") or wrapper_of(given.__name__)
    return algorithm(
        Unregistered(
            f"{given.__module__}.{given.__name__}" if is_taken else given.__name__,
            given,
            extends=parent,
            has_settings=True,
            any_envs=getattr(given, "any_envs", in_context),
        )
    )


def _nearest_registered(given: type) -> str | None:
    registered = every_name("algorithm")
    for ancestor in given.__mro__:
        for name in registered:
            if unmarked(name) == ancestor.__name__ and issubclass(algorithm(name).load(), ancestor):
                return name
    return None


def lineage(name: Algorithm, descendants: tuple[str, ...] = ()) -> list[AlgorithmEntry]:
    """The algorithm after all that it extends, each with the abilities that it inherits."""
    entry = find("algorithm", name) if isinstance(name, str) else name
    if entry.extends is None:
        return [entry]
    if entry.name in descendants:
        raise UserError(f"The algorithm {entry.name} extends itself.")
    # Its class was written against ours, whoever has taken that name here.
    claims = _claims("algorithm", entry.extends)
    ours = any(claim.owner == DISTRIBUTION and not claim.entry.stand_in for claim in claims)
    try:
        parent = built_in(entry.extends) if ours else entry.extends
        parents = lineage(parent, (*descendants, entry.name))
    except UserError as error:
        raise UserError(f"{entry.name} extends {entry.extends}. {error}") from error
    return [*parents, entry.inheriting(parents[-1])]


def stand_in_for(algorithm: AlgorithmEntry) -> AlgorithmEntry | None:
    claims = [] if algorithm.stand_in else _claims("algorithm", algorithm.name)
    return next((cast(AlgorithmEntry, entry) for _, entry in claims if entry.stand_in), None)


def dataset(name: str) -> DatasetEntry:
    return find("dataset", name)


def metric(name: str) -> MetricEntry:
    return find("metric", name)


def metrics_of(task: str) -> list[str]:
    return [name for name in every_name("metric") if metric(name).task == task]


# A fork and a plugin may both define a hyperparameter, such as `backbone`. The checkout's name
# wins: in `--hparams`, in records and in the checkout's code, `backbone` is its own and ours is
# `icrm:backbone`. A plugin's code gets ours as `backbone`, and the checkout's as `host:backbone`.
HOSTS = "host:"
#: The checkout reads the name, but has given it no value.
UNSET = "<unset>"
#: DomainBed's own, which this package reads or sets with DomainBed's meaning.
SHARED = frozenset(
    {
        *("lr", "weight_decay", "batch_size", "class_balanced", "data_augmentation"),
        *("nonlinear_classifier", "freeze_bn", "resnet_dropout"),
        *("mlp_width", "mlp_depth", "mlp_dropout"),
        *("irm_lambda", "irm_penalty_anneal_iters", "vrex_lambda", "vrex_penalty_anneal_iters"),
    }
)


def contested(names: Iterable[str]) -> set[str]:
    """Those of a plugin's `names` that the checkout uses for something of its own."""
    checkout = host()
    return set(names).intersection(checkout.own_hparams - SHARED) if checkout else set()


def for_checkout(hparams: Hparams) -> Hparams:
    names = [key.removeprefix(HOSTS) for key in hparams if key.startswith(HOSTS)]
    view = hparams.copy() if names else hparams
    for name in names:
        view[PREFIX + name] = view.pop(name)
        if (value := view.pop(HOSTS + name)) != UNSET:
            view[name] = value
    return view


def for_plugins(hparams: Hparams) -> Hparams:
    names = [unmarked(key) for key in hparams if is_marked(key)]
    view = hparams.copy() if names else hparams
    for name in names:
        view[HOSTS + name] = view.get(name, UNSET)
        view[name] = view.pop(PREFIX + name)
    return view
