"""A folder's results under the selection rules asked for: what `collect` and `report` show."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_icrm.core import records, registry
from domainbed_icrm.core.hparams import selects_last
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.report.grouping import Experiment, HostNames, Row, assign_versions, group
from domainbed_icrm.report.reading import read_folder
from domainbed_icrm.report.runs import RULES
from domainbed_icrm.report.scores import Scores, score
from domainbed_icrm.report.setups import account_for_fork_args

HOST_RULES = ("training-domain", "leave-one-out", "oracle")
UNSHARED = MetricEntry(records.UNSHARED, "")


@dataclass
class Results:
    folder: Path
    n_records: int
    #: Each experiment under each of its rules.
    scores: list[Scores]
    warnings: list[str]

    def of(self, experiment: Experiment) -> list[Scores]:
        return [scores for scores in self.scores if scores.experiment is experiment]

    @property
    def experiments(self) -> list[Experiment]:
        return list(dict.fromkeys(scores.experiment for scores in self.scores))


def rule_to_report(experiment: Experiment) -> str:
    """The default rule; "last" where nothing at all was held out."""
    checkpoints = [run.checkpoints[0] for r in experiment.rows for run in r.runs if run.checkpoints]
    if _selects_last(experiment) or (checkpoints and all(c.score is None for c in checkpoints)):
        return "last"
    return records.default_selection(list(experiment.data.roles))  # type: ignore[arg-type]


def _selects_last(experiment: Experiment) -> bool:
    firsts = [row.runs[0] for row in experiment.rows if row.runs[0].details]
    return bool(firsts) and all(selects_last(experiment.dataset, run.hparams) for run in firsts)


def _why_not(experiment: Experiment, rule: str) -> str | None:
    if rule == "validation" and experiment.test_envs and "val" not in experiment.data.roles:
        return "it has no validation environments"
    if rule == "leave-one-out" and experiment.data.roles:
        return "its test environments are fixed"
    return None


def load_results(
    folder: Path,
    rules: Sequence[str] = (),
    host_names: HostNames | None = None,
    pool_code: bool = False,
    metrics: Sequence[str] = (),
    curves: bool = False,
) -> Results:
    """Without `rules`: the rule to report for a fixed split, and the host's three otherwise."""
    if unknown := [rule for rule in rules if rule not in RULES]:
        raise UserError(f"The selection must be one of {', '.join(RULES)}, not {unknown[0]!r}.")
    if host_names is None:
        host_names = host.environment_names() if (host := registry.host()) else {}
    more = [e for e in dict.fromkeys(map(registry.metric, metrics)) if e.name != "accuracy"]
    reading = read_folder(folder, [entry.name for entry in [*more, UNSHARED]], curves)
    warnings, refusals, scores = reading.warnings, [], []
    account_for_fork_args(reading.runs, warnings.append)
    assign_versions(reading.runs, pool_code)
    for experiment in group(reading.runs, host_names, warnings.append):
        default = rule_to_report(experiment)
        # Where the last checkpoint is the one to report, it comes before DomainBed's rules.
        usual = (
            [default] if experiment.fixed else [*[default] * _selects_last(experiment), *HOST_RULES]
        )
        runs = [run for row in experiment.rows for run in row.runs]
        overlaps = any(UNSHARED.name in (c.metrics or {}) for r in runs for c in r.checkpoints[:1])
        for rule in dict.fromkeys(rules or usual):
            if reason := _why_not(experiment, rule):
                refusals.append(
                    f"--selection {rule} does not apply to {experiment.label}: {reason}. "
                    f"Use {default}."
                )
            else:
                scores.append(score(experiment, rule, more + [UNSHARED] * overlaps))
    if not scores:
        raise UserError(" ".join(refusals))
    for entry in more:
        lacking = [
            row.label
            for s in scores
            for row in s.rows
            if row.choices and not row.has_metric(entry.name)
        ]
        if lacking:
            warnings.append(
                f"The records of {listing(lacking)} lack {entry.name}, or it is undefined there. "
                "`domainbed-icrm evaluate` adds it to older jobs."
            )
    return Results(folder, reading.n_records, scores, warnings + refusals)


def named_by(name: str, rows: Sequence[Row]) -> list[Row]:
    """The row with that label, or else all whose label goes on from it with a bracket."""
    exact = [row for row in rows if row.label == name]
    return exact or [row for row in rows if row.label.startswith((f"{name} (", f"{name} ["))]


def arrange(results: Results, names: Sequence[str], renames: Sequence[Sequence[str]]) -> None:
    rows = [row for experiment in results.experiments for row in experiment.rows]
    for name in [*names, *(old for old, _ in renames)]:
        if not named_by(name, rows):
            raise no_such_row(name, rows)
    for row in rows:
        row.renames = {old: new for old, new in renames}  # noqa: C416
    for experiment in results.experiments:
        if names:
            chosen = (row for name in names for row in named_by(name, experiment.rows))
            experiment.rows = list(dict.fromkeys(chosen))
        shown = [row.shown() for row in experiment.rows]
        if twice := [label for label in shown if shown.count(label) > 1]:
            raise UserError(f"--rename gives two rows of {experiment.label} the name {twice[0]!r}.")
        for scores in results.of(experiment):
            scored = {own.row: own for own in scores.rows}
            scores.rows = [scored[row] for row in experiment.rows if row in scored]
    results.scores = [scores for scores in results.scores if scores.experiment.rows]


def no_such_row(name: str, rows: Sequence[Row]) -> UserError:
    labels = [row.label for row in rows]
    return UserError(
        f"There is no row {name!r}.{nearest(name, labels)} There are {listing(labels, 20)}."
    )
