"""EATA (Niu et al. 2022)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm import notices
from domainbed_icrm.adapt import descent, layers
from domainbed_icrm.adapt.base import working_copy
from domainbed_icrm.core.predictor import session
from domainbed_icrm.settings import JobSettings, Setting, number

FISHER_EXAMPLES = 2000


class EATASettings(JobSettings):
    eata_steps, eata_lr, eata_optimizer = descent.steps(), descent.rate(), descent.optimizer()
    eata_margin = Setting(0.4, number(0))
    eata_similarity = Setting(0.4, number(0))
    eata_fisher_weight = Setting(1.0, number(0))


class EATA(descent.Descent, isolates=True):
    """Lowers the entropy of rows that are confident and unlike earlier ones, and stays close to
    the weights that the training data depends on."""

    settings, prefix = EATASettings(), "eata"
    grid = (("eata_lr", descent.RATES), ("eata_similarity", (0.4, 1.0)))

    def reset(self) -> None:
        super().reset()
        #: The running mean of the kept rows' probabilities.
        self.running_mean: Tensor | None = None
        self.batch_size = 0

    def update(self, x: Tensor) -> Tensor:
        settings, logits = self.settings, self.network(x)
        self.batch_size = self.batch_size or len(x)
        entropy, p = descent.entropy(logits), logits.detach().softmax(1)
        margin = descent.entropy_margin(settings.eata_margin, logits)
        kept = entropy < margin
        if self.running_mean is not None:
            kept &= F.cosine_similarity(p, self.running_mean[None]) < settings.eata_similarity
        if not kept.any():
            session().outcomes["idle"] += 1
            return logits
        loss = ((margin - entropy.detach()).exp() * entropy)[kept].mean()
        if self.running_mean is not None and settings.eata_fisher_weight:
            # Before that, nothing has moved.
            terms = zip(self._fisher(), self.weights, self.trained, strict=False)
            drift = sum((fisher * (now - then.detach()) ** 2).sum() for fisher, now, then in terms)
            loss = loss + settings.eata_fisher_weight * drift
        self.descend(loss)
        mean = p[kept].mean(0)
        self.running_mean = mean if self.running_mean is None else self.running_mean.lerp(mean, 0.1)
        return logits

    def _fisher(self) -> list[Tensor]:
        source, memo, key = session().source, session().memo, ("fisher", self.batch_size)
        if source is None:
            notices.caveat(
                "EATA has no training inputs here, so it runs without its Fisher penalty."
            )
            return []
        if key not in memo:
            network = working_copy(self.source)
            weights = [weight.requires_grad_() for weight in self.moving(network)]
            sums, count = [torch.zeros_like(weight) for weight in weights], 0
            for x in source(FISHER_EXAMPLES, self.batch_size):
                with layers.batch_statistics(network):
                    logits = network(x)
                count += 1
                loss = F.cross_entropy(logits, logits.argmax(1))
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                sums = [total + g**2 for total, g in zip(sums, gradients, strict=True)]
            memo[key] = [total / count for total in sums]
        return memo[key]
