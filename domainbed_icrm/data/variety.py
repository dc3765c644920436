"""`context_variety`: training sequences that are label-shifted, or mixed with others'."""

from collections.abc import Sequence

import numpy as np

from domainbed_icrm.data.sampling import Draw, class_weights
from domainbed_icrm.data.splits import Split

#: As the scenarios' defaults: the Dirichlet's concentration, and the share of foreign examples.
ALPHA, FOREIGN = 0.1, 0.5


def varied(
    draw: Draw,
    splits: Sequence[Split],
    weights: Sequence[np.ndarray | None],
    share: float,
    length: int,
    repeats: bool,
    rng: np.random.Generator,
) -> Draw:
    """With `shifts` for each sequence of `length`, and `share` of the sequences drawn anew.

    `weights` are how likely each split's examples are in a plain draw.
    """
    numbers, rows, shifts = draw.splits.copy(), draw.rows.copy(), np.empty(len(draw), np.int64)
    for places in np.split(np.arange(len(draw)), range(length, len(draw), length)):
        shifts[places], foreign_shift = rng.integers(2**31, size=2)
        own, kind = numbers[places[0]], rng.random()
        if kind >= share or (numbers[places] != own).any():  # Pooled ones are mixed already.
            continue
        if kind < share / 2 or len(splits) == 1:
            rows[places] = _label_shifted(splits[own], weights[own], len(places), repeats, rng)
            continue
        places = places[rng.random(len(places)) < FOREIGN]
        others = (own + rng.integers(1, len(splits), len(places))) % len(splits)
        new = rng.integers([len(splits[other]) for other in others]) if len(places) else places
        if not repeats:
            first = np.unique(new * len(splits) + others, return_index=True)[1]
            places, others, new = places[first], others[first], new[first]
        numbers[places], rows[places], shifts[places] = others, new, foreign_shift
    return Draw(numbers, rows, draw.seeds, shifts)


def _label_shifted(
    split: Split, weights: np.ndarray | None, count: int, repeats: bool, rng: np.random.Generator
) -> np.ndarray:
    """On average a class is as common as in a plain draw, or a model would learn a false prior."""
    codes = np.unique(split.labels, return_inverse=True)[1]
    usual = np.bincount(codes, weights)
    shares = rng.dirichlet(ALPHA * len(usual) * usual / usual.sum())
    chances = (shares[codes] + 1e-12) * class_weights(split)
    return rng.choice(len(split), count, repeats or count > len(split), chances / chances.sum())
