"""Adaptive risk minimisation with a context network (Zhang et al. 2021): the paper's ARM."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_icrm.core.predictor import Blockwise, Shape
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.networks.layers import Backbone, sum_of_prefixes
from domainbed_icrm.networks.small import context_layers
from domainbed_icrm.registry.presets import for_vectors
from domainbed_icrm.settings import MAX_CONTEXT, JobSettings, Setting, integer, optional


class ARMSettings(JobSettings):
    support_size = Setting(100, integer(1, MAX_CONTEXT), quick=32, tuned=for_vectors(48, 101, 32))
    batch_size = Setting[int](lambda hparams: hparams["support_size"])
    context_width = Setting(128, integer(1, 4096), quick=8)
    context_channels = Setting[int | None](None, optional(integer(1, 64)))


class ARM_CML(ERM, stateless=True):
    """Classifies an input stacked with the mean of the context network's maps over its support."""

    settings = ARMSettings()
    uses_context = True

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        channels = input_shape[0]
        usual = min(channels, 16)
        if len(input_shape) == 3:
            usual = 3 if channels == 3 else 1
        extra = self.settings.context_channels or usual
        super()._build_for((channels + extra, *input_shape[1:]), num_classes)
        layers = context_layers(input_shape, self.settings.context_width, extra)
        self.context_net = Backbone(nn.Sequential(*layers), extra, {})

    def logits(self, batch: Batch) -> Tensor:
        supports = batch.cut(self.settings.support_size).groups(self.context_net(batch.x))
        means = torch.cat([maps.mean(0).expand_as(maps) for maps in supports])
        return self.network(torch.cat([batch.x, means], 1))

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        """A query's support is the context and itself, as in training."""
        maps = self.context_net(torch.cat([queries, context]))
        own, others = maps.split([len(queries), len(context)])
        means = ((others[:size].sum(0) + own) / (size + 1) for size in sizes)
        return torch.stack([self.network(torch.cat([queries, mean], 1)) for mean in means])

    def blockwise(self) -> Blockwise | None:
        if self.overrides("encode"):
            return None
        channels, *size = self.input_shape
        width = (channels + self.context_net.n_outputs) * math.prod(size)
        return Blockwise(self._with_maps, self._answer_blocks, width, 1, 1 / 8, self._answer_each)

    def _with_maps(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.context_net(x)], 1)

    def _answer_blocks(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None
    ) -> Tensor:
        lengths = [queries.new_full(queries.shape[:2], size, dtype=torch.int64) for size in sizes]
        return torch.stack([self._answer_each(queries, context, own) for own in lengths])

    def _answer_each(self, queries: Tensor, context: Tensor, lengths: Tensor) -> Tensor:
        channels = self.input_shape[0]
        x, own = queries[:, :, :channels], queries[:, :, channels:]
        others = sum_of_prefixes(context[:, :, channels:], lengths)
        means = (others + own) / (lengths + 1)[(..., *[None] * len(self.input_shape))]
        return self.network(torch.cat([x, means], 2).flatten(0, 1)).unflatten(0, x.shape[:2])

    def answer_together(self, x: Tensor) -> Tensor:
        """The published form: the batch is its own support."""
        maps = self.context_net(x)
        return self.network(torch.cat([x, maps.mean(0).expand_as(maps)], 1))
