"""CoTTA (Wang et al. 2022)."""

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.adapt import descent, layers, views
from domainbed_icrm.adapt.base import working_copy
from domainbed_icrm.settings import BELOW_ONE, BOOLEAN, Setting, integer, number


class CoTTASettings(views.ViewSettings):
    cotta_steps, cotta_lr, cotta_optimizer = descent.steps(), descent.rate(), descent.optimizer()
    cotta_confidence = Setting(0.92, number(0))
    cotta_views = Setting(32, integer(1, 1000))
    cotta_momentum = Setting(0.999, BELOW_ONE)
    cotta_restore = Setting(0.01, BELOW_ONE)
    cotta_symmetric = Setting(False, BOOLEAN)


class CoTTA(descent.Descent, isolates=True):
    """A student learns from a teacher that is its own moving average, and the teacher predicts."""

    settings, prefix = CoTTASettings(), "cotta"
    grid = (("cotta_lr", descent.RATES[:2]), ("cotta_confidence", (0, 0.92)))

    @classmethod
    def moving(cls, model: nn.Module) -> list[nn.Parameter]:
        return list(model.parameters())

    def reset(self) -> None:
        super().reset()
        self.teacher, self.anchor = (working_copy(self.network) for _ in range(2))
        self.rng = np.random.default_rng(0)

    def view(self, x: Tensor) -> Tensor:
        return views.view(x, self.rng, "edge", blur_and_noise=True, mirror=self.settings.mirror)

    def update(self, x: Tensor) -> Tensor:
        settings = self.settings
        with layers.batch_statistics(self.teacher), layers.batch_statistics(self.anchor):
            target = self._target(x)
        symmetric = settings.cotta_symmetric
        loss = descent.symmetric_cross_entropy if symmetric else descent.cross_entropy
        self.descend(loss(target, self.network(x)).mean())
        versions = zip(self.teacher.parameters(), self.weights, self.trained, strict=True)
        with torch.no_grad():
            for average, weight, trained in versions:
                average.lerp_(weight, 1 - settings.cotta_momentum)
                restored = torch.as_tensor(self.rng.random(weight.shape) < settings.cotta_restore)
                weight.copy_(torch.where(restored.to(weight.device), trained, weight))
        return target

    @torch.no_grad()
    def _target(self, x: Tensor) -> Tensor:
        threshold = self.settings.cotta_confidence
        unsure = threshold and self.anchor(x).softmax(1).amax(1).mean() < threshold
        if not (unsure and views.has_views(x, type(self).__name__)):
            return self.teacher(x)
        logits = [self.teacher(self.view(x)) for _ in range(self.settings.cotta_views)]
        return torch.stack(logits).mean(0)

    def settle(self, x: Tensor) -> None:
        layers.blend_statistics(self.teacher, self.source, x, 1.0)

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        return self.teacher(x)
