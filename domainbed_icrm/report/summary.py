"""What a report opens with: what was compared, on what, and what won by how much."""

from collections.abc import Iterator
from itertools import zip_longest

from domainbed_icrm.errors import decimals_for, listing
from domainbed_icrm.report.gains import LEVEL, gain_of, plain_baselines
from domainbed_icrm.report.scores import RowScores, Scores, estimate
from domainbed_icrm.report.selection import RULES


def summary(scores: Scores) -> list[str]:
    """Two paragraphs."""
    if not (rows := [row for row in scores.rows if row.get("avg")]):
        return ["No method has a result on every test environment yet."]
    return [" ".join(_compared(scores, rows)), " ".join(_outcome(scores, rows))]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _compared(scores: Scores, rows: list[RowScores]) -> Iterator[str]:
    dataset = scores.dataset
    runs = [choice.run.trained or choice.run for row in rows for choice in row.choices.values()]
    data = _count(len(dataset.data.environments), "domain")
    if n_examples := max(run.details.get("n_examples", 0) for run in runs):
        data = f"{_count(n_examples, 'example')} in {data}"
    tested = "for testing" if dataset.fixed or len(scores.covered) == 1 else "tested in turn"
    trials = _count(max(len(row.get("avg")) for row in rows), "trial")
    yield f"{listing((row.pool.title() for row in rows), 12)} on {dataset.label}: {data},"
    yield f"{len(scores.covered):,} of them {tested}; {trials}."
    backbones = []
    for budget in (run.details.get("budget", run.details) for run in runs):
        if budget.get("frozen_backbone"):
            backbones.append(f"{budget['backbone']} (frozen)")
        elif not budget.get("at_once"):
            backbones.append(budget.get("backbone", "DomainBed's own"))
    if backbones:
        yield f"Backbone: {listing(backbones)}."
    yield f"Model selection: {RULES[scores.rule]}."


def _is_rival(row: RowScores) -> bool:
    method = row.pool.setup.method
    is_special = method.scenario or method.other_context or method.form == "batch"
    return not is_special and not row.pool.has("uses_labels")


def _outcome(scores: Scores, rows: list[RowScores]) -> Iterator[str]:
    dataset = scores.dataset
    means = {row: estimate(row.get("avg")).mean for row in list(filter(_is_rival, rows)) or rows}
    best, *others = sorted(means, key=lambda row: -dataset.sign * means[row])
    mean = means[best]
    figure = f"{mean:.{decimals_for([mean])}f}" if dataset.regresses else f"{mean:.1f}%"
    at = f" at context {best.largest}" if best.pool.has("uses_context") else ""
    what = f"the best average {dataset.measure}," if others else f"an average {dataset.measure} of"
    doubt = ", though not all of its jobs have finished" if best.marks() else ""
    yield f"{best.pool.title()}{at} has {what} {figure}{doubt}."
    bases = dict.fromkeys([*others[:1], *plain_baselines(others)[:1]])
    gains = [gain_of(scores, best, base) for base in bases]
    for gain, following in zip_longest(gains, gains[1:]):
        if gain.mean is not None:
            interval = f" ({LEVEL:.0%} interval {gain.range})" if gain.interval else ""
            yield f"Its gain over {gain.over} is {gain.amount} {gain.unit}{interval}."
            if gain.interval or not following or following.verdict != gain.verdict:
                yield gain.verdict
