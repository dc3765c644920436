"""Whether a difference between two rows is more than the spread of trials and environments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.errors import UserError, decimals_for, listing
from domainbed_icrm.report.cells import Cell, Table
from domainbed_icrm.report.results import Results, named_by
from domainbed_icrm.report.scores import RowScores, Scores, join_marks
from domainbed_icrm.report.setups import ScoredMethod

LEVEL = 0.95
RESAMPLES = 4000
MIN_TRIALS = 3
MIN_ENVIRONMENTS = 3
_BOLD = (
    f"Bold: the best of its column, and those whose paired {LEVEL:.0%} interval against it "
    "holds zero."
)


@dataclass(frozen=True)
class Difference:
    """One row's gain over another, in percentage points or as a fall in RMSE."""

    label: str
    over: str
    mean: float | None
    interval: tuple[float, float] | None
    n_trials: int
    n_envs: int
    marks: str
    unit: str
    decimals: int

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


def plain_baselines(rows: Sequence[RowScores]) -> list[RowScores]:
    return [row for row in rows if row.pool.setup.method == ScoredMethod(BASELINE)]


def gains(scores: Scores) -> Iterator[Difference]:
    """Each row at its largest context, against the baseline and against itself without context."""
    rows = [row for row in scores.rows if row.choices]
    baselines = plain_baselines(rows)
    for row in rows:
        if row not in baselines:
            alike = [base for base in baselines if base.pool.setup.asked == row.pool.setup.asked]
            yield from (gain_of(scores, row, base) for base in alike or baselines)
        if row.pool.has("uses_context") and row.largest:
            yield gain_of(scores, row, row, base_size=0)


def gain_of(
    scores: Scores,
    row: RowScores,
    base: RowScores,
    size: int | None = None,
    base_size: int | None = None,
) -> Difference:
    """A size of None is that row's largest."""
    means = row.get("avg", size)
    trials = sorted(means.keys() & base.get("avg", base_size).keys())

    def matrix(of: RowScores, size: int | None) -> np.ndarray:
        by_trial = of.across(scores.covered, "env", size)
        return 100 * scores.dataset.sign * np.array([by_trial[trial] for trial in trials])

    first, second = matrix(row, size), matrix(base, base_size)
    regresses = scores.dataset.regresses
    return Difference(
        label=row.pool.title(),
        over=f"itself at context {base_size}" if base is row else base.pool.title(),
        mean=float((first - second).mean()) if trials else None,
        interval=paired_interval(first, second),
        n_trials=len(trials),
        n_envs=len(scores.covered),
        marks=join_marks([row.marks(), base.marks()]),
        unit="in RMSE" if regresses else "points",
        decimals=decimals_for([100 * mean for mean in means.values()]) if regresses else 2,
    )


def paired(results: Results, first: str, second: str) -> list[str]:
    """A sentence for each table that has both rows. `NAME@25` is a row at that context size."""
    (name, size), (base_name, base_size) = _name_and_size(first), _name_and_size(second)
    results.check_name(name)
    results.check_name(base_name)
    sentences = []
    for scores in results.scores:
        row, base = _only_row(scores, name), _only_row(scores, base_name)
        if row and base:
            sentences.append(_sentence(scores, row, base, size, base_size))
    if not sentences:
        raise UserError(f"No table has both {name!r} and {base_name!r}.")
    return sentences


def _name_and_size(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.*)@(\d+)", text, re.S)
    return (match[1], int(match[2])) if match else (text, None)


def _only_row(scores: Scores, name: str) -> RowScores | None:
    pools = named_by(name, [row.pool for row in scores.rows])
    if len(pools) > 1:
        raise UserError(f"{name!r} may be {listing(pool.label for pool in pools)}. Name one.")
    return next((row for row in scores.rows if row.pool in pools), None)


def _sentence(
    scores: Scores, row: RowScores, base: RowScores, size: int | None, base_size: int | None
) -> str:
    gain, figures = gain_of(scores, row, base, size, base_size), ""
    if gain.mean is not None:
        interval = f", {LEVEL:.0%} interval {gain.range}" if gain.interval else ""
        counts = f"{gain.n_trials} trials, {gain.n_envs} test environments"
        figures = f"{gain.amount} {gain.unit}{interval} ({counts}). "
    return (
        f"{scores.dataset.label}, selection {scores.rule}: "
        f"{row.pool.title()} at context {row.largest if size is None else size} "
        f"{'gains over' if scores.dataset.regresses else 'minus'} "
        f"{base.pool.title()} at context {base.largest if base_size is None else base_size}: "
        f"{figures}{gain.verdict}"
    )


def embolden(table: Table) -> None:
    if table.higher_is_better is None:
        return
    best_of, untested = max if table.higher_is_better else min, False
    for column in zip(*(cells for _, cells in table.rows), strict=True):
        rivals = [cell for cell in column if cell.samples]
        if len(rivals) < 2:
            continue
        best = best_of(rivals, key=lambda cell: cell.mean or 0)
        for cell in rivals:
            interval = (0, 0) if cell.mean == best.mean else _gap(best, cell)
            untested |= interval is None
            cell.bold = interval is not None and interval[0] <= 0 <= interval[1]
        table.bold_means = _BOLD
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
