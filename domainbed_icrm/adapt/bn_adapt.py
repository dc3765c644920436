"""Test-time BatchNorm statistics (Li et al. 2016; Schneider et al. 2020)."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.adapt.bn_blocks import statistics_by_block
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.blockwise import Blockwise
from domainbed_icrm.networks.layers import Shape, batch_norms
from domainbed_icrm.settings import Hparams, JobSettings, Setting, number


class BN_Adapt(Adapter, isolates=True):
    """Normalises with the statistics of the batch that it observed last."""

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        layers = batch_norms(model)
        if not layers:
            name = f"backbone {hparams['backbone']!r}" if "backbone" in hparams else "model"
            raise UserError(
                f"{cls.__name__} adapts BatchNorm layers, and the {name} has none here. "
                "Choose one that has, such as convnet, small_convnet or resnet18."
            )
        if any(layer.running_mean is None for layer in layers):
            raise UserError(f"{cls.__name__} needs BatchNorm layers that track their statistics.")

    @classmethod
    def weight(cls, n_observed: int, hparams: Hparams) -> float:
        """Of the observed statistics, against the trained ones."""
        return 1.0

    @classmethod
    def blockwise(cls, model: nn.Module, shape: Shape, hparams: Hparams) -> Blockwise | None:
        if cls not in (BN_Adapt, Bayesian_BN_Adapt):  # A subclass may do more.
            return None
        return statistics_by_block(model, shape, partial(cls.weight, hparams=hparams))

    def observe(self, x: Tensor) -> None:
        self.blend_statistics(x, self.weight(len(x), self.hparams))

    @torch.no_grad()
    def blend_statistics(self, x: Tensor, weight: float) -> None:
        """Move each layer's trained statistics towards x's, as the layers before it now give it."""

        def blend(trained: Any, layer: Any, inputs: tuple[Tensor]) -> None:
            seen = inputs[0].to(layer.running_mean.dtype)
            var, mean = torch.var_mean(seen, [0, *range(2, seen.ndim)], correction=0)
            torch.lerp(trained.running_mean, mean, weight, out=layer.running_mean)
            torch.lerp(trained.running_var, var, weight, out=layer.running_var)

        with ExitStack() as hooks:
            for trained, layer in zip(*map(batch_norms, (self.source, self.network)), strict=True):
                hooks.enter_context(layer.eval().register_forward_pre_hook(partial(blend, trained)))
            self.network(x)


class PriorSettings(JobSettings):
    bn_prior_strength = Setting(16, number(0))


class Bayesian_BN_Adapt(BN_Adapt, isolates=True):
    """The training statistics are a prior that is worth `bn_prior_strength` examples."""

    settings = PriorSettings()

    @classmethod
    def weight(cls, n_observed: int, hparams: Hparams) -> float:
        return n_observed / (n_observed + PriorSettings(hparams).bn_prior_strength)
