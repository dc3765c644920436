"""Where the training domains' features lie, to tell when a new domain lies far outside them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from domainbed_icrm.core.outliers import OutlierRule
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.readers import Reader

#: Fewer values say little about their spread.
MIN_VALUES = 10
#: A spread is far from those of training if it is this many times narrower, or wider.
NARROWER, WIDER = 10, 5
#: A feature is stuck if a training domain would repeat one value so often with at most this chance.
STUCK = 1e-4
#: A row may be an outlier from this many half ranges on, counted from the middle of the range.
OUTLYING = 2
#: The spreads are those of at most this many training domains.
MAX_DOMAINS = 200


class Shift(NamedTuple):
    """In the feature's own units."""

    feature: str
    median: float
    training_min: float
    training_max: float
    #: "far", "stuck" or "empty"
    finding: str

    def __str__(self) -> str:
        how = {"far": f"around {self.median:.4g}", "stuck": f"stuck at {self.median:.4g}"}
        trained = f"{self.training_min:.4g} to {self.training_max:.4g}"
        return f"{self.feature!r} ({how.get(self.finding, 'empty')}, where training has {trained})"


@dataclass(frozen=True)
class Ranges:
    """Of a table's numeric columns or a signal's channels. It is stored as JSON."""

    names: list[str]
    #: Each one's place among the inputs, and the `mean` and `std` that its reader took out.
    places: list[int]
    mean: list[float]
    std: list[float]
    #: As inputs: the least and greatest value, the deviation, and the extremes of `_spread`.
    low: list[float]
    high: list[float]
    deviation: list[float]
    narrowest: list[float]
    widest: list[float]
    #: The greatest share that a single value has in a training domain.
    commonest: list[float]

    @staticmethod
    def of(readers: Sequence[Reader], splits: Sequence[Split]) -> "Ranges | None":
        if len(readers) != 1 or not (measures := readers[0].measures()):
            return None
        places, mean, std = (list(values) for values in zip(*measures.values(), strict=True))
        extremes, moments, spreads = [], [], [np.zeros(len(places))]
        shares = []
        for number, split in enumerate(splits):
            values = _values(split.env.load(split.indices).numpy(), places)
            extremes += [values.min(0), values.max(0)]
            moments.append([values.mean(0, float), np.square(values, dtype=float).mean(0)])
            if len(values) >= MIN_VALUES and not number % -(-len(splits) // MAX_DOMAINS):
                spreads.append(_spread(values))
                shares.append(_commonest_share(values))
        first, second = np.mean(moments, 0)
        deviation, widest = np.sqrt((second - first**2).clip(0)), np.max(spreads, 0)
        narrowest = np.where(spreads, spreads, widest).min(0)
        commonest = np.max(shares or [np.ones(len(places))], 0)
        found = (np.min(extremes, 0), np.max(extremes, 0), deviation, narrowest, widest, commonest)
        return Ranges(list(measures), places, mean, std, *(own.tolist() for own in found))

    def shifts(self, inputs: np.ndarray) -> Iterator[Shift]:
        """Where most of a domain's values are a deviation out of range, oddly spread or stuck."""
        places, low, high, narrow, wide = self._limits
        values = _values(inputs, places)
        is_far = 2 * ((values < low) | (values > high)).sum(0) > len(values)
        is_stuck = np.zeros_like(is_far)
        if len(values) >= MIN_VALUES:
            is_stuck = (values == values[0]).all(0) & (
                np.power(self.commonest, len(values) - 1) < STUCK
            )
            spread = _spread(values)
            is_far |= (spread > wide) | ((spread > 0) & (spread < narrow))
        for i in np.flatnonzero(is_far | is_stuck):
            found = (float(np.median(values[:, i])), self.low[i], self.high[i])
            digits = 4 - math.floor(math.log10(self.std[i]))  # The rest is rounding.
            median, *limits = (round(v * self.std[i] + self.mean[i], digits) + 0 for v in found)
            if is_stuck[i] and found[0] == 0 and self.mean[i]:  # A gap is read as the mean.
                yield Shift(self.names[i], math.nan, limits[0], limits[1], "empty")
            else:
                yield Shift(
                    self.names[i], median, limits[0], limits[1], "stuck" if is_stuck[i] else "far"
                )

    def outlier_rule(self, width: int) -> OutlierRule:
        """For vectors of that many inputs. No row within the training ranges is an outlier."""
        low, high = torch.tensor(self.low), torch.tensor(self.high)
        centre, unit = torch.zeros(width), torch.ones(width)
        centre[self.places] = (low + high) / 2
        unit[self.places] = torch.where(high > low, (high - low) / 2, 1)
        return OutlierRule(centre, unit, least=OUTLYING, factor=OUTLYING)

    @cached_property
    def _limits(self) -> tuple[np.ndarray, ...]:
        # A feature that was constant in training has taught the model nothing.
        margin = np.where(self.deviation, self.deviation, np.inf)
        wide = np.where(self.widest, WIDER * np.maximum(self.widest, margin), np.inf)
        narrow = np.divide(self.narrowest, NARROWER)
        return np.array(self.places), self.low - margin, self.high + margin, narrow, wide


def _values(inputs: np.ndarray, places: Sequence[int] | np.ndarray) -> np.ndarray:
    """[values, features]"""
    return inputs[:, places].swapaxes(1, -1).reshape(-1, len(places))


def _commonest_share(values: np.ndarray) -> np.ndarray:
    """Of at most 1,000 values of each feature."""
    ordered = np.sort(values[:: -(-len(values) // 1000)], 0)
    places = np.arange(len(ordered))[:, None]
    starts = np.maximum.accumulate(places * (np.diff(ordered, axis=0, prepend=np.nan) != 0))
    return ((places - starts).max(0) + 1) / len(ordered)


def _spread(values: np.ndarray) -> np.ndarray:
    """The width of the middle eight tenths."""
    ordered, tenth = np.sort(values, 0), len(values) // 10
    return ordered[-1 - tenth] - ordered[tenth]
