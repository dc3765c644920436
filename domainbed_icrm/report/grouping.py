"""Sorting runs into experiments (one dataset, one set of tables) and rows (pooled runs)."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import registry
from domainbed_icrm.core.hashing import seed_hash
from domainbed_icrm.errors import listing
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.runs import Data, Run, pick_checkpoint
from domainbed_icrm.report.setups import Setup, distinct_labels, method_name, natural, setup_of

Warn = Callable[[str], None]
#: The environment names of the host's datasets, which its records do not hold.
HostNames = Mapping[str, Sequence[str]]


@dataclass(eq=False)
class Row:
    label: str
    setup: Setup
    runs: list[Run]
    #: A label, or its start up to a bracket -> what to show in its place
    renames: Mapping[str, str] = field(default_factory=dict)

    def shown(self, label: str | None = None) -> str:
        label = label or self.label
        fits = [old for old in self.renames if f"{label} (".startswith((f"{old} (", f"{old} ["))]
        old = max(fits, key=len, default="")
        return self.renames.get(old, "") + label[len(old) :]

    def has(self, detail: str) -> bool:
        return any(r.details.get(detail) for run in self.runs for r in [run, *run.more_sizes])


@dataclass(eq=False)
class Experiment:
    label: str
    dataset: str
    #: With no environments if no job has a record.
    data: Data
    rows: list[Row]

    @property
    def fixed(self) -> bool:
        """True if a job stands for all test environments, or if no record says otherwise."""
        return bool(self.data.roles) or not self.data.environments

    @property
    def regresses(self) -> bool:
        return self.data.regresses

    @property
    def measure(self) -> str:
        """The name of its score, in a sentence."""
        return "RMSE" if self.regresses else "accuracy"

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and otherwise -1."""
        return -1 if self.regresses else 1

    def kept(self, recorded: float) -> float:
        """A record's score, as hundredths of what tables show."""
        return -recorded / 100 if self.regresses else recorded

    @cached_property
    def test_envs(self) -> list[int]:
        """Every environment that a complete sweep tests on."""
        everything = range(len(self.data.environments))
        return [i for i in everything if not self.fixed or self.data.roles[i] == "test"]

    @cached_property
    def separate_tests(self) -> bool:
        """True if a mean over the test environments would mislead."""
        name = registry.unmarked(self.dataset)
        entries = [entry for _, entry in registry.owned_entries("dataset") if entry.name == name]
        return bool(self.data.roles) and any(getattr(e, "separate_tests", False) for e in entries)

    @cached_property
    def uses_context(self) -> bool:
        return any(row.has("uses_context") for row in self.rows)


def group(runs: Sequence[Run], host_names: HostNames, warn: Warn) -> list[Experiment]:
    by_dataset: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_dataset[run.args["dataset"]].append(run)
    experiments = []
    algorithms = _order("algorithm")
    for dataset in sorted(by_dataset, key=_order("dataset")):
        parts = _by_data(by_dataset[dataset], host_names.get(dataset, ()))
        labels = distinct_labels([dataset] * len(parts), [_data_facets(data) for data in parts])
        for label, (data, members) in sorted(zip(labels, parts.items(), strict=True)):
            rows = _rows(members, warn)
            rows.sort(key=lambda row: (algorithms(row.setup.method.algorithm), natural(row.label)))
            experiments.append(Experiment(label, dataset, data, rows))
    return experiments


def _order(kind: registry.Kind) -> Callable[[str], tuple[int, str]]:
    """The catalogue's order, with the baseline first; unknown names come last."""
    names = dict.fromkeys([BASELINE, *registry.names(kind)])
    rank = {name: position for position, name in enumerate(names)}
    return lambda name: (rank.get(name, len(rank)), name)


def _data_facets(data: Data) -> dict[str, str]:
    def having(role: str) -> str:
        return " ".join(n for n, r in zip(data.environments, data.roles, strict=False) if r == role)

    roles = {role: having(role) or "none" for role in ("test", "val")}
    return {
        **(roles if data.fingerprint is None and data.roles else {}),
        "variant": data.variant or "none",
        "fingerprint": data.fingerprint or "unknown",
        "environments": str(len(data.environments)),
        "split": f"{seed_hash(data.environments, data.roles):08x}",
    }


def _by_data(runs: Sequence[Run], host_names: Sequence[str]) -> dict[Data, list[Run]]:
    """Runs that do not describe their data join the others, if that leaves no doubt."""
    parts: dict[Data, list[Run]] = defaultdict(list)
    for run in runs:
        if run.data and run.details:
            parts[run.data].append(run)
    described = [data for data in parts if not data.roles]
    for run in runs:
        if run.data and not run.details:
            count = len(run.data.environments)
            fits = [
                data for data in described if len(data.environments) == count and not run.data.roles
            ]
            names = tuple(host_names) if len(host_names) == count else run.data.environments
            parts[fits[0] if len(fits) == 1 else run.data._replace(environments=names)].append(run)
    if recordless := [run for run in runs if not run.data]:
        asked = {data: {setup_of(run).asked for run in parts[data]} for data in parts}
        for run in recordless:
            fits = [d for d in asked if len(asked) == 1 or setup_of(run).asked in asked[d]]
            parts[fits[0] if len(fits) == 1 else Data(None, None, (), ())].append(run)
    return parts


def _rows(runs: Sequence[Run], warn: Warn) -> list[Row]:
    pools: dict[Setup, list[Run]] = defaultdict(list)
    for run in runs:
        if not run.trained:
            pools[setup_of(run)].append(run)
    for setup in [setup for setup in pools if not setup.recorded]:
        _join_recorded(setup, pools)
    pools = {setup: _once_each(pool, warn) for setup, pool in pools.items()}
    pools |= _rescorings(runs, pools, warn)
    methods = {setup.method for setup in pools}
    names = [method_name(setup.method, methods) for setup in pools]
    labels = distinct_labels(names, [setup.facets for setup in pools], list(pools.values()))
    return [Row(label, *pool) for label, pool in zip(labels, pools.items(), strict=True)]


def _join_recorded(setup: Setup, pools: dict[Setup, list[Run]]) -> None:
    """Move the host's runs, and jobs without records, to the one row that asked for the same."""
    wanted = (setup.method.algorithm, setup.asked)
    fits = [s for s in pools if s.recorded and (s.method.algorithm, s.asked) == wanted]
    if not fits:
        return
    # The host scores in batches, so for a method that reads context its number is another one.
    joins = len(fits) == 1 and not pools[fits[0]][0].details.get("uses_context")
    for run in pools.pop(setup):
        pools[fits[0] if joins or not run.checkpoints else setup].append(run)


def _once_each(runs: Sequence[Run], warn: Warn) -> list[Run]:
    """One run for each trial, draw and set of test environments: the one that got furthest."""

    def progress(run: Run) -> tuple[bool, int]:
        return run.state is State.DONE, run.checkpoints[-1].step if run.checkpoints else -1

    fixed = any(run.data and run.data.roles for run in runs)
    kept: dict[tuple[int, ...], Run] = {}
    for run in sorted(runs, key=progress, reverse=True):
        first = kept.setdefault((run.trial, run.draw, *sorted([] if fixed else run.test_envs)), run)
        if first is not run:
            warn(
                f"{run.folder} repeats the trial and draw of {first.folder}, and is left out. "
                "A further trial needs another --trial_seed."
            )
    return _independent([kept[key] for key in sorted(kept)], warn)


def _independent(runs: Sequence[Run], warn: Warn) -> list[Run]:
    """Without those that are an earlier trial's model again, which would fake a small spread."""
    models: dict[object, Run] = {}
    for run in runs:
        losses = tuple(checkpoint.loss for checkpoint in run.checkpoints)
        model = (run.args.get("seed"), run.draw, *run.test_envs, losses)
        first = models.setdefault(model if len(set(losses) - {None}) > 1 else run, run)
        if first is not run:
            warn(
                f"{run.folder} is the very model of {first.folder}, with the same seed and losses, "
                "so it is no further trial, and is left out. Train it again with another --seed."
            )
    return list(models.values())


def _rescorings(
    runs: Sequence[Run], trained: Mapping[Setup, list[Run]], warn: Warn
) -> dict[Setup, list[Run]]:
    """Rows of what `evaluate` wrote. A re-scoring that only adds sizes joins its run instead."""
    counted = {run: setup for setup, pool in trained.items() for run in pool}
    pools: dict[Setup, dict[tuple[Run, str], Run]] = defaultdict(dict)
    for run in reversed(runs):  # The latest evaluation of a size is the one that counts.
        if not run.trained or (run.trained not in counted and run.trained.data == run.data):
            continue
        rule, setup = run.evaluation["selection"], setup_of(run)
        selected = pick_checkpoint(run.trained, rule)
        if not selected or selected.step != run.checkpoints[0].step:
            warn(
                f"{run.folder}: the evaluation of step {run.checkpoints[0].step} is left out, "
                f"since the rule {rule!r} does not choose that step. Run `evaluate` again."
            )
        elif counted.get(run.trained) == setup:
            run.trained.more_sizes.append(run)
        else:
            if setup in trained:
                setup = setup._replace(recorded=(*setup.recorded, ("re-scored", "true")))
            latest = pools[setup].setdefault((run.trained, rule), run)
            if latest is not run:
                latest.more_sizes.append(run)
    return {setup: list(pool.values()) for setup, pool in pools.items()}


def assign_versions(runs: Sequence[Run], pool_code: bool) -> None:
    """Give equal `version`s to runs that differ in nothing but commits that changed no code."""
    alike = defaultdict(list)
    for run in runs:
        if run.details and not run.trained:
            alike[run.args["dataset"], run.data, _without_version(setup_of(run))].append(run)
    for group in alike.values():
        by_code = defaultdict(list)
        for run, code in zip(group, _codes(group), strict=True):
            by_code[None if pool_code else code].append(run)
        for shared, members in by_code.items():
            commits = sorted({str(run.details.get("host") or "null") for run in members})
            version = {"host": " ".join(commits)}
            if len(by_code) > 1 and any(run.origins for run in members):
                version["code"] = str(shared)
            for run in members:
                run.version = dict(version)


def _without_version(setup: Setup) -> Setup:
    return setup._replace(recorded=tuple(f for f in setup.recorded if f[0] not in ("host", "code")))


def _codes(runs: Sequence[Run]) -> list[str]:
    # Between releases our code changes and its results do not. Within one release, it was edited.
    by_release: dict[object, set[str]] = defaultdict(set)
    for run in runs:
        by_release[run.details.get("version")] |= {origin["own_code"] for origin in run.origins}
    edited = any(len(codes) > 1 for codes in by_release.values())

    def recorded(run: Run) -> str:
        codes = (origin["code"] + f"/{origin['own_code']}" * edited for origin in run.origins)
        return "+".join(dict.fromkeys(codes))

    # Version 0.1 recorded only the commit, so its runs join those that ran that commit unedited.
    of_commit = defaultdict(set)
    for run in runs:
        if run.origins and not any(origin["host_edited"] for origin in run.origins):
            of_commit[run.details.get("host")].add(recorded(run))

    def inferred(commit: str | None) -> str:
        return min(of_commit[commit]) if len(of_commit[commit]) == 1 else f"at {commit}"

    return [recorded(run) or inferred(run.details.get("host")) for run in runs]


def version_notes(rows: Sequence[Row]) -> Iterator[str]:
    trained = {row: [r for r in row.runs if r.details and not r.trained] for row in rows}
    origins = {row: [o for run in runs for o in run.origins] for row, runs in trained.items()}
    statements = {
        "run with uncommitted edits in the checkout": [
            row for row in rows if any(origin["host_edited"] for origin in origins[row])
        ],
        "pooled across DomainBed commits": [
            row for row, runs in trained.items() if len({r.details.get("host") for r in runs}) > 1
        ],
        "its jobs ran different code, yet are shown as one": [
            row
            for row, runs in trained.items()
            if len(set(_codes(runs))) > 1 or any("+" in code for code in _codes(runs))
        ],
        "the same method under different code or commits; --pool_code pools them": [
            row for row in rows if trained[row] and _has_twin(row, rows)
        ],
    }
    for statement, members in statements.items():
        if members:
            yield f"{listing(row.label for row in members)}: {statement}."
    users: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row, runs in trained.items():
        used = {pair for origin in origins[row] for pair in origin["libraries"].items()}
        used |= {("domainbed-icrm", str(run.details.get("version"))) for run in runs}
        for library, version in sorted(used):
            users[library][version].append(row.label)
    for library, by_version in users.items():
        if len(by_version) > 1:
            found = ", ".join(f"{v} ({listing(labels, 3)})" for v, labels in by_version.items())
            yield f"The jobs ran with different versions of {library}: {found}."


def _has_twin(row: Row, rows: Sequence[Row]) -> bool:
    return sum(_without_version(other.setup) == _without_version(row.setup) for other in rows) > 1
