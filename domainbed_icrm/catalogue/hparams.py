"""Resolving and checking a job's hyperparameters."""

import copy
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.catalogue import declarations, registry
from domainbed_icrm.catalogue.declarations import FALLBACKS, plugin_specs, specs_of
from domainbed_icrm.catalogue.encoders import CLIP
from domainbed_icrm.catalogue.hparam_owners import HOSTS, UNSET, contested
from domainbed_icrm.catalogue.registry import PREFIX
from domainbed_icrm.entries import AlgorithmEntry, DatasetEntry
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.seeding import seed_hash
from domainbed_icrm.settings import PRESETS, Hparam, Hparams, Rule, one_of, override, rule_like

ANY_ENVS = "If yours does not, write `any_envs = True` in its class (a plugin: in its entry)."


def parse(text: str | None, flag: str = "--hparams") -> Hparams:
    """The value of a flag that takes a JSON object."""
    if not text:
        return {}

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> Hparams:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise UserError(f"{flag} gives {name!r} twice.")
        return dict(pairs)

    form = f"""write it as {flag} '{{"name": "text", "other": 1}}'"""
    try:
        chosen = json.loads(text, object_pairs_hook=refuse_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{flag} is not valid JSON ({error}); {form}.") from error
    if not isinstance(chosen, dict):
        raise UserError(f"{flag} must be a JSON object; {form}.")
    return chosen


def resolve(
    algorithm: str,
    dataset: str | DatasetEntry,
    chosen: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Hparams:
    """The defaults, or the random draw for `seed`, with the user's `chosen` values on top."""
    found = values(algorithm, dataset, chosen, seed)
    declarations.check(algorithm, registry.dataset(dataset).name, found)
    return found


def values(
    algorithm: str,
    dataset: str | DatasetEntry,
    chosen: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Hparams:
    """`resolve`, without asking whether the values fit together."""
    chosen, for_host = _by_owner(chosen or {})
    method, data = registry.algorithm(algorithm), registry.dataset(dataset)
    preset = chosen.get("preset", PRESETS[0])
    check_value("preset", preset, one_of(*PRESETS))
    ours = specs_of(method.base or method.name, data, preset)
    added = specs_of(method.name, data, preset) if method.base else {}
    if method.base:  # A wrapper has its base's values, but for those that are given in its name.
        usual = specs_of("", data, preset)
        ours = override(ours, {k: v for k, v in added.items() if _differs(v, usual.get(k))})
    if unused := contested([*chosen, *for_host]) - {*ours, *added}:
        added |= {name: spec for name, spec in plugin_specs().items() if name in unused}
    hosts = _host_specs(method, data, seed)
    for name in contested([*ours, *added]):
        hosts[HOSTS + name] = hosts.pop(name, Hparam(UNSET))
    specs = added | override(FALLBACKS | hosts, ours)
    _check_chosen(chosen, specs)
    if chosen.get("examples_per_step") and "batch_size" in chosen:
        raise UserError("examples_per_step works out each method's batch_size. Give only one.")
    chosen |= {HOSTS + name: value for name, value in for_host.items()}

    pending = _Dependent({k: _value(k, spec, seed) for k, spec in specs.items()} | chosen)
    found = {name: pending[name] for name in pending}
    found["context_sizes"] = sorted(found["context_sizes"])
    if "clip_template" in ours and not found["backbone"].startswith(CLIP):
        found["backbone"] = CLIP + found["backbone"]  # It can only mean that model's two towers.
    if found.get("freeze_backbone") and "data_augmentation" not in chosen:
        found["data_augmentation"] = False  # Features are computed once.
    if not method.any_envs:
        if chosen.get("envs_per_step"):
            raise UserError(
                f"{method.name} may take a minibatch's position in the list for its environment, "
                f"so it needs every environment at each step. Leave out envs_per_step. {ANY_ENVS}"
            )
        found["envs_per_step"] = 0
    return found


def defaults_and_a_draw(
    algorithm: str, dataset: str | DatasetEntry, chosen: Hparams
) -> list[Hparams]:
    """Enough to tell whether two searches are the same. A fork may have no working search."""
    found = [values(algorithm, dataset, chosen)]
    with suppress(Exception):
        found.append(values(algorithm, dataset, chosen, seed=1))
    return found


def _differs(spec: Hparam, usual: Hparam | None) -> bool:
    return usual is None or (not callable(spec.default) and spec.default != usual.default)


def _by_owner(chosen: Mapping[str, Any]) -> tuple[Hparams, Hparams]:
    """The user's values: those for everyone, and those of contested names, for the checkout."""
    for_host = {}
    if contested(chosen):  # Else spare asking every plugin.
        for_host = {name: chosen[name] for name in contested(chosen.keys() & plugin_specs())}
    rest = {name: value for name, value in chosen.items() if name not in for_host}
    if "backbone" in for_host and PREFIX + "backbone" not in rest:
        ours = is_plugins_backbone(for_host["backbone"])
        rest["backbone"] = for_host.pop("backbone") if ours else "host"
    for name in for_host.keys() - {"backbone"}:
        if PREFIX + name not in rest:
            notices.note(f"{name} goes to the checkout, which defines it. Ours is {PREFIX}{name}.")
    if twice := [name for name in rest if PREFIX + name in rest]:
        raise UserError(f"--hparams gives {twice[0]!r} twice: {PREFIX}{twice[0]} is the same.")
    return {name.removeprefix(PREFIX): value for name, value in rest.items()}, for_host


def is_plugins_backbone(value: object) -> bool:
    """Of a value of the checkout's own `backbone`: true if only a plugin can be meant."""
    checkout = registry.host()
    if not isinstance(value, str) or (checkout and checkout.quotes(value)):
        return False
    return value.startswith(PREFIX) or value in registry.names("backbone")


def as_begun(algorithm: str, stored: Hparams) -> Hparams:
    """A stored job's values, with those that format 1 had before they could be chosen."""
    if not stored or "job_format" in stored:
        return stored
    then = {"job_format": 1, "select_by": "accuracy", "select_last": False, "drop_copies": False}
    then |= {"standardize": False} if "feature_columns" not in stored else {}
    if "images" in stored and stored.get("data_augmentation"):
        then["mirror"] = True
    if registry.adapter_behind(registry.algorithm(algorithm).base or algorithm):
        then |= {"adapter_search": False, "lame_affinity": "rbf", "mirror": True}
    return then | stored


def selects_last(dataset: str, hparams: Hparams) -> bool:
    """True if the last checkpoint is the one to report, also for a job that predates the choice."""
    if hparams.get("job_format", 1) > 1 or "preset" not in hparams:
        return bool(hparams.get("select_last"))
    return bool(specs_of("", dataset, hparams["preset"])["select_last"].default)


def with_defaults(algorithm: str, dataset: str, stored: Hparams) -> Hparams:
    """A saved job's values, plus any that it lacks: another method's, or a later release's."""
    preset, base = stored.get("preset", PRESETS[0]), registry.algorithm(algorithm).base
    specs = FALLBACKS | specs_of(algorithm, dataset, preset)
    specs |= specs_of(base, dataset, preset) if base else {}
    defaults = {name: spec.default for name, spec in specs.items()}
    defaults |= {HOSTS + name: UNSET for name in contested(specs)}
    pending = _Dependent(defaults | as_begun(algorithm, stored))
    return {name: pending[name] for name in pending}


class _Dependent(dict[str, Any]):
    """Works out the defaults that are functions of other values."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value(self) if callable(value) else value


def _host_specs(method: AlgorithmEntry, data: DatasetEntry, seed: int | None) -> dict[str, Hparam]:
    lineage = registry.lineage(method.base or method.name)
    base = next((entry for entry in lineage if entry.from_host), lineage[-1])
    checkout = registry.host()
    if checkout is None:
        return {}
    # The host gives an unknown dataset its values for large images.
    like = "RotatedMNIST" if data.small_images and not data.from_host else data.name
    given = checkout.hparams(base.name, like, seed)
    return override(FALLBACKS, {name: Hparam(value) for name, value in given.items()})


def _value(name: str, spec: Hparam, seed: int | None) -> Any:
    if seed is None or spec.draw is None:
        return copy.copy(spec.default)
    import numpy as np

    drawn = spec.draw(np.random.RandomState(seed_hash(seed, name)))
    return drawn.item() if isinstance(drawn, np.generic) else drawn


def _check_chosen(chosen: Hparams, specs: Mapping[str, Hparam]) -> None:
    """One `--hparams` serves a whole sweep, so a key of another algorithm is allowed."""
    known = specs if chosen.keys() <= specs.keys() else {**plugin_specs(), **specs}
    checkout = registry.host()
    names = known.keys() | (checkout.hparam_names() if checkout else set())
    for name, value in chosen.items():
        if name not in names:
            raise UserError(f"Unknown hyperparameter {name!r}.{nearest(name, names)}")
        if name in known:
            check_value(name, value, known[name].rule or rule_like(known[name].default))


def check_value(name: str, value: object, rule: Rule | None) -> None:
    if rule and not rule.accepts(value):
        raise UserError(f"The hyperparameter {name} must be {rule.expected}, not {value!r}.")
