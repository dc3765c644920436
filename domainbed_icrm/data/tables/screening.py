"""The columns of a table that are no features: those that number its rows or repeat its label."""

import re
from collections.abc import Collection
from functools import cache

import numpy as np

from domainbed_icrm.core.task import classes_of
from domainbed_icrm.data.contents import row_keys
from domainbed_icrm.data.leaks import by_chance
from domainbed_icrm.data.tables.cells import Cells
from domainbed_icrm.errors import UserError

KEEP = "list the features in feature_columns (in Python, features)"
#: Each column is first tried on so many rows, which rules out nearly all.
SAMPLE = 2000
#: Fewer rows than this could show any pattern by chance.
MIN_ROWS = 10
#: Measurements that should have so many ties have none once in 20,000 times.
MIN_EXPECTED_TIES = 10
#: A number may stand for a group of up to so many rows, such as a patient's visits.
MAX_ROWS_PER_NUMBER = 10
#: The balanced accuracy from which a column with a value for each class is a near copy.
NEAR_COPY = 0.925
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?id|index|idx|level_0|row[\W_]?(no|num|number))|.*[a-z]I[dD]"
)


def leaking_columns(
    cells: Cells,
    labels: np.ndarray,
    domains: list[np.ndarray],
    spared: Collection[str],
    source: str,
) -> dict[str, str]:
    """Each with the reason. `domains` has the rows of each, and `spared` are the user's choice."""
    found = {}
    sample = np.linspace(0, len(labels) - 1, min(SAMPLE, len(labels)), dtype=int)
    amounts, labels = labels if labels.dtype.kind == "f" else None, classes_of(labels)
    n_classes = labels.max() + 1
    for name, values in cells.columns():
        if name in spared:
            continue
        gaps = np.isnan(values) if name not in cells.levels else values == _empty(cells, name)
        few_values = len(np.unique(values[sample][~gaps[sample]])) <= n_classes + MIN_ROWS
        if (
            amounts is not None
            and name not in cells.levels
            and _ranks_alike(values, amounts, sample)
        ):
            found[name] = "repeats the target"
        elif few_values and _follows_from(values, labels, sample):
            found[name] = "repeats the label"
        elif (few_values and _gives_away(values, labels, ~gaps, sample)) or (
            gaps.any() and _gives_away(gaps, labels, np.ones_like(gaps), sample)
        ):
            raise UserError(
                f"{source}: the column {name!r} nearly repeats the label, by its values or by its "
                "gaps. It may be another record of the outcome, which would make every score "
                f"meaningless, or a very strong feature. Remove it, or to keep it, {KEEP}."
            )
    # A copied row has a copied number, which only shows once the other numbering is gone.
    while numbering := _numbering(cells.without(found), labels, domains, spared):
        found |= dict.fromkeys(numbering, "numbers the rows")
    return found


def _empty(cells: Cells, name: str) -> int:
    return cells.levels[name].index("") if "" in cells.levels[name] else -1


def _ranks_alike(values: np.ndarray, amounts: np.ndarray, sample: np.ndarray) -> bool:
    """True for the target in other units, rounded, or as its logarithm."""
    rows = sample[~np.isnan(values[sample])]
    steps = np.diff(values[rows][np.lexsort((values[rows], amounts[rows]))])
    falls = np.diff(values[rows][np.lexsort((-values[rows], amounts[rows]))])
    is_monotone = (steps >= 0).all() or (falls <= 0).all()
    return bool(is_monotone and np.count_nonzero(steps) >= MIN_ROWS)


def _follows_from(values: np.ndarray, labels: np.ndarray, sample: np.ndarray) -> bool:
    """True if each class has one value: a copy, a coarser label, or a class's indicator."""
    for rows in (sample, slice(None)):
        own, of_class = np.nan_to_num(values[rows], nan=np.inf), np.empty(labels.max() + 1)
        of_class[labels[rows]] = own
        if (of_class[labels[rows]] != own).any():
            return False
    # A class's first row agrees with itself in any column, so it is no evidence.
    most = max(np.unique(own, return_counts=True)[1].max(), len(np.unique(labels)))
    return len(own) - most >= MIN_ROWS


def _gives_away(
    values: np.ndarray, labels: np.ndarray, present: np.ndarray, sample: np.ndarray
) -> bool:
    """True if, among the `present` rows, each class nearly always has one value of its own."""
    for rows, limit in ((sample[present[sample]], NEAR_COPY - 0.15), (present, NEAR_COPY)):
        has_company = np.bincount(labels[rows])[labels[rows]] > 1
        classes = labels[rows][has_company]
        counts = np.bincount(classes, minlength=1)
        if len(classes) - counts.max() < MIN_ROWS:
            if rows is present:
                return False
            continue
        codes = np.unique(values[rows][has_company], return_inverse=True)[1]
        pairs, sizes = np.unique(codes * len(counts) + classes, return_counts=True)
        recall_by_value = np.zeros(codes.max() + 1)
        np.maximum.at(recall_by_value, pairs // len(counts), sizes / counts[pairs % len(counts)])
        n_classes = np.count_nonzero(counts)
        if np.sort(recall_by_value)[-n_classes:].sum() < limit * n_classes:
            return False
    return True


def _numbering(
    cells: Cells, labels: np.ndarray, domains: list[np.ndarray], spared: Collection[str]
) -> list[str]:
    largest = np.sort(max(domains, key=len))[:SAMPLE]
    sample = cells.values[largest]
    sample = sample[_originals(sample, labels[largest])]
    found, originals = [], cache(lambda: _originals(cells.values, labels))
    for (name, values), own in zip(cells.columns(), sample.T, strict=True):
        if name in spared or name in cells.levels:
            continue
        own = own[~np.isnan(own)]
        if _rises_evenly(own) or _rises_evenly(values[:SAMPLE]):
            found.append(name)
        elif len(own) and (own == own.round()).all():
            if _IDENTIFIER.fullmatch(name) and len(np.unique(values)) >= 2 * MIN_ROWS:
                found.append(name)
            elif len(np.unique(own)) * MAX_ROWS_PER_NUMBER >= len(own):
                used = originals() & ~np.isnan(values)
                parts = [values[rows[used[rows]]] for rows in domains if len(rows) >= 2 * MIN_ROWS]
                if (
                    _lacks_ties([values[used]])
                    or (parts and _lacks_ties(parts))
                    or _numbers_groups(values[used], labels[used])
                ):
                    found.append(name)
    return found


def _originals(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows are no copy of an earlier one."""
    kept = by_chance(keys := row_keys(values), labels, values)
    kept[np.unique(keys, return_index=True)[1]] = True
    return kept


def _numbers_groups(values: np.ndarray, labels: np.ndarray) -> bool:
    """True if many values each have the same number of rows, all of one class."""
    _, first, group, sizes = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True
    )
    even = np.bincount(sizes)[2:].max(initial=0) >= max(0.9 * len(sizes), 10 * MIN_ROWS)
    return bool(even and (labels[first][group] == labels).all())


def _rises_evenly(values: np.ndarray) -> bool:
    steps = np.diff(values)
    if len(values) < MIN_ROWS or not (usual := np.sort(steps)[len(steps) // 2]):
        return False
    return bool(np.mean(np.abs(steps - usual) < 0.01 * abs(usual)) >= 0.9)


def _lacks_ties(parts: list[np.ndarray]) -> bool:
    """The birthday test: measurements that lie as densely as these would often be equal."""
    gaps = np.concatenate([np.diff(np.sort(part)) for part in parts])
    if not len(steps := gaps[gaps > 0]):
        return False
    # Gaps between random values are exponential, so their mean is the median over ln 2.
    expected = len(gaps) / 2 * steps.min() * np.log(2) / np.median(steps)
    return bool(expected >= MIN_EXPECTED_TIES and len(gaps) - len(steps) <= expected / 20)
