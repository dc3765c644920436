"""Whether a difference between two rows is more than the spread of trials and environments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.report.cells import Cell, Table, decimals_for, marks_of
from domainbed_icrm.report.results import Results, named_by, no_such_row
from domainbed_icrm.report.scores import RowScores, Scores
from domainbed_icrm.report.setups import Method
from domainbed_icrm.report.tables import row_title

LEVEL = 0.95
RESAMPLES = 4000
MIN_TRIALS = 3
MIN_ENVIRONMENTS = 3
_PLAIN_BASELINE = Method(BASELINE, None, "protocol", False)


@dataclass(frozen=True)
class Gain:
    """In percentage points, or as a fall in RMSE."""

    label: str
    over: str
    mean: float | None
    interval: tuple[float, float] | None
    n_trials: int
    n_envs: int
    marks: str
    unit: str = "points"
    decimals: int = 2

    @property
    def amount(self) -> str:
        return ("X" if self.mean is None else f"{self.mean:+.{self.decimals}f}") + self.marks

    @property
    def range(self) -> str:
        return " to ".join(f"{end:+.{self.decimals}f}" for end in self.interval or ()) or "none"

    @property
    def verdict(self) -> str:
        if self.mean is None:
            return "Cannot tell: no trial has both numbers."
        if self.interval is None and self.n_trials >= MIN_TRIALS:
            return "Cannot tell: every trial gave the very same difference."
        if self.interval is None:
            return f"Too few trials to tell: {self.n_trials}, where {MIN_TRIALS} are needed."
        low, high = self.interval
        found = "Better" if low > 0 else "Worse" if high < 0 else "No clear difference"
        if self.n_envs >= MIN_ENVIRONMENTS:
            return f"{found}."
        these = "this test environment" if self.n_envs == 1 else "these test environments"
        return f"{found} on {these}; too few environments to tell for others."


def paired_interval(first: np.ndarray, second: np.ndarray) -> tuple[float, float] | None:
    """An interval for the mean of `first - second` [trial, environment]; None without a spread.

    Trials and environments are resampled, each as a whole. The percentiles of a bootstrap of
    three trials are far too narrow, so its standard deviation goes into a Student interval.
    """
    differences = first - second
    if len(differences) < MIN_TRIALS:
        return None
    if differences.shape[1] < MIN_ENVIRONMENTS:
        differences = differences.mean(axis=1, keepdims=True)
    if np.ptp(differences) <= 1e-11 * np.abs([first, second]).max():  # No more than rounding.
        return None
    rng = np.random.default_rng(0)

    def weights(count: int) -> np.ndarray:
        draws = max(1, count - 1)  # One fewer than there are makes the variance unbiased.
        return rng.multinomial(draws, np.full(count, 1 / count), RESAMPLES) / draws

    n_trials, n_envs = differences.shape
    spread = ((weights(n_trials) @ differences) * weights(n_envs)).sum(axis=1).std()
    half = float(stats.t.ppf((1 + LEVEL) / 2, _degrees_of_freedom(differences)) * spread)
    return float(differences.mean()) - half, float(differences.mean()) + half


def _degrees_of_freedom(differences: np.ndarray) -> float:
    """Satterthwaite's, for the sum of the variance between trials and between environments."""
    margins = [differences.mean(axis=1), differences.mean(axis=0)]
    parts = [(m.var(ddof=1) / len(m), len(m) - 1) for m in margins if len(m) > 1]
    weighted = sum(variance**2 / freedom for variance, freedom in parts)
    total = sum(variance for variance, _ in parts)
    return float(total**2 / weighted) if weighted > 0 else len(differences) - 1


def plain_baselines(rows: list[RowScores]) -> list[RowScores]:
    return [row for row in rows if row.row.setup.method == _PLAIN_BASELINE]


def gains(scores: Scores) -> Iterator[Gain]:
    """Each row at its largest context, against the baseline and against itself without context."""
    rows = [row for row in scores.rows if row.choices]
    baselines = plain_baselines(rows)
    for row in rows:
        if row.row.setup.method != _PLAIN_BASELINE:
            alike = [erm for erm in baselines if erm.row.setup.asked == row.row.setup.asked]
            for erm in alike or baselines:
                yield gain_of(scores, row, erm, erm.largest, row_title(erm))
        if row.row.has("uses_context") and row.largest:
            yield gain_of(scores, row, row, 0, "itself at context 0")


def gain_of(
    scores: Scores,
    row: RowScores,
    base: RowScores,
    base_size: int,
    over: str,
    size: int | None = None,
) -> Gain:
    size = row.largest if size is None else size
    trials = sorted(row.get("avg", size).keys() & base.get("avg", base_size).keys())

    def matrix(of: RowScores, size: int) -> np.ndarray:
        return np.array([[of.get("env", size, env)[t] for env in scores.covered] for t in trials])

    scale = 100 * scores.experiment.sign
    first, second = scale * matrix(row, size), scale * matrix(base, base_size)
    found = Gain(
        row_title(row),
        over,
        float((first - second).mean()) if trials else None,
        paired_interval(first, second),
        len(trials),
        len(scores.covered),
        marks_of(row.troubled() + base.troubled()),
    )
    if not scores.experiment.regresses:
        return found
    decimals = decimals_for([100 * value for value in row.get("avg", size).values()])
    return replace(found, unit="in RMSE", decimals=decimals)


def paired(results: Results, first: str, second: str) -> Iterator[str]:
    """A sentence for each table that has both rows. `NAME@25` is a row at that context size."""
    rows = [row for experiment in results.experiments for row in experiment.rows]
    wanted = [re.fullmatch(r"(.*?)(?:@(\d+))?", text, re.S) for text in (first, second)]
    names, sizes = zip(*(match.groups() for match in wanted if match), strict=True)
    for name in names:
        if not named_by(name, rows):
            raise no_such_row(name, rows)
    n_found = 0
    for scores in results.scores:
        fitting = [named_by(name, [row.row for row in scores.rows]) for name in names]
        for name, own in zip(names, fitting, strict=True):
            if len(own) > 1:
                raise UserError(f"{name!r} may be {listing(row.label for row in own)}. Name one.")
        if not all(fitting):
            continue
        row, base = (next(r for r in scores.rows if r.row is own[0]) for own in fitting)
        size, base_size = (
            int(s) if s else r.largest for s, r in zip(sizes, (row, base), strict=True)
        )
        gain = gain_of(scores, row, base, base_size, row_title(base), size)
        figures = "" if gain.mean is None else f"{gain.amount} {gain.unit}"
        if gain.interval:
            figures += f", {LEVEL:.0%} interval {gain.range}"
        if figures:
            figures += f" ({gain.n_trials} trials, {gain.n_envs} test environments). "
        n_found += 1
        yield (
            f"{scores.experiment.label}, selection {scores.rule}: {gain.label} at context {size} "
            f"{'gains over' if scores.experiment.regresses else 'minus'} "
            f"{gain.over} at context {base_size}: {figures}{gain.verdict}"
        )
    if not n_found:
        raise UserError(f"No table has both {names[0]!r} and {names[1]!r}.")


def embolden(table: Table) -> None:
    if table.higher_is_better is None:
        return
    sign, untested = 1 if table.higher_is_better else -1, False
    for column in range(len(table.columns) - 1):
        rivals = [cells for _, cells in table.rows if cells[column].samples]
        if len(rivals) < 2:
            continue
        best = max((cells[column] for cells in rivals), key=lambda c: sign * (c.mean or 0))
        for cells in rivals:
            interval = (0, 0) if cells[column].mean == best.mean else _gap(best, cells[column])
            untested |= interval is None
            if interval and interval[0] <= 0 <= interval[1]:
                cells[column] = replace(cells[column], bold=True)
        table.bold_means = (
            f"Bold: the best of its column, and those whose paired {LEVEL:.0%} interval against it "
            "holds zero."
        )
    if untested:
        table.bold_means += (
            f" Cells that share fewer than {MIN_TRIALS} trials with it are untested."
        )


def _gap(best: Cell, other: Cell) -> tuple[float, float] | None:
    trials = sorted(best.samples.keys() & other.samples.keys())
    if len({len(cell.samples[trial]) for cell in (best, other) for trial in trials}) > 1:
        return None  # A metric is defined in other environments for the one than for the other.
    return paired_interval(
        np.array([best.samples[t] for t in trials]), np.array([other.samples[t] for t in trials])
    )
