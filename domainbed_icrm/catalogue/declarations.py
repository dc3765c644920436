"""What entries and plugins declare about a job's hyperparameters: defaults, rules and checks."""

from contextlib import suppress

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparam_owners import SHARED
from domainbed_icrm.catalogue.presets import OFFICIAL_SELECTION
from domainbed_icrm.entries import AlgorithmEntry, DatasetEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import (
    PRESETS,
    DomainBedSettings,
    Hparam,
    Hparams,
    JobSettings,
    Settings,
    fields_of,
    override,
)

Specs = dict[str, Hparam]
FALLBACKS = fields_of(DomainBedSettings)

#: An algorithm, a dataset and a preset.
_Job = tuple[str, str, str]
#: For each set of plugins and checkout: what is known, and what could not be read yet.
_known: dict[object, tuple[Specs, list[_Job]]] = {}


def specs_of(algorithm: str, dataset: str | DatasetEntry, preset: str) -> Specs:
    """Every job's, then the dataset's, the algorithm's and the hooks'. Either name may be ""."""
    specs, entries = fields_of(JobSettings, preset), _lineage(algorithm)
    dataset_name = dataset if isinstance(dataset, str) else dataset.name
    with suppress(UserError):  # A stored model's dataset need not be here.
        if dataset and (defaults := registry.dataset(dataset).defaults):
            specs = override(specs, defaults(preset))
    firm = {name for name, spec in specs.items() if spec.firm}
    for entry, settings in _settings_of(entries):
        own = settings.specs(dataset_name, preset)
        if entry.from_host:
            own = {name: spec for name, spec in own.items() if spec.firm}
        specs = override(specs, {name: own[name] for name in own if name not in firm})
    for name in [entry.name for entry in entries] or [algorithm]:
        for answer in registry.ask("domainbed_hparams", name, dataset_name, preset=preset):
            specs = override(specs, answer)
    return specs


def _lineage(algorithm: str) -> list[AlgorithmEntry]:
    return registry.lineage(algorithm) if algorithm else []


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
    twins = [registry.PREFIX + any_base.name + w.suffix for w in registry.wrappers()]
    pairs = [(name, "") for name in [*registry.every_name("algorithm"), *twins]]
    pairs += [("", name) for name in registry.every_name("dataset")]
    return [(*pair, preset) for preset in PRESETS for pair in pairs]


def declared(algorithm: str, dataset: str | DatasetEntry, preset: str) -> set[str]:
    """The names that plugins bring to a job, bar those of DomainBed's that only get a default."""
    usual = specs_of("", dataset, preset).keys()
    own = {key for name in _with_base(algorithm) for key in specs_of(name, dataset, preset)}
    return (own - usual - FALLBACKS.keys()) | (usual - SHARED)


def _with_base(algorithm: str) -> list[str]:
    entry = registry.algorithm(algorithm)
    return list(filter(None, [entry.base, entry.name]))


def check(algorithm: str, dataset: str, hparams: Hparams) -> None:
    """Raise `UserError` if the values do not fit together."""
    if (metric := JobSettings(hparams).select_by) != OFFICIAL_SELECTION.get(dataset):
        registry.metric(metric)
    if (transforms := JobSettings(hparams).env_transforms) != "auto":
        for name in transforms.split("+"):
            registry.find("transform", name.strip())
    for entries in map(registry.lineage, _with_base(algorithm)):
        for entry, settings in _settings_of(entries):
            settings(hparams).check(entry)
        for entry in entries:
            registry.ask("domainbed_check_hparams", entry.name, dataset, hparams=hparams)


def without_effect(algorithm: str, dataset: str, hparams: Hparams) -> dict[str, str]:
    """The hyperparameters that other values leave without effect, each with the reason."""
    job = JobSettings(hparams)
    reasons = job.unused()
    if not max(job.context_sizes):
        only_then = at_test_time().keys() - {"mirror"}  # Training may mirror too.
        reasons |= dict.fromkeys(only_then, "context_sizes has no size above 0")
    for entries in map(registry.lineage, _with_base(algorithm)):
        for _, settings in _settings_of(entries):
            reasons |= settings(hparams).unused()
        for entry in entries:
            for found in registry.ask(
                "domainbed_unused_hparams", entry.name, dataset, hparams=hparams
            ):
                reasons |= found
    return reasons


def at_test_time() -> Specs:
    """Those that `evaluate` may change."""
    return {name: spec for name, spec in plugin_specs().items() if spec.test_time}
