"""Supervised ICRM: the context carries its labels (section D.3)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.icrm import ICRM, ICRMNetwork
from domainbed_icrm.settings import Hparams


class SupervisedNetwork(ICRMNetwork):
    """An example is read twice: with its label as context, and without it as a query."""

    def __init__(self, input_shape: Shape, num_classes: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, hparams)
        self.label_embedding = nn.Embedding(num_classes, self.head.read_in.out_features)

    def embedded(self, y: Tensor) -> Tensor:
        if y.is_floating_point():
            return y[..., None] * self.label_embedding.weight[0]
        return self.label_embedding(y)

    def read(self, tokens: Tensor, y: Tensor) -> Tensor:
        length = y.shape[1]
        positions = torch.arange(length, device=y.device).repeat(2)
        slots = torch.arange(2 * length, device=y.device)
        # Every token sees itself and the labelled tokens of earlier examples.
        visible = (slots == slots[:, None]) | ((slots < length) & (positions < positions[:, None]))
        twice = torch.cat([tokens + self.embedded(y), tokens], 1)
        return self.head.masked(twice, positions, visible)[:, length:]


class ICRM_Supervised(ICRM, stateless=True):
    network: SupervisedNetwork
    network_class = SupervisedNetwork
    uses_labels = True
    blockwise = ICRM.blockwise

    def logits(self, batch: Batch) -> Tensor:
        return super().logits(replace(batch, y=self.task.scaled(batch.y)))

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        tokens, sums = self.network.tokens(context)
        if tokens.shape[-2] and labels is not None:
            tokens = tokens + self.network.embedded(self.task.scaled(labels))
        return self.network.answer(queries, tokens, sums, sizes)
