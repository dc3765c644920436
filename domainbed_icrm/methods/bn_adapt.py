"""Test-time BatchNorm statistics (Li et al. 2016; Schneider et al. 2020)."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.networks.backbone import Shape, batch_norms


class BN_Adapt(ERM):
    """Trains as ERM, then normalises with the context's statistics. At context 0 it is ERM."""

    uses_context = True

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        # The host's code builds every algorithm on its own network, and predicts without context.
        if hparams.get("backbone", "host") != "host":
            self.check_context_size(1)

    def check_context_size(self, size: int) -> None:
        if size and not batch_norms(self.network):
            raise UserError(
                f"{type(self).__name__} adapts BatchNorm layers, and the backbone "
                f"{self.hparams.get('backbone', 'host')!r} has none here. "
                "Choose one that has, such as convnet, small_convnet or resnet18."
            )

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        networks = (self._adapted(context[:size]) if size else self.network for size in sizes)
        return torch.stack([network(queries) for network in networks])

    def answer_together(self, x: Tensor) -> Tensor:
        """The published form: the batch is its own context."""
        return self._adapted(x)(x)

    def _adapted(self, context: Tensor) -> nn.Module:
        network = copy.deepcopy(self.network)
        self.adapt(network, context)
        return network

    def adapt(self, network: nn.Module, context: Tensor) -> None:
        blend_statistics(network, context, weight=1.0)


class Bayesian_BN_Adapt(BN_Adapt):
    """The training statistics are a prior that is worth `bn_prior_strength` examples."""

    def adapt(self, network: nn.Module, context: Tensor) -> None:
        weight = len(context) / (len(context) + self.hparams["bn_prior_strength"])
        blend_statistics(network, context, weight)


@torch.no_grad()
def blend_statistics(network: nn.Module, context: Tensor, weight: float) -> None:
    """Move each layer's statistics towards the context's, as the layers before it now give it."""

    def blend(layer: Any, inputs: tuple[Tensor]) -> None:
        x = inputs[0].to(layer.running_mean.dtype)
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        layer.running_mean.lerp_(mean, weight)
        layer.running_var.lerp_(var, weight)

    with ExitStack() as hooks:
        for layer in batch_norms(network):
            hooks.enter_context(layer.eval().register_forward_pre_hook(blend))
        network(context)
