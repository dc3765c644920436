"""ROID (Marsden, Döbler and Yang 2024)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.adapt import descent, views
from domainbed_icrm.settings import BELOW_ONE, BOOLEAN, Setting


class ROIDSettings(views.ViewSettings):
    roid_steps, roid_lr, roid_optimizer = descent.steps(), descent.rate(), descent.optimizer()
    roid_momentum = Setting(0.99, BELOW_ONE)
    roid_consistency = Setting(True, BOOLEAN)
    roid_prior = Setting(True, BOOLEAN)


class ROID(descent.Descent, isolates=True):
    """Trains on diverse and certain rows, drifts back to the trained weights, and scales the
    logits by the batch's class shares."""

    settings, prefix = ROIDSettings(), "roid"
    grid = (("roid_lr", descent.RATES), ("roid_prior", (True, False)))

    def reset(self) -> None:
        super().reset()
        #: The running mean of the probabilities, and the last batch's smoothed class shares.
        self.running_mean: Tensor | None = None
        self.prior: Tensor | float = 1.0
        self.batch_size, self.rng = 0, np.random.default_rng(0)

    def view(self, x: Tensor) -> Tensor:
        return views.view(x, self.rng, "reflect", blur_and_noise=False, mirror=self.settings.mirror)

    def update(self, x: Tensor) -> Tensor:
        settings, logits = self.settings, self.network(x)
        self.batch_size = max(self.batch_size, len(x))  # A short batch counts for less.
        p = logits.detach().softmax(1)
        if self.running_mean is None:
            self.running_mean = torch.full_like(p[0], 1 / p.shape[1])
        diversity = _rescaled(1 - F.cosine_similarity(p, self.running_mean[None]))
        weights = (3 * diversity * _rescaled(-descent.entropy(logits.detach()))).exp()
        kept = diversity >= diversity.mean()
        self.running_mean = self.running_mean.lerp(p.mean(0), 0.1)

        q = logits[kept].softmax(1).clamp_max(0.99)
        losses = -(q * (q / (1 - q) + 1e-5).log()).sum(1)
        if settings.roid_consistency and views.has_views(x, type(self).__name__):
            viewed = self.network(self.view(x[kept]))
            losses = losses + descent.symmetric_cross_entropy(logits[kept], viewed)
        self.descend((weights[kept] * losses).sum() / self.batch_size)
        with torch.no_grad():
            for weight, trained in zip(self.weights, self.trained, strict=True):
                weight.lerp_(trained, 1 - settings.roid_momentum)
        if settings.roid_prior:
            smoothing = 1 / min(p.shape) / p.mean(0).max()
            self.prior = (p.mean(0) + smoothing) / (1 + smoothing * p.shape[1])
        return logits * self.prior

    def predict(self, x: Tensor) -> Tensor:
        return super().predict(x) * self.prior


def _rescaled(values: Tensor) -> Tensor:
    """From 0 to 1. Equal values all give 0, so each is kept with a weight of 1."""
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)
