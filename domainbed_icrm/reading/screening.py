"""The facts on which a column is left out or refused, or a number is read as missing.

None depends on the order of the rows.
"""

import re

import numpy as np

#: Fewer rows, or different values, could show any pattern by chance.
MIN_EVIDENCE = 10
#: With no more different values, a good predictor may order the rows as the target does.
MANY_RANKS = 30
#: A column all but gives the classes from this balanced accuracy on.
NEAR_COPY = 0.925
#: A numbering may stand for groups of rows, such as a patient's visits, of up to this size.
ROWS_PER_NUMBER = 8
#: Beside a value that is this many times the others' spread away, float32 would blur them.
TOO_LARGE = 1e7
IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(uu)?id|id[\W_].*|index|idx|level_0|row[\W_]?(no|num|number|names?))"
    r"|.*[a-z]I[dD]"
)
#: What surveys, instruments and statistics packages write in place of a measurement.
_CODES = [int(digit * length) for digit in "789" for length in range(2, 8)]
_CODES += [10**power - less for power in range(2, 6) for less in (0.1, 2, 3)]
_NEGATIVE_CODES = [1, 7, 8, 9, 99.99, 999.99, 9999.99, 32768, *_CODES]
USUAL_CODES = np.array([32767, 65535, *_CODES, *np.negative(_NEGATIVE_CODES)], np.float32)
#: How many usual steps between a column's values a code lies from them: beyond their range, or
#: below 0 where they never are.
STEPS_BEYOND, STEPS_BELOW_ZERO = 30, 5


def is_listed(values: np.ndarray, codes: np.ndarray | list[float]) -> np.ndarray:
    """In single precision, so that 999.9 is found in an array of either type."""
    with np.errstate(over="ignore"):
        return np.isin(values.astype(np.float32), np.array(codes, np.float32))


def missing_codes(values: np.ndarray) -> dict[float, int]:
    """The usual codes that lie far outside the other values, each with its number of rows."""
    if not is_listed(np.array([np.fmin.reduce(values), np.fmax.reduce(values)]), USUAL_CODES).any():
        return {}
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_code = is_listed(distinct, USUAL_CODES)
    if len(others := distinct[~is_code]) < 2:
        return {}
    low, high, step = others[0], others[-1], np.median(np.diff(others))
    away = np.maximum(low - distinct, distinct - high)
    is_far = (away > high - low) & (away > STEPS_BEYOND * step)
    is_far |= (distinct < 0) & (low >= 0) & (away > STEPS_BELOW_ZERO * step)
    found = zip(distinct[is_code & is_far], counts[is_code & is_far], strict=True)
    return {float(str(np.float32(code))): int(count) for code, count in found}


def too_large(values: np.ndarray) -> np.ndarray:
    """Which values are so far from the rest that those could no longer be told apart."""
    known = values[~np.isnan(values)]
    low, high = np.quantile(known, [0.05, 0.95], method="nearest") if len(known) else (0, 0)
    return (high > low) & (np.abs(values - low) > TOO_LARGE * float(high - low))


def is_whole(values: np.ndarray) -> bool:
    return bool((np.isnan(values) | (values == values.round())).all())


def counts_the_rows(values: np.ndarray, n_rows: int) -> bool:
    """`values` lack those of the file's `n_rows` that were left out for a missing label."""
    first = 0 if values.min() == 0 else 1
    is_in_range = values.min() >= first and values.max() < first + n_rows
    if not is_in_range or len(values) < 2 * MIN_EVIDENCE:
        return False
    return is_whole(values) and len(np.unique(values)) == len(values)


def renames_classes(values: np.ndarray, labels: np.ndarray) -> bool:
    """True if each class has one value, or a gap, and no other class has that."""
    own, of_class = np.nan_to_num(values, nan=np.inf), np.empty(labels.max() + 1)
    of_class[labels] = own
    counts = np.bincount(labels)
    # A class's first row agrees with itself in any column, so it is no evidence.
    evidence = len(labels) - max(counts.max(), len(counts))
    is_constant_in_classes = (of_class[labels] == own).all()
    return bool(
        evidence >= MIN_EVIDENCE
        and is_constant_in_classes
        and len(np.unique(own)) == np.count_nonzero(counts)
    )


def nearly_gives_classes(values: np.ndarray, labels: np.ndarray) -> bool:
    """True if each class nearly always has one value of its own, among the rows that have any."""
    known = ~np.isnan(values)
    known &= np.bincount(labels, known)[labels] > 1
    distinct, codes = np.unique(values[known], return_inverse=True)
    counts = np.bincount(labels[known], minlength=1)
    n_classes = np.count_nonzero(counts)
    if known.sum() - counts.max() < MIN_EVIDENCE or len(distinct) > n_classes + MIN_EVIDENCE:
        return False
    pairs, sizes = np.unique(codes * len(counts) + labels[known], return_counts=True)
    recall_by_value = np.zeros(len(distinct))
    np.maximum.at(recall_by_value, pairs // len(counts), sizes / counts[pairs % len(counts)])
    return bool(np.sort(recall_by_value)[-n_classes:].sum() >= NEAR_COPY * n_classes)


def numbers_sorted_classes(values: np.ndarray, labels: np.ndarray, domains: np.ndarray) -> bool:
    """True if, in each domain, the values name rows and keep each class together."""
    known = ~np.isnan(values)
    keys = np.stack([labels[known], values[known], domains[known]])
    keys = keys[:, np.lexsort(keys)]
    labels, values, domains = keys[:, np.diff(keys, prepend=np.nan).any(0)]
    runs_through_file = len(np.unique(values)) * ROWS_PER_NUMBER >= known.sum()
    restarts_in_each_domain = 2 * len(values) >= known.sum()
    if not (runs_through_file or restarts_in_each_domain):
        return False
    n_changes = np.count_nonzero((np.diff(labels) != 0) & (np.diff(domains) == 0))
    pairs, sizes = np.unique(domains * (labels.max(initial=0) + 1) + labels, return_counts=True)
    domain_of_pair = (pairs // (labels.max(initial=0) + 1)).astype(int)
    by_chance = (sizes * (1 - sizes / np.bincount(domain_of_pair, sizes)[domain_of_pair])).sum()
    # Even in a sorted file, each class but a domain's first must begin somewhere.
    needed = len(pairs) - len(np.unique(domain_of_pair))
    spare = by_chance - needed
    return bool(spare >= 2 * MIN_EVIDENCE and n_changes - needed <= 2 * (1 - NEAR_COPY) * spare)


def ranks_as_targets(values: np.ndarray, targets: np.ndarray) -> bool:
    """True if the two order the rows alike, and where one has ties the other runs on unbroken."""
    known = ~np.isnan(values)
    values, targets = values[known], targets[known]
    if len(values) < 2 * MIN_EVIDENCE:
        return False
    if values[targets.argmin()] > values[targets.argmax()]:
        values = -values
    order = np.lexsort((values, targets))
    steps = np.diff([values[order], targets[order]])
    if (steps[0] < 0).any() or (steps > 0).all(0).sum() < 2:
        return False
    return _fills_steps(values, targets) and _fills_steps(targets, values)


def _fills_steps(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Rounded values are spread evenly over their step, with a variance of a twelfth of its square.

    A strong predictor, such as a quantity for a price, leaves gaps between its groups of targets.
    """
    off_mean, groups, means = _within_ties(fine, coarse)
    if len(np.unique(fine)) < 2.5 * len(means):
        return True
    in_steps = off_mean / np.gradient(means)[groups]
    return bool(12 * np.square(in_steps).sum() > 0.7 * (len(fine) - len(means)))


def rescales_targets(values: np.ndarray, targets: np.ndarray) -> bool:
    """True if one is a line in the other, or in its logarithm, but for rounding."""
    known = ~np.isnan(values)
    values, targets = values[known].astype(float), targets[known].astype(float)
    with np.errstate(all="ignore"):
        pairs = [(values, targets)]
        pairs += [(log(values), targets) for log in (np.log, np.log1p)]
        pairs += [(values, log(targets)) for log in (np.log, np.log1p)]
        return any(
            1 - np.corrcoef(a, b)[0, 1] ** 2 <= 1e-4 + 2 * (_lost(a, b) + _lost(b, a))
            for a, b in pairs
        )


def _lost(fine: np.ndarray, coarse: np.ndarray) -> float:
    """The share of the variance of `fine` that lies within the ties of `coarse`."""
    return float(_within_ties(fine, coarse)[0].var() / fine.var())


def _within_ties(fine: np.ndarray, coarse: np.ndarray) -> tuple[np.ndarray, ...]:
    """`fine` less its mean in each group of equal `coarse`; each row's group; and those means."""
    groups = np.unique(coarse, return_inverse=True)[1]
    means = np.bincount(groups, fine) / np.bincount(groups)
    return fine - means[groups], groups, means
