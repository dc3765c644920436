"""Baselines that are fitted in one go: scikit-learn fits them, and torch predicts."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.core.task import Regression
from domainbed_icrm.data.environment import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import AtOnceSettings, FittedAtOnce
from domainbed_icrm.settings import POSITIVE, Setting, integer

#: The most numbers in an input. More are pixels, which need a network.
MAX_WIDTH = 20_000
#: The logit of a class that training lacks.
NEVER = -30.0


class Constant(FittedAtOnce, stateless=True):
    """The training mean, or the classes' shares in training, whatever the input."""

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.bias.repeat(x.shape[0], 1)

    @torch.no_grad()
    def fit(self, splits: Sequence[Split], seed: int) -> None:
        if not isinstance(self.task, Regression):  # There, an output of 0 is the training mean.
            labels = torch.from_numpy(np.concatenate([split.labels for split in splits]))
            shares = labels.bincount(minlength=len(self.bias)) / len(labels)
            self.bias.copy_(shares.log().clamp_min(NEVER))


class FittedByScikitLearn(FittedAtOnce):
    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        self.width, self.n_outputs = math.prod(input_shape), num_classes
        if self.width > MAX_WIDTH:
            raise UserError(
                f"{type(self).__name__} takes up to {MAX_WIDTH:,} numbers an example, and these "
                f"have {self.width:,}. Give it the features of a frozen encoder."
            )

    @torch.no_grad()
    def fit(self, splits: Sequence[Split], seed: int) -> None:
        from sklearn.exceptions import ConvergenceWarning

        inputs = [split.env.load(split.indices) for split in splits]
        y = torch.from_numpy(np.concatenate([split.labels for split in splits]))
        if not inputs[0].is_floating_point():
            raise UserError(f'{type(self).__name__} needs numbers. Set "freeze_backbone": true.')
        if len(y.unique()) < 2:
            raise UserError(f"{type(self).__name__} needs two classes in the training data.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            self.fit_domains(inputs, self.task.scaled(y).numpy(), splits[0].env.ordered, seed)

    def fit_domains(self, inputs: list[Tensor], y: np.ndarray, ordered: bool, seed: int) -> None:
        """`inputs` has each domain's, and `y` the targets of them all."""
        raise NotImplementedError

    def _classifier_options(self) -> dict[str, Any]:
        return {"class_weight": "balanced" if self.settings.class_balanced else None}

    def _places(self, fitted: Any) -> tuple[list[int], Tensor]:
        """The output of each of scikit-learn's, and each output's start. Two classes have one."""
        if isinstance(self.task, Regression):
            return [0], torch.zeros(1)
        classes, start = fitted.classes_.tolist(), torch.full((self.n_outputs,), NEVER)
        start[classes] = 0
        return classes[1:] if len(classes) == 2 else classes, start


class TreeSettings(AtOnceSettings):
    tree_rounds = Setting(100, integer(1, 10_000))
    tree_rate = Setting(0.1, POSITIVE, lambda r: 10 ** r.uniform(-1.7, -0.5))


#: scikit-learn's trees have up to 31 leaves. With this depth each is one pass of fixed length.
N_NODES, MAX_DEPTH = 61, 12
#: Past this many features times classes, finding the splits takes nearly all of the time.
WIDE, FEW_BINS = 1000, 32


class BoostedTrees(FittedByScikitLearn, stateless=True):
    """Histogram gradient boosting. A leaf's children are itself."""

    settings = TreeSettings()
    feature: Tensor
    threshold: Tensor
    children_of: Tensor
    value: Tensor

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        super()._build_for(input_shape, num_classes)
        self.bias = nn.Parameter(torch.zeros(num_classes))
        n_nodes = self.settings.tree_rounds * num_classes * N_NODES
        self.register_buffer("feature", torch.zeros(n_nodes, dtype=torch.int64))
        self.register_buffer("threshold", torch.zeros(n_nodes))
        self.register_buffer("children_of", torch.arange(n_nodes).repeat_interleave(2))
        self.register_buffer("value", torch.zeros(n_nodes))

    def forward(self, x: Tensor) -> Tensor:
        nodes = torch.arange(0, len(self.value), N_NODES, device=x.device).expand(x.shape[0], -1)
        for _ in range(MAX_DEPTH):
            goes_right = x.gather(1, _at(self.feature, nodes)) > _at(self.threshold, nodes)
            nodes = _at(self.children_of, 2 * nodes + goes_right.long())
        return _at(self.value, nodes).unflatten(1, (-1, self.n_outputs)).sum(1) + self.bias

    def fit_domains(self, inputs: list[Tensor], y: np.ndarray, ordered: bool, seed: int) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        settings = self.settings
        options = {"max_iter": settings.tree_rounds, "learning_rate": settings.tree_rate}
        options |= {"max_depth": MAX_DEPTH, "early_stopping": False, "random_state": seed % 2**32}
        options["max_bins"] = 255 if self.width * self.n_outputs <= WIDE else FEW_BINS
        fitted = (
            HistGradientBoostingRegressor(**options)
            if isinstance(self.task, Regression)
            else HistGradientBoostingClassifier(**options, **self._classifier_options())
        ).fit(torch.cat(inputs).flatten(1).numpy(), y)
        places, start = self._places(fitted)
        start[places] = start.new_tensor(fitted._baseline_prediction.ravel())
        self.bias.copy_(start)
        # scikit-learn has no public way to these trees; a test holds our outputs to its own.
        for number, trees in enumerate(fitted._predictors):
            for place, tree in zip(places, trees, strict=True):
                self._store(tree.nodes, (number * self.n_outputs + place) * N_NODES)

    def _store(self, nodes: np.ndarray, first: int) -> None:
        own, is_leaf = np.arange(len(nodes)), nodes["is_leaf"] == 1
        children = np.where(is_leaf, own, [nodes["left"], nodes["right"]]).T.ravel()
        # Rounded down, or an input just above a threshold could come to equal it.
        threshold = nodes["num_threshold"].astype(np.float32)
        lower = np.nextafter(threshold, np.float32(-np.inf))
        threshold = np.where(threshold > nodes["num_threshold"], lower, threshold)
        for buffer, start, values in (
            (self.feature, first, nodes["feature_idx"].astype(np.int64)),
            (self.threshold, first, threshold),
            (self.children_of, 2 * first, first + children),
            (self.value, first, np.where(is_leaf, nodes["value"], 0)),
        ):
            buffer[start : start + len(values)] = buffer.new_tensor(values)


def _at(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, in half the time."""
    return values.index_select(0, places.flatten()).view(places.shape)
