"""Adaptive risk minimisation with a context network (Zhang et al. 2021): the paper's ARM."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.base import Minibatches, adam
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.networks.backbone import Backbone, Shape, image_channels
from domainbed_icrm.networks.small import same_size_convolutions

Network = Callable[[Tensor], Tensor]


class ARM_CML(ERM):
    """Classifies an image stacked with the mean of the context network's maps over its support."""

    uses_context = True

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        channels = image_channels(input_shape, "ARM_CML")
        extra = hparams["context_channels"] or (3 if channels == 3 else 1)
        super().__init__((channels + extra, *input_shape[1:]), num_classes, num_domains, hparams)
        self.input_shape = tuple(input_shape)
        layers = same_size_convolutions(channels, hparams["context_width"], extra)
        self.context_net = Backbone(nn.Sequential(*layers), extra, {})
        self.optimizer = adam(self, hparams)

    def logits(self, minibatches: Minibatches) -> Tensor:
        supports = [s for x, _ in minibatches for s in x.split(self.hparams["support_size"])]
        x = torch.cat(supports)
        maps = self.context_net(x).split([len(support) for support in supports])
        return self.network(torch.cat([x, torch.cat([m.mean(0).expand_as(m) for m in maps])], 1))

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        return answer_from_mean_map(self.network, self.context_net, queries, context, sizes)

    def answer_together(self, x: Tensor) -> Tensor:
        """The published form: the batch is its own support."""
        maps = self.context_net(x)
        return self.network(torch.cat([x, maps.mean(0).expand_as(maps)], 1))


def answer_from_mean_map(
    network: Network, context_net: Network, queries: Tensor, context: Tensor, sizes: Sequence[int]
) -> Tensor:
    """A query's support is the context and itself, as in training."""
    own, others = context_net(torch.cat([queries, context])).split([len(queries), len(context)])
    means = ((others[:size].sum(0) + own) / (size + 1) for size in sizes)
    return torch.stack([network(torch.cat([queries, mean], 1)) for mean in means])
