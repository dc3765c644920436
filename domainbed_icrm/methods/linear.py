"""Logistic and ridge regression, with a penalty that is chosen on held-out training domains."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.core.task import Regression
from domainbed_icrm.methods.base import AtOnceSettings
from domainbed_icrm.methods.classical import FittedByScikitLearn
from domainbed_icrm.methods.context_norm import ScaledByContext
from domainbed_icrm.networks.context_scaling import ContextScaling
from domainbed_icrm.settings import POSITIVE, Setting, optional

#: The penalties to try, from the strongest. One decomposition gives ridge regression them all.
RIDGE_PENALTIES, LOGISTIC_PENALTIES = np.logspace(6, -4, 21), np.logspace(3.5, -1.5, 6)
#: Where nothing can be held out.
USUAL_PENALTY = 3.0
FOLDS = 4
#: The choice is made on as many rows as give so many multiplications, within these limits.
PRODUCTS, FEWEST_ROWS, MOST_ROWS = 2**26, 2000, 20_000


class LinearSettings(AtOnceSettings):
    linear_penalty = Setting[float | None](
        None, optional(POSITIVE), lambda r: 10 ** r.uniform(-2, 3)
    )


class LinearModel(FittedByScikitLearn, stateless=True):
    """Logistic or ridge regression on standardised inputs."""

    settings = LinearSettings()

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        super()._build_for(input_shape, num_classes)
        self.classifier = nn.Linear(self.width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x)

    def fit_domains(self, inputs: list[Tensor], y: np.ndarray, ordered: bool, seed: int) -> None:
        penalty = self.settings.linear_penalty or self._best_penalty(inputs, y, seed)[1]
        self._fit_with(penalty, inputs, y)

    def _fit_with(self, penalty: float, inputs: list[Tensor], y: np.ndarray) -> None:
        from sklearn.linear_model import LogisticRegression, Ridge
        from sklearn.preprocessing import StandardScaler

        x, scaler = torch.cat(inputs).flatten(1).numpy(), StandardScaler()
        if isinstance(self.task, Regression):
            fitted = Ridge(penalty).fit(scaler.fit_transform(x.astype(float)), y)
        else:
            model = LogisticRegression(C=1 / penalty, max_iter=500, **self._classifier_options())
            fitted = model.fit(scaler.fit_transform(x), y)
        places, start = self._places(fitted)
        weight = np.atleast_2d(fitted.coef_) / scaler.scale_
        self.classifier.weight.zero_()[places] = self.classifier.weight.new_tensor(weight)
        start[places] = start.new_tensor(fitted.intercept_ - weight @ scaler.mean_)
        self.classifier.bias.copy_(start)

    def _best_penalty(self, inputs: list[Tensor], y: np.ndarray, seed: int) -> tuple[float, float]:
        """The least squared error on held-out domains, and its penalty.

        For classes it is that of the probabilities. The log loss of one odd domain has no bound,
        and would choose a model that says nothing.
        """
        from sklearn.preprocessing import StandardScaler

        # Domains are dealt from the largest, so that tiny ones change no other's fold.
        sizes = np.array([len(x) for x in inputs])
        domains = np.repeat(np.argsort(-sizes, kind="stable").argsort(), sizes)
        count = np.clip(PRODUCTS // (self.width * self.n_outputs), FEWEST_ROWS, MOST_ROWS)
        rows = np.random.default_rng(seed).permutation(len(y))[:count]
        x, y = StandardScaler().fit_transform(torch.cat(inputs)[rows].flatten(1).numpy()), y[rows]
        folds = (domains[rows] if len(inputs) > 1 else np.arange(len(y))) % FOLDS
        parts = [folds == fold for fold in np.unique(folds) if len(np.unique(y[folds != fold])) > 1]
        if not parts:
            return np.inf, USUAL_PENALTY
        is_ridge = isinstance(self.task, Regression)
        penalties = RIDGE_PENALTIES if is_ridge else LOGISTIC_PENALTIES
        if self.settings.linear_penalty:
            penalties = np.array([self.settings.linear_penalty])
        errors_of = _ridge_errors if is_ridge else self._logistic_errors
        errors = np.sum([list(errors_of(x, y, held, penalties)) for held in parts], 0)
        return errors.min(), penalties[errors.argmin()]

    def _logistic_errors(
        self, x: np.ndarray, y: np.ndarray, held: np.ndarray, penalties: np.ndarray
    ) -> Iterator[float]:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(tol=1e-3, warm_start=True, **self._classifier_options())
        for penalty in penalties:
            model.set_params(C=1 / penalty).fit(x[~held], y[~held])
            wanted = y[held, None] == model.classes_
            yield np.square(model.predict_proba(x[held]) - wanted).sum()


def _ridge_errors(
    x: np.ndarray, y: np.ndarray, held: np.ndarray, penalties: np.ndarray
) -> Iterator[float]:
    mean, level = x[~held].mean(0, float), y[~held].mean()
    left, singular, right = np.linalg.svd(x[~held] - mean, full_matrices=False)
    projected, along = (x[held] - mean) @ right.T, left.T @ (y[~held] - level)
    for penalty in penalties:
        predicted = level + projected @ (along * singular / (singular**2 + penalty))
        yield np.square(predicted - y[held]).sum()


class OptionalScaling(ContextScaling):
    """It always centres, and divides by the context's deviation only if `divides` is 1."""

    def __init__(self, input_shape: Shape) -> None:
        super().__init__(input_shape)
        self.divides: Tensor
        self.register_buffer("divides", torch.ones(()))

    def spread(self, variance: Tensor) -> Tensor:
        return torch.lerp(torch.ones_like(variance), super().spread(variance), self.divides)


class CentredLinear(ScaledByContext, LinearModel, stateless=True):
    """A linear model on inputs less their context's mean, and maybe over its deviation.

    In training, a row's context is its whole domain, or in ordered data the rows just before it.
    """

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        super()._build_for(input_shape, num_classes)
        self.scaling: OptionalScaling = OptionalScaling(input_shape)

    def network(self, x: Tensor) -> Tensor:
        return self.classifier(x.flatten(1))

    def fit_domains(self, inputs: list[Tensor], y: np.ndarray, ordered: bool, seed: int) -> None:
        def scaled(divides: int) -> list[Tensor]:
            self.scaling.divides.fill_(divides)
            return [self._by_own_domain(x.to(self.scaling.mean), ordered).cpu() for x in inputs]

        tried = [(*self._best_penalty(scaled(divides), y, seed), divides) for divides in (0, 1)]
        _, penalty, divides = min(tried)
        self._fit_with(self.settings.linear_penalty or penalty, scaled(divides), y)

    def _by_own_domain(self, x: Tensor, ordered: bool) -> Tensor:
        if not ordered:
            return self._scaled(x, x)
        running, ends = self.scaling.running(x.double()), torch.arange(len(x), device=x.device)
        starts = (ends - self.default_window()).clamp_min(0)
        moments = (running[:, ends] - running[:, starts]).to(x.dtype)
        return self._in_training_units(self.scaling(x, moments))
