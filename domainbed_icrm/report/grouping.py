"""Sorting runs into datasets, each with its own tables, and pools, each a row of those."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.runs import Checkpoint, Data, Run
from domainbed_icrm.report.selection import choose
from domainbed_icrm.report.setups import Setup, distinct_labels, labels_of, natural, setup_of
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.storage.migrate import selects_last

Warn = Callable[[str], None]


@dataclass(eq=False)
class Pool:
    """Runs of one setup, which differ only in trial, draw and test environments."""

    label: str
    setup: Setup
    runs: list[Run]
    #: A label, or its start up to a bracket -> what to show in its place
    renames: Mapping[str, str] = field(default_factory=dict)

    def shown(self, label: str | None = None) -> str:
        """Its label, or another for it, as the user has renamed it."""
        label = label or self.label
        fits = [old for old in self.renames if f"{label} (".startswith((f"{old} (", f"{old} ["))]
        old = max(fits, key=len, default="")
        return self.renames.get(old, "") + label[len(old) :]

    def title(self, label: str | None = None) -> str:
        return self.shown(label) + (" (uses labels)" if self.has("uses_labels") else "")

    def has(self, detail: str) -> bool:
        return any(r.details.get(detail) for run in self.runs for r in [run, *run.more_sizes])


@dataclass(eq=False)
class Dataset:
    name: str
    label: str
    data: Data
    pools: list[Pool]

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

    @property
    def factor(self) -> float:
        """From a record's score to hundredths of what tables show."""
        return -0.01 if self.regresses else 1

    @cached_property
    def test_envs(self) -> list[int]:
        """Every environment that a complete sweep tests on."""
        everything = range(len(self.data.environments))
        return [i for i in everything if not self.fixed or self.data.roles[i] == "test"]

    @cached_property
    def separate_tests(self) -> bool:
        """True if a mean over the test environments would mislead."""
        return bool(self.data.roles) and any(
            entry.name == registry.unmarked(self.name) and entry.separate_tests
            for _, entry in registry.owned_entries("dataset")
            if isinstance(entry, DatasetEntry)
        )

    @cached_property
    def uses_context(self) -> bool:
        return any(pool.has("uses_context") for pool in self.pools)

    @property
    def first_checkpoints(self) -> list[Checkpoint]:
        return [run.checkpoints[0] for pool in self.pools for run in pool.runs if run.checkpoints]

    @property
    def selects_last(self) -> bool:
        firsts = [pool.runs[0] for pool in self.pools if pool.runs[0].details]
        return bool(firsts) and all(selects_last(self.name, run.hparams) for run in firsts)

    @property
    def default_rule(self) -> str:
        """The rule to report, which is "last" where nothing at all was held out."""
        if self.selects_last or {c.validation for c in self.first_checkpoints} == {None}:
            return "last"
        return "validation" if "val" in self.data.roles else "training-domain"


def group(runs: Sequence[Run], warn: Warn) -> list[Dataset]:
    by_name: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_name[run.args["dataset"]].append(run)
    # The host's records do not hold the names of their environments.
    host = registry.host()
    host_names = host.environment_names() if host else {}
    datasets, algorithm_order = [], _order("algorithm")
    for name in sorted(by_name, key=_order("dataset")):
        parts = _by_data(by_name[name], host_names.get(name, ()))
        labels = distinct_labels([name] * len(parts), [_data_facets(data) for data in parts])
        for label, data in sorted(zip(labels, parts, strict=True)):
            pools = _pools(parts[data], warn)
            pools.sort(key=lambda p: (algorithm_order(p.setup.method.algorithm), natural(p.label)))
            datasets.append(Dataset(name, label, data, pools))
    return datasets


def _order(kind: registry.Kind) -> Callable[[str], tuple[int, str]]:
    """The catalogue's order, with the baseline first; unknown names come last."""
    names = [BASELINE, *registry.names(kind)]
    return lambda name: (names.index(name) if name in names else len(names), name)


def _data_facets(data: Data) -> dict[str, str]:
    facets = {}
    if data.roles and data.fingerprint is None:  # A fork's `--val_envs` has chosen them.
        for role in ("test", "val"):
            names = [data.environments[i] for i, own in enumerate(data.roles) if own == role]
            facets[role] = " ".join(names)
    return facets | {
        "variant": data.variant or "none",
        "fingerprint": data.fingerprint or "unknown",
        "environments": str(len(data.environments)),
        "split": f"{seed_hash(data.environments, data.roles):08x}",
    }


def _by_data(runs: Sequence[Run], host_names: Sequence[str]) -> dict[Data, list[Run]]:
    """Runs that do not describe their data join the others, if that leaves no doubt."""
    parts: dict[Data, list[Run]] = defaultdict(list)
    for run in runs:
        if run.details:
            parts[run.data].append(run)
    described = [data for data in parts if not data.roles]
    for run in runs:
        if run.checkpoints and not run.details:
            fits = [data for data in described if len(data.environments) == len(run.roles)]
            if len(fits) == 1 and not run.data.roles:
                parts[fits[0]].append(run)
            elif len(host_names) == len(run.roles):
                parts[run.data._replace(environments=tuple(host_names))].append(run)
            else:
                parts[run.data].append(run)
    if recordless := [run for run in runs if not run.checkpoints]:
        asked = {data: {setup_of(run).asked for run in parts[data]} for data in parts}
        for run in recordless:
            fits = [data for data in asked if len(asked) == 1 or setup_of(run).asked in asked[data]]
            parts[fits[0] if len(fits) == 1 else run.data].append(run)
    return parts


def _pools(runs: Sequence[Run], warn: Warn) -> list[Pool]:
    pools: dict[Setup, list[Run]] = defaultdict(list)
    for run in runs:
        if not run.trained:
            pools[setup_of(run)].append(run)
    for setup in [setup for setup in pools if not setup.recorded]:
        _join_recorded(setup, pools)
    pools = {setup: _independent(_once_each(own, warn), warn) for setup, own in pools.items()}
    pools |= _rescorings(runs, pools, warn)
    return [Pool(label, setup, pools[setup]) for setup, label in labels_of(pools).items()]


def _join_recorded(setup: Setup, pools: dict[Setup, list[Run]]) -> None:
    """Move the host's runs, and jobs without records, to the one pool that asked for the same."""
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

    fixed = any(run.data.roles for run in runs)
    kept: dict[tuple[int, ...], Run] = {}
    for run in sorted(runs, key=progress, reverse=True):
        first = kept.setdefault((run.trial, run.draw, *sorted([] if fixed else run.test_envs)), run)
        if first is not run:
            warn(
                f"{run.folder} repeats the trial and draw of {first.folder}, and is left out. "
                "A further trial needs another --trial_seed."
            )
    return [kept[key] for key in sorted(kept)]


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
    """Pools of what `evaluate` wrote. A re-scoring that only adds sizes joins its run instead."""
    counted = {run: setup for setup, pool in trained.items() for run in pool}
    pools: dict[Setup, dict[tuple[Run, str], Run]] = defaultdict(dict)
    for run in reversed(runs):  # The latest evaluation of a size is the one that counts.
        if not run.trained or (run.trained not in counted and run.trained.data == run.data):
            continue
        rule, setup = run.evaluation["selection"], setup_of(run)
        choice = choose(rule, [run.trained])
        if not choice or choice.checkpoint.step != run.checkpoints[0].step:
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
