"""Empirical risk minimisation. Without a host it stands in for DomainBed's, and updates alike."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.base import Losses, Method, Minibatches, adam, logged
from domainbed_icrm.networks.backbone import Shape, build_backbone


class ERM(Method):
    """The modules have the host's names, so the weights of either ERM load into the other."""

    uses_context = False

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = build_backbone(input_shape, hparams)
        nonlinear = hparams["nonlinear_classifier"]
        self.classifier = classifier(self.featurizer.n_outputs, num_classes, nonlinear)
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = adam(self.network, hparams)

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> Losses:
        (loss,) = self.erm_losses(minibatches)
        self.descend(loss)
        return {"loss": logged(loss)}

    def erm_losses(self, minibatches: Minibatches) -> Iterator[Tensor]:
        yield F.cross_entropy(self.logits(minibatches), torch.cat([y for _, y in minibatches]))

    def logits(self, minibatches: Minibatches) -> Tensor:
        return self.network(torch.cat([x for x, _ in minibatches]))

    def descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        return self.network(queries).expand(len(sizes), -1, -1)


def classifier(width: int, num_classes: int, nonlinear: bool) -> nn.Module:
    if not nonlinear:
        return nn.Linear(width, num_classes)
    hidden = [nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, width // 4), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width // 4, num_classes))
