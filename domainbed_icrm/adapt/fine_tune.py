"""FineTune: what people do with a few labels. The last layer moves from where it is."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt.base import Learnt
from domainbed_icrm.adapt.from_rows import FromRows, Rows, mean_of_labelled, one_hot
from domainbed_icrm.core.predictor import Labelled
from domainbed_icrm.core.records import Search
from domainbed_icrm.settings import Hparams

STEPS = 40
#: The prior variance of a typical row's change in a logit, through the weights. The bias has 1.
FREEDOM = 3.0


class FineTune(FromRows, isolates=True):
    """In regression only the bias moves, by the labels' mean residual."""

    unlabeled_tasks = ()

    @classmethod
    def learn(
        cls, model: nn.Module, hparams: Hparams, train: Iterable[Labelled], val: Iterable[Labelled]
    ) -> tuple[Learnt, Search | None]:
        examples = cls.examples(model, train)
        assert examples
        learnt = {"centre": examples.features.mean(0)}
        if examples.labels.is_floating_point():
            return learnt | {"regresses": torch.tensor(True)}, None
        return learnt | {"classes": examples.labels.unique()}, None

    def answer(
        self, queries: Rows, context: Rows, counted: Tensor, labels: Tensor | None
    ) -> Tensor:
        if labels is None:
            return queries.outputs
        if self.regresses:
            return queries.outputs + mean_of_labelled(labels - context.outputs[..., 0])
        return fine_tuned(queries, context, labels, FREEDOM)[0]


def fine_tuned(
    queries: Rows, context: Rows, labels: Tensor, freedom: float
) -> tuple[Tensor, Tensor]:
    """The logits of both, after a penalised fit of a last layer on centred features.

    The change of the weights is a combination of the labelled rows, which Nesterov's method finds.
    """
    wanted = one_hot(labels, context.outputs.shape[-1])
    known = wanted.sum(-1, keepdim=True)
    squares = mean_of_labelled(
        context.features.square().sum(-1).masked_fill(labels.isnan(), torch.nan)
    )
    basis = context.features.mT * (freedom / squares.clamp_min(1e-12) * known.mT)
    kernel = context.features @ basis + known.mT
    # The loss curves by at most half of the kernel.
    rate = known / (1 + kernel.abs().sum(-1, keepdim=True) / 2)
    weights = previous = torch.zeros_like(wanted)
    for step in range(STEPS):
        ahead = weights + (weights - previous) * (step / (step + 3))
        chances = (context.outputs + kernel @ ahead).softmax(-1)
        weights, previous = ahead + rate * (wanted - chances - ahead), weights
    of_queries = (queries.features @ basis + known.mT) @ weights
    return queries.outputs + of_queries, context.outputs + kernel @ weights


class LabelsAlone(FineTune, isolates=True):
    """For `compare`: the labels' mean, or the class of the nearest labelled row."""

    def answer(
        self, queries: Rows, context: Rows, counted: Tensor, labels: Tensor | None
    ) -> Tensor:
        if labels is None:
            return queries.outputs
        if self.regresses:
            return mean_of_labelled(labels).expand_as(queries.outputs)
        distances = torch.cdist(queries.features, context.features)
        distances = distances.masked_fill(labels.isnan()[:, None], torch.inf)
        nearest = labels.gather(1, distances.argmin(-1))
        return one_hot(nearest, queries.outputs.shape[-1])
