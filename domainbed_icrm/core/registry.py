"""Look-up of every kind of entry across plugins and the host, and whose a shared name is."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Literal, cast

import pluggy

from domainbed_icrm import hooks, notices
from domainbed_icrm.entries import (
    AlgorithmEntry,
    DatasetEntry,
    Entry,
    Host,
    LauncherEntry,
    MetricEntry,
    WrapperEntry,
)
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.settings import Hparams

#: It has a class for each adapter.
ADAPTED = "domainbed_icrm.adapt.episodic"


def of_adapter(adapter: Entry, unique_name: str) -> AlgorithmEntry:
    return AlgorithmEntry(
        adapter.name,
        f"{ADAPTED}:{unique_name}",
        adapter.summary,
        aliases=adapter.aliases,
        has_settings=True,
        any_envs=True,
        distributed=True,
    )


@dataclass(frozen=True, kw_only=True)
class _Wrapped(AlgorithmEntry):
    def load(self) -> Any:
        return super().load().around(self.name, self.base)


def wrapped(name: str, wrapper: WrapperEntry, base: AlgorithmEntry) -> AlgorithmEntry:
    if reason := why_not_wrappable(base):
        raise UserError(f"{wrapper.name} cannot wrap {base.name} faithfully: {reason}.")
    return _Wrapped(
        name,
        wrapper.target,
        f"{base.name} with {wrapper.summary}",
        has_settings=True,
        any_envs=base.any_envs,
        sampling=base.sampling,
        trainer=wrapper.trainer,
        base=base.name,
    )


def why_not_wrappable(base: AlgorithmEntry) -> str | None:
    if base.base:
        return "it has adapters already"
    if base.trainer not in (None, "update", "gradient"):
        return f"its step is that of the trainer {base.trainer!r}, not its own update"
    return base.not_wrappable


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

_owners: dict[str, str] = {}
#: distribution -> why it is left out
broken: dict[str, str] = {}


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
    found = [(p.dist.name if p.dist else p.name, p) for p in entry_points(group=hooks.GROUP)]
    if not any(owner == DISTRIBUTION for owner, _ in found):
        raise UserError(f"{DISTRIBUTION} is importable but not installed. Run: pip install .")
    # Each hook's answers override those of the plugins before it.
    found.sort(key=lambda f: (f[0] != DISTRIBUTION, f[0]))
    for owner, point in found:
        name = f"{owner}:{point.name}"
        _owners[name] = owner
        try:
            manager.register(point.load(), name)
        except (Exception, SystemExit) as error:
            _leave_out(manager, name, error)
    return manager


def _leave_out(manager: pluggy.PluginManager, plugin: str, error: BaseException) -> None:
    owner = _owners.get(plugin, plugin)
    if owner == DISTRIBUTION:
        if isinstance(error, ModuleNotFoundError):  # An editable clone that has since been pulled.
            raise UserError(f"{DISTRIBUTION} must be installed again: {error}.") from error
        raise error
    if manager.has_plugin(plugin):
        manager.unregister(name=plugin)
    broken[owner] = " ".join(repr(error).split())[:300]
    notices.warn(
        f"The plugin {owner} failed to load, so its entries are left out: {broken[owner]}. "
        "Repair or uninstall it.",
        about=f"plugin {owner}",
    )


def host() -> Host | None:
    return cast(Host | None, plugins().hook.domainbed_host())


def owned_entries(kind: Kind) -> list[tuple[str, Entry]]:
    """Every plugin entry of a kind, with the distribution that brought it."""
    found = []
    for hook in getattr(plugins().hook, f"domainbed_{kind}s").get_hookimpls():
        try:
            entries = list(hook.function() or [])
            if not all(isinstance(entry, Entry) for entry in entries):
                raise TypeError(f"domainbed_{kind}s must give {kind.capitalize()}Entry objects")
        except Exception as error:
            _leave_out(plugins(), hook.plugin_name, error)
        else:
            found += [(_owners.get(hook.plugin_name, hook.plugin_name), e) for e in entries]
    if kind == "algorithm":
        for owner, adapter in owned_entries("adapter"):
            unique = PREFIX * (owner == DISTRIBUTION) + adapter.name
            found.append((owner, of_adapter(adapter, unique)))
        found.sort(key=lambda claim: (claim[0] != DISTRIBUTION, claim[1].stand_in))
    return found


def host_entries(kind: Kind) -> Mapping[str, Entry]:
    checkout = host() if kind in ("algorithm", "dataset", "launcher") else None
    return checkout.entries(kind) if checkout else {}


def _claims(kind: Kind, name: str) -> list[tuple[str, Entry]]:
    return [(o, e) for o, e in owned_entries(kind) if name == e.name or name in e.aliases]


def _winners(kind: Kind, name: str) -> list[tuple[str, Entry]]:
    """The checkout's name wins, then another package's. Two are a clash."""
    if name in host_entries(kind):
        return []
    claims = _claims(kind, name)
    claims = [(owner, entry) for owner, entry in claims if not entry.stand_in] or claims
    return [(owner, entry) for owner, entry in claims if owner != DISTRIBUTION] or claims


def plugin_entry(kind: Kind, name: str) -> Entry | None:
    """The plugin's entry that `name` means, under a name that means it too."""
    plain = name.removeprefix(PREFIX)
    winners = _winners(kind, name)
    if plain != name:
        winners = [claim for claim in _claims(kind, plain) if claim[0] == DISTRIBUTION]
    if len(winners) > 1:
        raise UserError(
            f"The {kind} name {name!r} is claimed by both {winners[0][0]} and {winners[1][0]}. "
            "Rename or remove one of them."
        )
    if winners:
        owner, entry = winners[0]
        if name == entry.name or [owner] == [o for o, _ in _winners(kind, entry.name)]:
            return entry
        return replace(entry, name=PREFIX + entry.name if owner == DISTRIBUTION else name)
    if kind == "algorithm" and name not in host_entries(kind):
        return plugins().hook.domainbed_derived_algorithm(name=name) or _wrapped(name)
    return None


def wrappers() -> list[WrapperEntry]:
    return [cast(WrapperEntry, entry) for _, entry in owned_entries("wrapper")]


def wrapper_of(name: str) -> WrapperEntry | None:
    """By the name alone, so it also serves for the records of a base that is not here."""
    return next((w for w in reversed(wrappers()) if name.endswith(w.suffix)), None)


def _wrapped(name: str) -> AlgorithmEntry | None:
    """`icrm:X_W` is our W on our X, unless it only sets ours apart from another X_W."""
    if not (wrapper := wrapper_of(name)):
        return None
    plain, inner, taken = (
        name.removeprefix(PREFIX),
        name[: -len(wrapper.suffix)],
        names("algorithm"),
    )
    ours = inner.startswith(PREFIX) and plugin_entry("algorithm", inner) and plain not in taken
    base = algorithm(inner if ours else inner.removeprefix(PREFIX))
    twin = base.name + wrapper.suffix
    return wrapped(PREFIX * (twin in taken) + twin, wrapper, base)


def adapter_behind(algorithm: str) -> Entry | None:
    """The adapter, if that is what the algorithm's name means."""
    entry = find("algorithm", algorithm)
    module, _, name = str(entry.target).partition(":")
    return find("adapter", name) if module == ADAPTED else None


def is_built_in(kind: Kind, name: str) -> bool:
    return name.startswith(PREFIX) or [o for o, _ in _winners(kind, name)] == [DISTRIBUTION]


def ask(hook: str, algorithm: str, dataset: str, **arguments: Any) -> list[Any]:
    """Each plugin's answer, built-ins first. None takes another's entry for its own namesake."""
    given: dict[Kind, str] = {"algorithm": algorithm, "dataset": dataset}
    seen_by = {kind: _seen_by(kind, name) for kind, name in given.items()}
    answers = []
    for function in getattr(plugins().hook, hook).get_hookimpls():
        owner = _owners.get(function.plugin_name, function.plugin_name)
        known = arguments | {kind: seen_by[kind].get(owner, name) for kind, name in given.items()}
        names = [*function.argnames, *(name for name in function.kwargnames if name in known)]
        answers.append(function.function(**{name: known[name] for name in names}))
    return [answer for answer in answers if answer is not None]


def _seen_by(kind: Kind, name: str) -> dict[str, str]:
    """For each distribution that should not be told the name as it is: what it is told."""
    if name.startswith(PREFIX):
        return {DISTRIBUTION: name.removeprefix(PREFIX)}
    winners = [owner for owner, _ in _winners(kind, name)]
    losers = [o for o, entry in _claims(kind, name) if o not in winners and not entry.stand_in]
    return dict.fromkeys(losers, f"{name} (another's)")


def names(kind: Kind) -> list[str]:
    return list(dict.fromkeys([*host_entries(kind), *(e.name for _, e in owned_entries(kind))]))


def every_name(kind: Kind) -> list[str]:
    """With those of this package's entries whose plain name is another's."""
    own = [entry.name for owner, entry in owned_entries(kind) if owner == DISTRIBUTION]
    return [*names(kind), *(PREFIX + name for name in own if not is_built_in(kind, name))]


def find(kind: Kind, name: str) -> Entry:
    if entry := plugin_entry(kind, name) or host_entries(kind).get(name):
        return entry
    if name.startswith(PREFIX):
        own = [PREFIX + e.name for owner, e in owned_entries(kind) if owner == DISTRIBUTION]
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


@dataclass(frozen=True, kw_only=True)
class Unregistered(AlgorithmEntry):
    """A class that was given in Python."""


def algorithm_of_class(given: type) -> AlgorithmEntry:
    """It has the hyperparameters and checks of the nearest registered class that it extends."""
    taken, parent = every_name("algorithm"), None
    for kind, name in [(k, n) for k in given.__mro__ for n in taken if unmarked(n) == k.__name__]:
        if issubclass(algorithm(name).load(), kind):
            if kind is given:
                return algorithm(name)
            parent = name
            break
    # A subclass may take a minibatch's place for its environment, unless its parent has context.
    in_context = bool(parent and getattr(algorithm(parent).load(), "uses_context", False))
    is_taken = given.__name__ in taken or wrapper_of(given.__name__)
    return algorithm(
        Unregistered(
            f"{given.__module__}.{given.__name__}" if is_taken else given.__name__,
            given,
            extends=parent,
            has_settings=True,
            any_envs=getattr(given, "any_envs", in_context),
        )
    )


def lineage(name: Algorithm, descendants: tuple[str, ...] = ()) -> list[AlgorithmEntry]:
    """The algorithm after all that it extends, each with the abilities that it inherits."""
    entry = cast(AlgorithmEntry, find("algorithm", name)) if isinstance(name, str) else name
    if entry.extends is None:
        return [entry]
    if entry.name in descendants:
        raise UserError(f"The algorithm {entry.name} extends itself.")
    # Its class was written against ours, whoever has taken that name here.
    ours = any(o == DISTRIBUTION and not e.stand_in for o, e in _claims("algorithm", entry.extends))
    try:
        parents = lineage(PREFIX * ours + entry.extends, (*descendants, entry.name))
    except UserError as error:
        raise UserError(f"{entry.name} extends {entry.extends}. {error}") from error
    return [*parents, entry.inheriting(parents[-1])]


def stand_in_for(algorithm: AlgorithmEntry) -> AlgorithmEntry | None:
    claims = [] if algorithm.stand_in else _claims("algorithm", algorithm.name)
    return next((cast(AlgorithmEntry, entry) for _, entry in claims if entry.stand_in), None)


def dataset(name: str) -> DatasetEntry:
    return cast(DatasetEntry, find("dataset", name))


def metric(name: str) -> MetricEntry:
    return cast(MetricEntry, find("metric", name))


def metrics_of(task: str) -> list[str]:
    return [name for name in every_name("metric") if metric(name).task == task]


def launcher(name: str) -> LauncherEntry:
    return cast(LauncherEntry, find("launcher", name))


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
    return set(names).intersection(checkout.own_hparams() - SHARED) if checkout else set()


def for_checkout(hparams: Hparams) -> Hparams:
    names = [key.removeprefix(HOSTS) for key in hparams if key.startswith(HOSTS)]
    view = hparams.copy() if names else hparams
    for name in names:
        view[PREFIX + name] = view.pop(name)
        if (value := view.pop(HOSTS + name)) != UNSET:
            view[name] = value
    return view


def for_plugins(hparams: Hparams) -> Hparams:
    names = [key.removeprefix(PREFIX) for key in hparams if key.startswith(PREFIX)]
    view = hparams.copy() if names else hparams
    for name in names:
        view[HOSTS + name] = view.get(name, UNSET)
        view[name] = view.pop(PREFIX + name)
    return view
