"""A domain's offset and slopes, as random effects on a regression's residuals."""

from itertools import cycle, islice, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.adapt.from_rows import Examples, Rows

#: The variances that are tried, over the noise's: of the offset, of the slope on the prediction,
#: and of the slopes on all features together.
OFFSETS, SLOPES = (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30), (0, 0.01, 0.1, 1, 10)
#: The numbers of labels that they are to serve, and the trials by which they are chosen.
LABEL_COUNTS, TRIALS, TRIAL_QUERIES = (1, 5, 20), 200, 40
MAX_FOLDS = 4
#: In deviations. A slope says little of a row that lies further out.
REACH = 5


class RandomEffects(NamedTuple):
    #: [3]: the deviations of the offset and of the two kinds of slope, over the noise's.
    sizes: Tensor
    #: [2]: the mean and the deviation of the training targets.
    targets: Tensor

    @staticmethod
    def fit(held_out: Examples, ordered: bool) -> "RandomEffects":
        """The sizes that predict best from a few labels, as they will be given.

        Each example's output is that of a model which never saw its domain.
        """
        targets = torch.stack([held_out.labels.mean(), held_out.labels.std(correction=0)])
        drawn = _trials(held_out.domains.numpy(), ordered)
        given, asked = (torch.from_numpy(np.stack(rows)) for rows in zip(*drawn, strict=True))
        context, queries = (Rows(held_out.features[i], held_out.outputs[i]) for i in (given, asked))
        labels = held_out.labels[given].masked_fill(given < 0, torch.nan)

        def error(effects: RandomEffects) -> float:
            total = 0.0
            for count in LABEL_COUNTS:
                few = Rows(*(values[:, :count] for values in context))
                found = effects.adapted(queries, few, labels[:, :count])[..., 0]
                total += float((found - held_out.labels[asked]).square().mean())
            return total

        grid = product(OFFSETS, SLOPES, SLOPES)
        return min((RandomEffects(torch.tensor(own).sqrt(), targets) for own in grid), key=error)

    def adapted(self, queries: Rows, context: Rows, labels: Tensor) -> Tensor:
        """The posterior mean [contexts, queries, 1], from labels [contexts, rows] with NaN."""
        design = self._design(context) * ~labels.isnan()[..., None]
        residuals = (labels[..., None] - context.outputs).nan_to_num()
        precision = design.mT @ design + torch.eye(design.shape[-1], device=design.device)
        effects = torch.linalg.solve(precision, design.mT @ residuals)
        return queries.outputs + self._design(queries) @ effects

    def _design(self, rows: Rows) -> Tensor:
        level = ((rows.outputs.float() - self.targets[0]) / self.targets[1]).clamp(-REACH, REACH)
        features = rows.features.clamp(-REACH, REACH) / rows.features.shape[-1] ** 0.5
        offset, slope, slopes = self.sizes
        return torch.cat([offset.expand_as(level), slope * level, slopes * features], -1)


def _trials(domains: np.ndarray, ordered: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows with labels, padded by -1, and the queries. In time, the labels come first."""
    rng, most = np.random.default_rng(0), max(LABEL_COUNTS)
    names, sizes = np.unique(domains, return_counts=True)
    trials = []
    for name in islice(cycle(names[sizes > 1] if sizes.max() > 1 else names), TRIALS):
        own = np.flatnonzero(domains == name)
        given, rest = np.split(own if ordered else rng.permutation(own), [min(most, len(own) // 2)])
        padded = np.pad(given, (0, most - len(given)), constant_values=-1)
        trials.append((padded, rng.choice(rest, TRIAL_QUERIES)))
    return trials


def held_out_predictions(examples: Examples) -> Tensor:
    """[examples, 1], from the better of two quick models, with the domains held out in turn.

    They stand in for the base, which has seen every domain and may have learnt its offset.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GroupKFold, cross_val_predict

    x, y, domains = examples.features.numpy(), examples.labels.numpy(), examples.domains.numpy()
    folds = GroupKFold(min(MAX_FOLDS, len(np.unique(domains))))
    models = Ridge(10.0), HistGradientBoostingRegressor(max_iter=60, early_stopping=False)
    found = [cross_val_predict(model, x, y, groups=domains, cv=folds) for model in models]
    return torch.from_numpy(min(found, key=lambda own: np.square(own - y).mean())).float()[:, None]
