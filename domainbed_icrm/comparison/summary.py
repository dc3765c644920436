"""What was compared: the scenarios, the file, the label, the features and the domains."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_icrm.domains import Domains
from domainbed_icrm.reading.rows import RowDataset, TableRows

#: The context is the domain's own; has random class shares; or, as a control, is another's.
PLAIN, SKEWED, OTHER = "plain", "skewed", "other"
#: The domain's own context, of which some rows show their labels.
LABELLED = "labelled"
#: A method, a scenario and a context size.
Column = tuple[str, str, int]
#: A column's numbers are put into so many bins, of so many rows at most, to see what it explains.
BINS, ROWS = 20, 20_000
MOST = 0.5
#: A domain of this many examples counts half as much as a very large one.
HALF_WEIGHT = 50


@dataclass(frozen=True)
class Summary:
    #: Each domain's number of examples.
    sizes: dict[str, int]
    #: The name of the file, the folder or the dataset. Data that was given in Python has none.
    file: str | None = None
    label: str | None = None
    features: list[str] = field(default_factory=list)
    #: heading -> why it is no feature
    left_out: dict[str, str] = field(default_factory=dict)
    #: The columns that alone explain most of the target's variance, each with its share.
    strong: dict[str, float] = field(default_factory=dict)

    def weights(self, domains: pd.Index) -> pd.Series:
        """As in a meta-analysis: large domains count alike, and a tiny one is mostly noise."""
        sizes = pd.Series(self.sizes)[domains]
        weights = sizes / (sizes + HALF_WEIGHT)
        return weights / weights.sum()


def summarise(data: Domains, used: Domains) -> Summary:
    """`used` is the data without the user's test domains."""
    sizes: Counter[str] = Counter()
    for env in used.environments:
        sizes[env.name] += len(env)
    dataset, folder = data.dataset, data.source.data_dir
    if not isinstance(dataset, RowDataset):
        name = Path(folder).name if dataset.is_users and folder else data.source.name
        return Summary(dict(sizes), name)
    raw = dataset.raw_data
    file = raw.source.name if isinstance(raw.source, Path) else None
    found = Summary(dict(sizes), file, str(raw.keys["label"].name))
    if not (isinstance(dataset, TableRows) and isinstance(used.dataset, TableRows)):
        return found
    features = list(dataset.reader.columns)
    left_out = {k: why for k, why in dataset.reader.left_out.items() if k not in features}
    others = dataset.table.frame.columns.difference([*features, *left_out, *dataset.table.meanings])
    unlisted = others if dataset.table.listed else []
    left_out |= dict.fromkeys(unlisted, "is not among the listed features")
    return replace(found, features=features, left_out=left_out, strong=_strong(used.dataset))


def _strong(dataset: TableRows) -> dict[str, float]:
    cells, labels = dataset.cells_for(dataset.reader), dataset.groups.labels
    rows = np.random.default_rng(0).permutation(len(labels))[:ROWS]
    shares = {}
    for name, values in cells.columns():
        ranks = pd.Series(values[rows]).rank(method="min", pct=True).fillna(2)
        bins = values[rows] if name in cells.levels else np.ceil(BINS * ranks)
        shares[name] = _explained(pd.factorize(bins)[0], labels[rows])
    ranked = pd.Series(shares, dtype=float).sort_values(ascending=False)
    return ranked[ranked > MOST].to_dict()


def _explained(bins: np.ndarray, targets: np.ndarray) -> float:
    """The share of the variance, or for classes of the Gini impurity, less what chance explains."""

    def squares_within(groups: np.ndarray) -> float:
        sizes = np.bincount(groups)
        if targets.dtype.kind == "f":
            return np.square(targets - (np.bincount(groups, targets) / sizes)[groups]).sum()
        pairs, counts = np.unique(targets * len(sizes) + groups, return_counts=True)
        return len(targets) - (counts**2 / sizes[pairs % len(sizes)]).sum()

    freedom, total = len(targets) - bins.max() - 1, squares_within(np.zeros_like(bins))
    if freedom < len(targets) / 2 or not total:
        return 0.0
    return float(1 - squares_within(bins) / freedom / (total / (len(targets) - 1)))
