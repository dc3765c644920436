"""From each domain's scores to intervals, and to a verdict in words."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.report.cells import decimals_for
from domainbed_icrm.report.formats import printable

#: The context is the domain's own; has random class shares; or, as a control, is another's.
PLAIN, SKEWED, OTHER = "plain", "skewed", "other"
#: The chance that some method's interval lies above its true gain, and so of a false claim.
RISK = 0.05
#: More domains than these would hardly narrow an interval.
SIMULATIONS, SIMULATED_DOMAINS = 10_000, 60
#: With fewer domains, only a very large gain can be told from chance.
FEW_DOMAINS = 6
MAX_NOTES = 8


class Gain(NamedTuple):
    """Positive is better, whatever the metric."""

    gain: float
    low: float
    high: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` gives. Every domain counts the same, whatever its size."""

    #: The columns method, domain, scenario, context and value.
    scores: pd.DataFrame
    #: name -> what `compare` was given
    methods: dict[str, Any]
    metric: MetricEntry
    n_folds: int
    n_examples: int
    notes: list[str]

    def __post_init__(self) -> None:
        if len(self.by_domain) < 2:
            raise UserError(
                f"{self.metric.name} is defined in under 2 domains. Use another metric."
            )

    @cached_property
    def by_domain(self) -> pd.DataFrame:
        """A row for each domain, and a column for each method, scenario and context size."""
        columns = ["method", "scenario", "context"]
        table = self.scores.pivot_table("value", "domain", columns).dropna()
        order = pd.MultiIndex.from_frame(self.scores[columns].drop_duplicates())
        return table.reindex(columns=order)

    @cached_property
    def context(self) -> int:
        return int(self.scores.context.max())

    @cached_property
    def with_context(self) -> list[str]:
        return list(dict.fromkeys(self.scores.method[self.scores.context > 0]))

    @cached_property
    def baseline(self) -> str:
        """The best method without context, against which every gain is taken."""
        names = list(dict.fromkeys(self.scores.method))
        plain = [name for name in names if name not in self.with_context] or names
        return max(plain, key=lambda name: self._signed(name, PLAIN, 0).mean())

    def gains(self, method: str, scenario: str = PLAIN, size: int | None = None) -> pd.Series:
        """In each domain."""
        size = self.context * (method in self.with_context) if size is None else size
        return self._signed(method, scenario, size) - self._signed(self.baseline, PLAIN, 0)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The mean over the domains, and its gain over the baseline with an interval."""
        rows = [
            (*key, self.metric.name, values.mean(), *self.interval(self.gains(*key)))
            for key, values in self.by_domain.items()
        ]
        columns = ["method", "scenario", "context", "metric", "value", *Gain._fields]
        return pd.DataFrame(rows, columns=columns)

    @cached_property
    def helped(self) -> list[str]:
        """Those that beat the baseline, and also themselves with another domain's context."""
        return [
            name
            for name in self._ranked(self.with_context)
            if self.interval(self.gains(name)).low > 0
            and self.interval(self.gains(name) - self.gains(name, OTHER)).low > 0
        ]

    @property
    def best(self) -> Any:
        """What to give `fit`: a method with context only if that has been shown to help."""
        return self.methods[self.helped[0] if self.helped else self.baseline]

    @property
    def highest(self) -> Any:
        """The method with the best mean, even if its lead may be chance."""
        return self.methods[self._ranked([self.baseline, *self.with_context])[0]]

    @property
    def verdict(self) -> str:
        return " ".join(self._sentences())

    def interval(self, differences: pd.Series) -> Gain:
        half = self._critical * differences.sem()
        return Gain(mean := differences.mean(), mean - half, mean + half)

    def number(self, value: float, sign: str = "") -> str:
        """With one decimal in percent, and otherwise with about four digits of the scores."""
        decimals = 1 if self.metric.percent else decimals_for(self.by_domain.mean().tolist())
        return f"{value:{sign}.{decimals}f}"

    @property
    def heading(self) -> str:
        unit = " in percent" if self.metric.percent else ""
        return (
            f"Mean {self.metric.name}{unit} over {len(self.by_domain):,} held-out domains "
            f"({self.n_examples:,} examples, {self.n_folds} folds)."
            + " Lower is better."
            * (not self.metric.higher_is_better)
        )

    @property
    def cells(self) -> pd.DataFrame:
        """The short table, as text."""
        size, means = self.context, self.by_domain.mean()
        titles = {
            (PLAIN, 0): "No context",
            (PLAIN, size): f"Context {size}" if size else "No context",
            (SKEWED, size): "Skewed",
            (OTHER, size): "Another's",
        }
        rows = {
            name: {
                t: self.number(means[(name, *k)]) for k, t in titles.items() if (name, *k) in means
            }
            for name in dict.fromkeys(self.scores.method)
        }
        table = pd.DataFrame(list(rows.values()), list(map(printable, rows))).fillna("")
        gains = [self._gain(name) if self.gains(name).any() else "" for name in rows]
        return table.assign(**{f"Gain over {printable(self.baseline)}": gains})

    @property
    def shown_notes(self) -> list[str]:
        more = len(self.notes) - MAX_NOTES
        return self.notes[:MAX_NOTES] + [f"`notes` has {more} more."] * (more > 0)

    def __repr__(self) -> str:
        def wrapped(text: str) -> str:
            return textwrap.fill(printable(text), 100, break_on_hyphens=False)

        parts = [wrapped(self.heading), self.cells.to_string(), wrapped(self.verdict)]
        notes = "\n".join(wrapped(f"Note: {note}") for note in self.shown_notes)
        return "\n\n".join(filter(None, [*parts, notes]))

    def to_html(self, path: str | PathLike[str]) -> Path:
        """One page that needs no other file, with a figure of each domain's gain."""
        from domainbed_icrm.comparison.page import write_page  # It loads matplotlib.

        return write_page(self, Path(path).expanduser())

    @cached_property
    def _critical(self) -> float:
        """Dunnett's: the t that the luckiest of the methods, as correlated, exceeds by chance."""
        freedom, rng = len(self.by_domain) - 1, np.random.default_rng(0)
        gains = [own for own in map(self.gains, self.with_context) if own.std() > 0]
        if len(gains) < 2:
            return float(stats.t.isf(RISK, freedom))
        count = min(freedom + 1, SIMULATED_DOMAINS)
        draws = rng.multivariate_normal(
            np.zeros(len(gains)), np.corrcoef(gains), (SIMULATIONS, count)
        )
        return float(np.quantile((draws.mean(1) / stats.sem(draws, 1)).max(1), 1 - RISK))

    def _signed(self, *column: object) -> pd.Series:
        return self.by_domain[column] * (1 if self.metric.higher_is_better else -1)

    def _ranked(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: -self.gains(name).mean())

    def _gain(self, name: str, scenario: str = PLAIN) -> str:
        gain, low, high = (self.number(v, "+") for v in self.interval(self.gains(name, scenario)))
        return f"{gain} ({low} to {high})"

    def _sentences(self) -> Iterator[str]:
        count, baseline = len(self.by_domain), self.baseline
        if not self.with_context:
            yield f"No method that reads context was tried. Of the others, use {baseline}."
            return
        name = (self.helped or self._ranked(self.with_context))[0]
        gains, unit = self.gains(name), "in points" if self.metric.percent else self.metric.name
        yield "Context helps." if self.helped else "There is no evidence that context helps."
        yield (
            f"Against {baseline}, the best method that reads none, the gain of {name} is "
            f"{self._gain(name)} "
            f"{'points' if self.metric.percent else f'in {unit}'}. It is better in "
            f"{(gains > 0).sum():,} of {count:,} domains."
        )
        if self.helped and (name, SKEWED, self.context) in self.by_domain:
            if self.gains(name, SKEWED).mean() < 0:
                yield (
                    f"With a skewed context the gain is {self._gain(name, SKEWED)}, so give it a "
                    "fair sample of the domain."
                )
        elif not self.helped and self.interval(gains).low > 0:
            yield "But it is not clearly worse with another domain's context."
        elif not self.helped and count < FEW_DOMAINS:
            yield f"With only {count} domains, a real gain could go unseen."
        yield f"Use {name if self.helped else baseline}."
