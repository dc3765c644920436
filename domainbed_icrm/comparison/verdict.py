"""From each domain's scores to intervals, and to the method that is recommended."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from domainbed_icrm.algorithms import CENTRED, CONSTANT, LINEAR
from domainbed_icrm.comparison.summary import LABELLED, OTHER, PLAIN, Column, Summary
from domainbed_icrm.comparison.wording import Wording
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError

#: The chance that some method's interval lies above its true gain, and so of a false claim.
RISK = 0.05
#: More domains than these would hardly narrow an interval.
SIMULATIONS, SIMULATED_DOMAINS = 10_000, 60
#: With fewer domains one of them can decide a mean, so a lead over a linear model must be in each.
ENOUGH_FOR_A_MEAN = 4
#: Methods may tie if they are closer than this: in points, or else as a share of the score.
TIE_POINTS, TIE_SHARE = 1.0, 0.02


class Gain(NamedTuple):
    """Positive is better, whatever the metric."""

    gain: float
    low: float
    high: float


class Range(NamedTuple):
    low: float
    high: float
    chance: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` gives."""

    #: The columns method, domain, scenario, context and value.
    scores: pd.DataFrame
    #: name -> what `compare` was given
    methods: dict[str, Any]
    metric: MetricEntry
    n_folds: int
    #: How many of the context's rows show their labels, in the scenario "labelled".
    labels: int
    data: Summary
    notes: list[str]
    #: The metric over all examples at once, where it is undefined in some domain.
    pooled: dict[Column, float]
    #: From a method, and whether to show progress, to its model of all the training domains.
    train: Callable[[Any, bool | None], Any] | None

    def __post_init__(self) -> None:
        if len(self.by_domain) < 2:
            raise UserError(
                f"{self.metric.name} is defined in under 2 domains. Use another metric."
            )

    def fit(self, method: Any = None, *, progress: bool | None = None) -> Any:
        """`best`, or another method, trained on all the training domains as it was measured.

        It also gives sets or intervals, which are calibrated on the held-out domains.
        """
        if self.train is None:
            raise UserError("An estimator's comparison keeps no data. Its model is `model_`.")
        return self.train(self.best if method is None else method, progress)

    @property
    def best(self) -> Any:
        """The recommended method, as `fit` takes it."""
        return self.methods[self.with_labels_over(self.recommended) or self.recommended]

    @property
    def highest(self) -> Any:
        """The method with the best mean, even if its lead may be chance; of ties, the safest."""
        names = self.names
        if len(self.by_domain) < ENOUGH_FOR_A_MEAN and LINEAR in names:
            linear = self.ranked([name for name in names if name in (LINEAR, CENTRED)])[0]
            leads = {name: (self.signed(name) > self.signed(linear)).all() for name in names}
            names = [name for name in names if name in (LINEAR, CENTRED) or leads[name]]
        found = self._safest_leader([name for name in names if name != CONSTANT] or names)
        # A learner that ties with the constant can still rank the examples.
        is_beaten = CONSTANT in names and self._loses(found, CONSTANT)
        found = CONSTANT if is_beaten else found
        return self.methods[self.with_labels_over(found) or found]

    def with_labels_over(self, rival: str) -> str | None:
        """The best way to use labels that can be fitted by name, unless it loses to `rival`."""
        ways = [name for name in self.ways_with_labels if isinstance(self.methods[name], str)]
        if not ways or self._is_behind(self.signed(ways[0], LABELLED), self.signed(rival)):
            return None
        return ways[0]

    @cached_property
    def ways_with_labels(self) -> list[str]:
        """From the best."""
        names = dict.fromkeys(self.scores.method[self.scores.scenario == LABELLED])
        return sorted(names, key=lambda name: -self.mean(self.signed(name, LABELLED)))

    @cached_property
    def expected(self) -> Range:
        """Of `best`'s score at one new domain. It follows from the domains' ranks alone."""
        way = self.with_labels_over(self.recommended)
        column = self.column(way, LABELLED) if way else self.column(self.recommended)
        scores = np.sort(self.by_domain[column])
        rank = max(1, int(RISK * (len(scores) + 1)))
        return Range(scores[rank - 1], scores[-rank], 1 - 2 * rank / (len(scores) + 1))

    @cached_property
    def recommended(self) -> str:
        """It reads context if that was shown to help, or if it would otherwise lose to centring."""
        found = self._safest_leader(self.helped or [self.baseline])
        return self._safest_leader(self.names) if self._loses(found, CENTRED) else found

    @cached_property
    def helped(self) -> list[str]:
        """Those that beat the baseline, and also themselves with another domain's context."""
        return [
            name
            for name in self.ranked(self.with_context)
            if self.interval(self.gains(name)).low > 0
            and self.interval(self.gains(name) - self.gains(name, OTHER)).low > 0
        ]

    @cached_property
    def baseline(self) -> str:
        """The best method without context, against which every gain is taken."""
        plain = [name for name in self.names if name not in self.with_context] or self.names
        return max(plain, key=lambda name: self.mean(self.signed(name, PLAIN, 0)))

    @cached_property
    def table(self) -> pd.DataFrame:
        """The mean over the domains, and its gain over the baseline with an interval."""
        rows = [
            (*column, self.metric.name, self.mean(values), *self.interval(self.gains(*column)))
            for column, values in self.by_domain.items()
        ]
        headings = ["method", "scenario", "context", "metric", "value", *Gain._fields]
        return pd.DataFrame(rows, columns=headings)

    @cached_property
    def domains(self) -> pd.DataFrame:
        """Each domain's number of `examples`, and its score under each method."""
        every = self.scores.pivot(
            index="domain", columns=["method", "scenario", "context"], values="value"
        )
        scores = {name: every[self.column(name)] for name in self.names}
        return pd.DataFrame({"examples": self.data.sizes, **scores}, list(self.data.sizes))

    @cached_property
    def by_domain(self) -> pd.DataFrame:
        """A row for each domain that has a score, and a column for each `Column`."""
        columns = ["method", "scenario", "context"]
        table = self.scores.pivot(index="domain", columns=columns, values="value").dropna()
        return table.reindex(
            columns=pd.MultiIndex.from_frame(self.scores[columns].drop_duplicates())
        )

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.scores.method[self.scores.scenario == PLAIN]))

    @cached_property
    def with_context(self) -> list[str]:
        return list(dict.fromkeys(self.scores.method[self.scores.scenario == OTHER]))

    @cached_property
    def context(self) -> int:
        return int(self.scores.context.max())

    def column(self, method: str, scenario: str = PLAIN, size: int | None = None) -> Column:
        """By default, with the whole context that the method reads."""
        if size is None:
            size = self.context if method in self.with_context or scenario == LABELLED else 0
        return method, scenario, size

    def signed(self, method: str, scenario: str = PLAIN, size: int | None = None) -> pd.Series:
        """Each domain's score, with the sign that makes higher better."""
        scores = self.by_domain[self.column(method, scenario, size)]
        return scores if self.metric.higher_is_better else -scores

    def gains(self, method: str, scenario: str = PLAIN, size: int | None = None) -> pd.Series:
        """In each domain."""
        return self.signed(method, scenario, size) - self.signed(self.baseline, PLAIN, 0)

    def ranked(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: -self.mean(self.signed(name)))

    def mean(self, by_domain: pd.Series) -> float:
        return float((self._weights * by_domain).sum())

    def interval(self, differences: pd.Series) -> Gain:
        mean, count = self.mean(differences), self._effective_count
        variance = ((self._weights * (differences - mean)) ** 2).sum() * count / (count - 1)
        half = self._critical * variance**0.5
        return Gain(mean, mean - half, mean + half)

    @property
    def verdict(self) -> str:
        return self._wording.verdict

    @property
    def cells(self) -> pd.DataFrame:
        """The short table, as text."""
        return self._wording.cells

    def __repr__(self) -> str:
        return str(self._wording)

    def to_html(self, path: str | PathLike[str]) -> Path:
        """One page that needs no other file, with a figure of each domain's gain."""
        from domainbed_icrm.report.comparison import write_page

        return write_page(self, self._wording, Path(path).expanduser())

    @property
    def _wording(self) -> Wording:
        return Wording(self)

    def _loses(self, name: str, rival: str) -> bool:
        return rival in self.names and self._is_behind(self.signed(name), self.signed(rival))

    def _is_behind(self, scores: pd.Series, rivals: pd.Series) -> bool:
        """False for a tie: the rival is neither clearly nor much better."""
        lead = self.interval(rivals - scores)
        margin = TIE_POINTS if self.metric.percent else TIE_SHARE * abs(self.mean(rivals))
        return lead.low > 0 or lead.gain > margin

    def _safest_leader(self, names: list[str]) -> str:
        leader = self.ranked(names)[0]
        return max((name for name in names if not self._loses(name, leader)), key=self._at_worst)

    def _at_worst(self, name: str) -> float:
        """The lowest of its means: with a fair context, a skewed one or none."""
        columns = [c for c in self.by_domain if c[0] == name and c[1] not in (OTHER, LABELLED)]
        return min(self.mean(self.signed(*column)) for column in columns)

    @cached_property
    def _weights(self) -> pd.Series:
        return self.data.weights(self.by_domain.index)

    @cached_property
    def _effective_count(self) -> float:
        """Kish's: as many domains of equal weight would say as much."""
        return float(1 / (self._weights**2).sum())

    @cached_property
    def _critical(self) -> float:
        """Dunnett's: the t that the luckiest of the methods, as correlated, exceeds by chance."""
        count, rng = max(2, round(self._effective_count)), np.random.default_rng(0)
        gains = [own for own in map(self.gains, self.with_context) if own.std() > 0]
        if len(gains) < 2:
            return float(stats.t.isf(RISK, count - 1))
        shape = (SIMULATIONS, min(count, SIMULATED_DOMAINS))
        draws = rng.multivariate_normal(np.zeros(len(gains)), np.corrcoef(gains), shape)
        return float(np.quantile((draws.mean(1) / stats.sem(draws, 1)).max(1), 1 - RISK))
