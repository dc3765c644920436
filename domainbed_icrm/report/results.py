"""A folder's results under the selection rules asked for: what `collect` and `report` show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_icrm import registry
from domainbed_icrm.core import records
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.report.grouping import Dataset, Pool, group
from domainbed_icrm.report.reading import read_folder
from domainbed_icrm.report.runs import ACCURACY
from domainbed_icrm.report.scores import Scores, score
from domainbed_icrm.report.selection import RULES
from domainbed_icrm.report.setups import account_for_fork_args, assign_versions

HOST_RULES = ("training-domain", "leave-one-out", "oracle")
UNSHARED = MetricEntry(records.UNSHARED, "")


@dataclass
class Results:
    folder: Path
    n_records: int
    #: Each dataset under each of its rules.
    scores: list[Scores]
    warnings: list[str]

    @property
    def datasets(self) -> list[Dataset]:
        return list(dict.fromkeys(scores.dataset for scores in self.scores))

    def of(self, dataset: Dataset) -> list[Scores]:
        return [scores for scores in self.scores if scores.dataset is dataset]

    def check_name(self, name: str) -> None:
        pools = [pool for dataset in self.datasets for pool in dataset.pools]
        if not named_by(name, pools):
            labels = [pool.label for pool in pools]
            raise UserError(
                f"There is no row {name!r}.{nearest(name, labels)} There are {listing(labels, 20)}."
            )

    def arrange(self, names: Sequence[str], renames: Mapping[str, str]) -> None:
        """Keep only the rows of `names`, if there are any, in their order; and rename rows."""
        for name in [*names, *renames]:
            self.check_name(name)
        for dataset in self.datasets:
            if names:
                chosen = (pool for name in names for pool in named_by(name, dataset.pools))
                dataset.pools = list(dict.fromkeys(chosen))
            for pool in dataset.pools:
                pool.renames = renames
            shown = [pool.shown() for pool in dataset.pools]
            if twice := [label for label in shown if shown.count(label) > 1]:
                raise UserError(
                    f"--rename gives two rows of {dataset.label} the name {twice[0]!r}."
                )
        for scores in self.scores:
            rows = {row.pool: row for row in scores.rows}
            scores.rows = [rows[pool] for pool in scores.dataset.pools if pool in rows]
        self.scores = [scores for scores in self.scores if scores.dataset.pools]


def named_by(name: str, pools: Sequence[Pool]) -> list[Pool]:
    """The one with that label, or else all whose label goes on from it with a bracket."""
    exact = [pool for pool in pools if pool.label == name]
    return exact or [pool for pool in pools if pool.label.startswith((f"{name} (", f"{name} ["))]


def load_results(
    folder: Path,
    rules: Sequence[str] = (),
    metrics: Sequence[str] = (),
    curves: Iterable[str] = (),
    *,
    pool_code: bool = False,
) -> Results:
    """Without `rules`: the rule to report for a fixed split, and the host's three otherwise."""
    if unknown := [rule for rule in rules if rule not in RULES]:
        raise UserError(f"The selection must be one of {', '.join(RULES)}, not {unknown[0]!r}.")
    more = [e for e in dict.fromkeys(map(registry.metric, metrics)) if e.name != ACCURACY]
    reading = read_folder(folder, [*curves, *(entry.name for entry in [*more, UNSHARED])])
    warnings, refusals, scores = reading.warnings, [], []
    account_for_fork_args(reading.runs, warnings.append)
    assign_versions(reading.runs, pool_code=pool_code)
    for dataset in group(reading.runs, warnings.append):
        has_overlap = any(("metrics", UNSHARED.name) in c.arrays for c in dataset.first_checkpoints)
        for rule in dict.fromkeys(rules or _usual_rules(dataset)):
            if reason := _why_not(dataset, rule):
                refusals.append(
                    f"--selection {rule} does not apply to {dataset.label}: {reason}. "
                    f"Use {dataset.default_rule}."
                )
            else:
                scores.append(score(dataset, rule, [*more, UNSHARED] if has_overlap else more))
    if not scores:
        raise UserError(" ".join(refusals))
    rows = [row for each in scores for row in each.rows if row.choices]
    for name in (entry.name for entry in more):
        lacking = [r.pool.label for r in rows if not (r.has("env", name) or r.has("pooled", name))]
        if lacking:
            warnings.append(
                f"The records of {listing(lacking)} lack {name}, or it is undefined there. "
                "`domainbed-icrm evaluate` adds it to older jobs."
            )
    n_records = sum(len(run.checkpoints) for run in reading.runs)
    return Results(folder, n_records, scores, warnings + refusals)


def _usual_rules(dataset: Dataset) -> Sequence[str]:
    if dataset.fixed:
        return [dataset.default_rule]
    return ["last", *HOST_RULES] if dataset.selects_last else HOST_RULES


def _why_not(dataset: Dataset, rule: str) -> str | None:
    if rule == "validation" and dataset.test_envs and "val" not in dataset.data.roles:
        return "it has no validation environments"
    if rule == "leave-one-out" and dataset.data.roles:
        return "its test environments are fixed"
    return None
