"""A job's hyperparameters: what entries declare, the values that follow, and their checks."""

import copy
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from domainbed_icrm import notices, registry
from domainbed_icrm.entries import AlgorithmEntry, DatasetEntry
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.registry import HOSTS, SHARED, UNSET, Algorithm, contested
from domainbed_icrm.registry.backbones import CLIP, is_frozen_encoder, own_modules
from domainbed_icrm.registry.presets import OFFICIAL_SELECTION, TUNED_VECTORS
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.settings import (
    PRESETS,
    DomainBedSettings,
    Hparam,
    Hparams,
    JobSettings,
    Settings,
    fields_of,
    one_of,
    override,
)

if TYPE_CHECKING:
    from domainbed_icrm.reading.source import Source

#: Data, as far as hyperparameters depend on it.
HasDefaults: TypeAlias = "DatasetEntry | Source"
Dataset: TypeAlias = "str | HasDefaults"
Specs = dict[str, Hparam]
FALLBACKS = fields_of(DomainBedSettings)

#: An algorithm, a dataset and a preset.
_Job = tuple[str, str, str]
#: For each set of plugins and checkout: what is known, and what could not be read yet.
_known: dict[object, tuple[Specs, list[_Job]]] = {}


def specs_of(algorithm: Algorithm, dataset: Dataset, preset: str, vectors: bool = False) -> Specs:
    """Every job's, then the dataset's, the algorithm's and the hooks'. Either name may be ""."""
    specs = fields_of(JobSettings, preset)
    entries = registry.lineage(algorithm) if algorithm else []
    dataset_name = dataset if isinstance(dataset, str) else dataset.name
    with suppress(UserError):  # A stored model's dataset need not be here.
        if dataset and (defaults := _data(dataset).defaults):
            specs = override(specs, defaults(preset))
    specs = override(specs, TUNED_VECTORS) if vectors else specs
    firm = {name for name, spec in specs.items() if spec.firm}
    for entry, settings in _settings_of(entries):
        own = settings.specs(dataset_name, preset)
        if entry.from_host:
            own = {name: spec for name, spec in own.items() if spec.firm}
        specs = override(specs, {name: own[name] for name in own if name not in firm})
    for name in [entry.name for entry in entries] or [""]:
        for answer in registry.ask("domainbed_hparams", name, dataset_name, preset=preset):
            specs = override(specs, answer)
    return specs


def _data(dataset: Dataset) -> HasDefaults:
    return registry.dataset(dataset) if isinstance(dataset, str) else dataset


def _settings_of(entries: list[AlgorithmEntry]) -> list[tuple[AlgorithmEntry, type[Settings]]]:
    """A class that a later one inherits from is left to that one, which may have changed it."""
    found: list[tuple[AlgorithmEntry, type[Settings]]] = []
    for entry in entries:
        for source in filter(None, [registry.stand_in_for(entry), entry]):
            if source.has_settings or source.extends:
                kind = type(getattr(source.load(), "settings", None))
                if issubclass(kind, Settings):
                    found = [pair for pair in found if not issubclass(kind, pair[1])]
                    found.append((entry, kind))
    return found


def plugin_specs() -> Specs:
    """Every hyperparameter that some entry or plugin declares."""
    checkout = registry.host()
    key = (*(name for name, _ in registry.plugins().list_name_plugin()), checkout and checkout.root)
    specs, unread = _known.get(key) or (FALLBACKS, _one_job_of_each())
    failed = []
    for job in unread:
        try:
            specs = override(specs, specs_of(*job))
        except Exception:  # Its class is broken, which its own jobs say, or half imported.
            failed.append(job)
    _known[key] = specs, failed
    return dict(specs)


def _one_job_of_each() -> list[_Job]:
    _, any_base = registry.owned_entries("algorithm")[0]
    twins = [registry.built_in(any_base.name) + w.suffix for w in registry.wrappers()]
    pairs = [(name, "") for name in [*registry.every_name("algorithm"), *twins]]
    pairs += [("", name) for name in registry.every_name("dataset")]
    return [(*pair, preset) for preset in PRESETS for pair in pairs]


def declared(algorithm: Algorithm, dataset: Dataset, preset: str) -> set[str]:
    """The names that plugins bring to a job, bar those of DomainBed's that only get a default."""
    usual = specs_of("", dataset, preset).keys()
    own = {key for name in _with_base(algorithm) for key in specs_of(name, dataset, preset)}
    return (own - usual - FALLBACKS.keys()) | (usual - SHARED)


def _with_base(algorithm: Algorithm) -> list[Algorithm]:
    entry = registry.algorithm(algorithm)
    return [entry.base, entry] if entry.base else [entry]


def check(algorithm: Algorithm, dataset: str, hparams: Hparams) -> None:
    """Raise `UserError` if the values do not fit together."""
    job = JobSettings(hparams)
    if job.select_by != OFFICIAL_SELECTION.get(dataset):
        registry.metric(job.select_by)
    if job.env_transforms != "auto":
        for name in job.env_transforms.split("+"):
            registry.find("transform", name.strip())
    for entries in map(registry.lineage, _with_base(algorithm)):
        for entry, settings in _settings_of(entries):
            settings(hparams).check(entry)
        for entry in entries:
            registry.ask("domainbed_check_hparams", entry.name, dataset, hparams=hparams)


def without_effect(algorithm: Algorithm, dataset: str, hparams: Hparams) -> dict[str, str]:
    """The hyperparameters that other values leave without effect, each with the reason."""
    job = JobSettings(hparams)
    reasons = job.unused()
    if not max(job.context_sizes):
        only_then = at_test_time().keys() - {"mirror"}  # Training may mirror too.
        reasons |= dict.fromkeys(only_then, "context_sizes has no size above 0")
    for entries in map(registry.lineage, _with_base(algorithm)):
        for _, settings in _settings_of(entries):
            reasons |= settings(hparams).unused()
        for name in (entry.name for entry in entries):
            for found in registry.ask("domainbed_unused_hparams", name, dataset, hparams=hparams):
                reasons |= found
    return reasons


def at_test_time() -> Specs:
    """The hyperparameters that `evaluate` may change."""
    return {name: spec for name, spec in plugin_specs().items() if spec.test_time}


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


def draw_seed(hparams_seed: int, trial_seed: int) -> int | None:
    """DomainBed's seed for a draw of the random search; None for the defaults."""
    return seed_hash(hparams_seed, trial_seed) if hparams_seed else None


def resolve(
    algorithm: Algorithm,
    dataset: Dataset,
    chosen: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Hparams:
    """The defaults, or the random draw for `seed`, with the user's `chosen` values on top."""
    found = values(algorithm, dataset, chosen, seed)
    check(algorithm, _data(dataset).name, found)
    return found


def values(
    algorithm: Algorithm,
    dataset: Dataset,
    chosen: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Hparams:
    """`resolve`, without asking whether the values fit together."""
    chosen, for_host = _by_owner(chosen or {})
    method, data = registry.algorithm(algorithm), _data(dataset)
    preset = chosen["preset"] if "preset" in chosen else usual_preset(data, chosen)
    Hparam(PRESETS[0], rule=one_of(*PRESETS)).check("preset", preset)
    vectors = preset == "tuned" and _has_vectors(data, chosen, preset)
    ours = specs_of(method.base or method, data, preset, vectors)
    added = {}
    if method.base:  # A wrapper has its base's values, but for those that are given in its name.
        added = specs_of(method, data, preset, vectors)
        usual = specs_of("", data, preset, vectors)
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


def kind_of_defaults(hparams: Hparams) -> Hparams:
    """A job's values that decide its other defaults."""
    return {name: v for name, v in hparams.items() if name in ("preset", "vector_inputs", "task")}


def usual_preset(data: HasDefaults, chosen: Mapping[str, Any]) -> str:
    return data.preset or ("tuned" if _has_vectors(data, chosen, PRESETS[0]) else PRESETS[0])


def _has_vectors(data: HasDefaults, chosen: Mapping[str, Any], preset: str) -> bool:
    """True for tables, vectors and a frozen encoder's features."""
    if "vector_inputs" in chosen:
        return bool(chosen["vector_inputs"])
    given = {name: spec.default for name, spec in specs_of("", data, preset).items()} | dict(chosen)
    is_named = isinstance(given["backbone"], str)
    return given["vector_inputs"] or (is_named and is_frozen_encoder(given))


def defaults_and_a_draw(algorithm: Algorithm, dataset: Dataset, chosen: Hparams) -> list[Hparams]:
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
    if "backbone" in for_host and registry.built_in("backbone") not in rest:
        ours = is_plugins_backbone(for_host["backbone"])
        rest["backbone"] = for_host.pop("backbone") if ours else "host"
    for name in for_host.keys() - {"backbone"}:
        if registry.built_in(name) not in rest:
            notices.note(
                f"{name} goes to the checkout, which defines it. Ours is {registry.built_in(name)}."
            )
    if twice := [name for name in rest if registry.built_in(name) in rest]:
        raise UserError(
            f"--hparams gives {twice[0]!r} twice: {registry.built_in(twice[0])} is the same."
        )
    return {registry.unmarked(name): value for name, value in rest.items()}, for_host


def is_plugins_backbone(value: object) -> bool:
    """True if a value of the checkout's own `backbone` can only mean a plugin's."""
    checkout = registry.host()
    if not isinstance(value, str) or (checkout and checkout.quotes(value)):
        return False
    return value in own_modules or registry.is_marked(value) or value in registry.names("backbone")


def with_defaults(algorithm: Algorithm, dataset: str, stored: Hparams) -> Hparams:
    """A saved job's values, plus any that it lacks: another method's, or a later release's."""
    preset = stored.get("preset", PRESETS[0])
    base = registry.algorithm(algorithm).base
    specs = FALLBACKS | specs_of(algorithm, dataset, preset)
    if base:
        specs |= specs_of(base, dataset, preset)
    defaults = {name: spec.default for name, spec in specs.items()}
    defaults |= {HOSTS + name: UNSET for name in contested(specs)}
    pending = _Dependent(defaults | stored)
    return {name: pending[name] for name in pending}


class _Dependent(dict[str, Any]):
    """Works out the defaults that are functions of other values."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value(self) if callable(value) else value


def _host_specs(method: AlgorithmEntry, data: HasDefaults, seed: int | None) -> dict[str, Hparam]:
    lineage = registry.lineage(method.base or method)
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
            known[name].check(name, value)
