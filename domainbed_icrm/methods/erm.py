"""Empirical risk minimisation. Without a host it stands in for DomainBed's, and updates alike."""

from collections.abc import Sequence

from torch import Tensor, nn

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.core.task import ANY_TASK
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.base import Loss, Method
from domainbed_icrm.networks.backbone import build_backbone


class ERM(Method, stateless=True):
    """The modules have the host's names, so the weights of either ERM load into the other."""

    tasks: Sequence[str] = ANY_TASK
    uses_context = False

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        self.featurizer = build_backbone(input_shape, self.hparams)
        nonlinear = self.settings.nonlinear_classifier
        self.classifier = classifier(self.featurizer.n_outputs, num_classes, nonlinear)
        self.network = nn.Sequential(self.featurizer, self.classifier)

    def loss(self, batch: Batch) -> Loss:
        return self.task.loss(self.logits(batch), batch.y)

    def logits(self, batch: Batch) -> Tensor:
        return self.network(batch.x)

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        return self.network(queries).expand(len(sizes), -1, -1)


def classifier(width: int, num_classes: int, nonlinear: bool) -> nn.Module:
    if not nonlinear:
        return nn.Linear(width, num_classes)
    hidden = [nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, width // 4), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width // 4, num_classes))
