"""A folder's results under the selection rules asked for: what `collect` and `report` show."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_icrm import records
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparams import selects_last
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.report.read.reading import read_folder
from domainbed_icrm.report.select.fork_args import account_for_fork_args
from domainbed_icrm.report.select.grouping import Experiment, HostNames, group
from domainbed_icrm.report.select.scores import Scores, score
from domainbed_icrm.report.select.selection import RULES
from domainbed_icrm.report.select.versions import assign_versions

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
