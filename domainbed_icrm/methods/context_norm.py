"""ContextNorm: ERM on inputs that each domain standardises for itself, as practitioners do."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm.core.predictor import Blockwise, Predictor, Shape
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.networks.context_scaling import ContextScaling


class ScaledByContext(Predictor):
    """Answers with a `network` that sees nothing of the context but its `scaling`."""

    uses_context = True
    scaling: ContextScaling
    network: Any

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        axis = self.scaling.axis
        scaled = (self._scaled(queries, context.narrow(axis, 0, size)) for size in sizes)
        logits = torch.stack([self.network(x.flatten(0, axis)) for x in scaled])
        return logits.unflatten(1, queries.shape[: axis + 1])

    def blockwise(self) -> Blockwise | None:
        if self.overrides("encode"):
            return None
        width = math.prod(self.input_shape)
        return Blockwise(self.encode, self.ask, width, 1, 1 / 8, self._answer_each)

    def answer_among(self, queries: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        standardised = self.scaling.by_subsets(queries, rows, visible)
        return self.network(self._in_training_units(standardised))

    def _answer_each(self, queries: Tensor, context: Tensor, lengths: Tensor) -> Tensor:
        x = self._in_training_units(self.scaling.by_prefixes(queries, context, lengths))
        return self.network(x.flatten(0, 1)).unflatten(0, queries.shape[:2])

    def _scaled(self, x: Tensor, context: Tensor) -> Tensor:
        return self._in_training_units(self.scaling.by_context(x, context))

    def _in_training_units(self, standardised: Tensor) -> Tensor:
        """A pretrained backbone expects them."""
        return standardised * self.scaling.std + self.scaling.mean


class ContextNorm(ScaledByContext, ERM, stateless=True):
    """In training, a minibatch is its own context."""

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        super()._build_for(input_shape, num_classes)
        self.scaling = ContextScaling(input_shape)

    def logits(self, batch: Batch) -> Tensor:
        if len(set(batch.sizes)) > 1:
            return self.network(torch.cat([self._scaled(x, x) for x in batch.groups(batch.x)]))
        x = batch.stacked(batch.x)
        return self.network(self._scaled(x, x).flatten(0, 1))
