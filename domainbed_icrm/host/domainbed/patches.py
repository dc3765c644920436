"""Shows the plugins' entries inside the host's modules. No file of the checkout is touched."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from domainbed_icrm import registry
from domainbed_icrm.errors import UserError, one_line
from domainbed_icrm.host.domainbed import checkout
from domainbed_icrm.host.domainbed.checkout import LISTS, asking_host
from domainbed_icrm.registry import Kind, contested, for_checkout, for_plugins, hparams
from domainbed_icrm.registry.hparams import plugin_specs
from domainbed_icrm.settings import Hparams


class Listing(list[str]):
    """The checkout's own names, which are its default sweep. Asked, it knows the plugins' too."""

    added: frozenset[str] = frozenset()

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and name in self.added)


def is_plugins(kind: Kind, name: object) -> bool:
    """True if the checkout's own code, given this name, can only mean a plugin's entry."""
    found = checkout.locate()
    if not isinstance(name, str) or found is None:
        return False
    if registry.is_marked(name):
        return True
    try:
        entry = registry.plugin_entry(kind, name)
    except UserError:  # Such as a clash, which is explained where the name is used.
        return not found.claims(kind, name) and (found.has(LISTS[kind][0]) or kind != "algorithm")
    if entry is None or (entry.stand_in and not found.has(LISTS[kind][0])):
        return False
    return not found.claims(kind, name)


def has_contest() -> bool:
    """True if the checkout and a plugin give one hyperparameter name two meanings."""
    return bool(contested(plugin_specs()))


@functools.cache
def converting(cls: Any, convert: Callable[[Hparams], Hparams]) -> Any:
    """`cls`, with its constructor's `hparams`, the last argument, put into the view it expects."""

    def build(self: Any, *args: Any, **named: Any) -> None:
        if "hparams" in named:
            cls.__init__(self, *args, **named | {"hparams": convert(named["hparams"])})
        else:
            cls.__init__(self, *args[:-1], convert(args[-1]), **named)

    return type(cls.__name__, (cls,), {"__init__": build}) if isinstance(cls, type) else cls


def _load(kind: Kind, name: str) -> Any:
    loaded = registry.find(kind, name).load()
    return converting(loaded, for_plugins) if kind != "launcher" and has_contest() else loaded


def _load_or_defer(kind: Kind, name: str) -> Any:
    # Its module may be the one that is importing the host, it may be broken, or two plugins may
    # claim the name. None of that should break the host, so look again when it is used.
    with suppress(Exception, SystemExit):
        return _load(kind, name)
    return lambda *args, **kwargs: _load(kind, name)(*args, **kwargs)


def _spellings(kind: Kind) -> Iterator[str]:
    for owner, entry in registry.owned_entries(kind):
        yield from (entry.name, *entry.aliases)
        if owner == registry.DISTRIBUTION:
            yield registry.built_in(entry.name)


def _publish(module: ModuleType, kind: Kind, names: list[str], own_code: bool) -> None:
    """The host finds a class in its module's globals, so each becomes a real attribute."""
    theirs = dict(vars(module))
    added = [name for name in names if name not in theirs and is_plugins(kind, name)]
    vars(module).update({name: _load_or_defer(kind, name) for name in added})
    listing = LISTS[kind][1]
    listed = theirs.get(listing)
    if own_code:  # Neither a loop over the list nor `import *` may come upon a plugin unasked.
        vars(module).setdefault("__all__", [name for name in theirs if not name.startswith("_")])
        if type(listed) is list:
            vars(module)[listing] = Listing(listed)
            vars(module)[listing].added = frozenset(added)
    elif isinstance(listed, list):
        listed.extend(n for n in registry.names(kind) if n in added and n not in listed)


def add_algorithms(module: ModuleType, own_code: bool) -> None:
    hosts = registry.host_entries("algorithm")
    refused = [name for name in hosts if registry.algorithm(name).not_wrappable]
    bases = [
        n for n in registry.every_name("algorithm") if not (n in refused or registry.wrapper_of(n))
    ]
    wrapped = [name + wrapper.suffix for wrapper in registry.wrappers() for name in bases]
    _publish(module, "algorithm", [*_spellings("algorithm"), *wrapped], own_code)


def add_datasets(module: ModuleType, own_code: bool) -> None:
    _publish(module, "dataset", list(_spellings("dataset")), own_code)


def add_launchers(module: ModuleType, own_code: bool) -> None:
    for name in _spellings("launcher"):
        if name not in module.REGISTRY:
            module.REGISTRY[name] = _load_or_defer("launcher", name)


def add_hparams(module: ModuleType, own_code: bool) -> None:
    def with_plugins(original: Callable[..., Hparams]) -> Callable[..., Hparams]:
        @functools.wraps(original)
        def lookup(*args: Any, **named: Any) -> Hparams:
            given = dict(zip(("algorithm", "dataset", "seed"), args, strict=False)) | named
            kinds: tuple[Kind, ...] = ("algorithm", "dataset")
            if asking_host.get() or not any(_was_added(kind, given.get(kind)) for kind in kinds):
                return original(*args, **named)
            values = hparams.resolve(given["algorithm"], given["dataset"], None, given.get("seed"))
            return for_checkout(values)

        return lookup

    for name in ("default_hparams", "random_hparams"):
        if hasattr(module, name):
            setattr(module, name, with_plugins(getattr(module, name)))


def _was_added(kind: Kind, name: object) -> bool:
    found = checkout.find()
    return bool(found and found.has(LISTS[kind][0]) and is_plugins(kind, name))


def add_backbones(module: ModuleType, own_code: bool = False) -> None:
    """Every algorithm of the host builds its backbone through `Featurizer`, at call time."""
    original = module.Featurizer
    if getattr(original, "knows_plugins", False):
        return

    @functools.wraps(original)
    def featurizer(*args: Any, **named: Any) -> Any:
        given = dict(zip(("input_shape", "hparams"), args, strict=False)) | named
        ours = _plugins_view(given.get("hparams"))
        if ours is None:
            return original(*args, **named)
        from domainbed_icrm.networks import backbone

        if ours["backbone"] != "host":
            return backbone.build_backbone(given["input_shape"], ours)
        built = _host_featurizer(lambda: original(*args, **named), given["input_shape"], ours)
        return backbone.as_asked(built, "host", given["input_shape"], ours)

    vars(featurizer)["knows_plugins"] = True
    vars(module)["Featurizer"] = featurizer


def _plugins_view(given: object) -> Hparams | None:
    """None unless these hyperparameters choose the backbone in a plugin's terms."""
    if not isinstance(given, dict):
        return None
    is_ours = registry.built_in("backbone") in given
    if "backbone" in given and not is_ours:
        is_ours = not contested(["backbone"]) or hparams.is_plugins_backbone(given["backbone"])
    return for_plugins(given) if is_ours else None


def _host_featurizer(
    build: Callable[[], Any], input_shape: tuple[int, ...], hparams: Hparams
) -> Any:
    remedy = 'Set "backbone" to another, such as "resnet18"; `domainbed-icrm list` shows them.'
    if hparams.get("weights", "pretrained") != "pretrained":
        raise UserError(f'DomainBed\'s own backbone has no choice of "weights". {remedy}')
    try:
        return build()
    except NotImplementedError:
        raise UserError(f"DomainBed has no backbone for shape {input_shape}. {remedy}") from None
    except Exception as error:  # Most often its download, whose client has errors of its own.
        cause = one_line(repr(error))
        raise UserError(f"DomainBed could not build its backbone: {cause} {remedy}") from error
