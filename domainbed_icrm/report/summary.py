"""What a report opens with: what was compared, on what, and what won by how much."""

from collections.abc import Iterator
from itertools import zip_longest

from domainbed_icrm.errors import listing
from domainbed_icrm.report.cells import decimals_for, marks_of
from domainbed_icrm.report.gains import LEVEL, gain_of, plain_baselines
from domainbed_icrm.report.runs import RULES
from domainbed_icrm.report.scores import RowScores, Scores, estimate
from domainbed_icrm.report.tables import row_title


def summary(scores: Scores) -> list[str]:
    """Two paragraphs."""
    if not (rows := [row for row in scores.rows if row.get("avg")]):
        return ["No method has a result on every test environment yet."]
    return [" ".join(_compared(scores, rows)), " ".join(_outcome(scores, rows))]


def _compared(scores: Scores, rows: list[RowScores]) -> Iterator[str]:
    def count(number: int, noun: str) -> str:
        return f"{number:,} {noun}{'s' * (number != 1)}"

    experiment = scores.experiment
    runs = [choice.run.trained or choice.run for row in rows for choice in row.choices.values()]
    n_examples = max(run.details.get("n_examples", 0) for run in runs)
    examples = f"{count(n_examples, 'example')} in " * bool(n_examples)
    tested = "for testing" if experiment.fixed or len(scores.covered) == 1 else "tested in turn"
    n_trials = max(len(row.get("avg")) for row in rows)
    yield (
        f"{listing(map(row_title, rows), 12)} on {experiment.label}: {examples}"
        f"{count(len(experiment.data.environments), 'domain')}, {len(scores.covered):,} of them "
        f"{tested}; {count(n_trials, 'trial')}."
    )
    budgets = [run.details.get("budget", run.details) for run in runs]
    backbones = (
        own.get("backbone", "DomainBed's own") + " (frozen)" * bool(own.get("frozen_backbone"))
        for own in budgets
        if not own.get("at_once") or own.get("frozen_backbone")
    )
    if named := listing(backbones):
        yield f"Backbone: {named}."
    yield f"Model selection: {RULES[scores.rule]}."


def _outcome(scores: Scores, rows: list[RowScores]) -> Iterator[str]:
    def mean(row: RowScores) -> float:
        return estimate(row.get("avg").values()).mean

    def is_usual(row: RowScores) -> bool:
        method = row.row.setup.method
        return row.competes and not (
            method.scenario or method.other_context or method.form == "batch"
        )

    experiment = scores.experiment
    rivals = list(filter(is_usual, rows)) or rows
    best, *others = sorted(rivals, key=lambda row: -experiment.sign * mean(row))
    digits = decimals_for([mean(best)]) if experiment.regresses else 1
    at = f" at context {best.largest}" * best.row.has("uses_context")
    marks = marks_of(best.troubled())
    yield (
        f"{row_title(best)}{at} has {'the best' if others else 'an'} average {experiment.measure}"
        f"{',' if others else ' of'} {mean(best):.{digits}f}{'%' * (not experiment.regresses)}"
        + ", though not all of its jobs have finished" * bool(marks)
        + "."
    )
    named = {row_title(row): row for row in [*others[:1], *plain_baselines(others)[:1]]}
    gains = [gain_of(scores, best, row, row.largest, name) for name, row in named.items()]
    for gain, following in zip_longest(gains, gains[1:]):
        if gain.mean is not None:
            interval = f" ({LEVEL:.0%} interval {gain.range})" if gain.interval else ""
            yield f"Its gain over {gain.over} is {gain.amount} {gain.unit}{interval}."
            if gain.interval or not following or following.verdict != gain.verdict:
                yield gain.verdict
