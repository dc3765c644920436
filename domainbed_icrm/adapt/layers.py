"""The layers that test-time methods act on: the normalisations, and the last linear layer."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.core.predictor import before_forward
from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.settings import Hparams


def norms(model: nn.Module) -> dict[str, nn.Module]:
    """The normalisation layers with a scale or a shift, by name."""
    kinds = (_BatchNorm, nn.LayerNorm, nn.GroupNorm)
    return {n: m for n, m in model.named_modules() if isinstance(m, kinds) and list(m.parameters())}


def check_norms(adapter: str, model: nn.Module, hparams: Hparams, missing: str | None) -> None:
    """`missing` names the kinds of layer that the adapter needs, if the model has none of them."""
    if missing:
        name = f"backbone {hparams['backbone']!r}" if "backbone" in hparams else "model"
        raise UserError(
            f"{adapter} adapts {missing} layers, and the {name} has none here. "
            "Choose one that has, such as convnet, small_convnet or resnet18."
        )
    if any(layer.running_mean is None for layer in batch_norms(model)):
        raise UserError(f"{adapter} needs BatchNorm layers that track their statistics.")


def has_no_variance(x: Tensor) -> bool:
    """True for one value in each channel. Normalised by itself, every input would give zeros."""
    return x.numel() == x.shape[1]


def batch_statistics(network: nn.Module) -> AbstractContextManager[None]:
    """BatchNorm takes each batch's statistics, or the stored ones where there are none to take."""

    def choose(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        layer.training = not has_no_variance(inputs[0])

    return before_forward(network, _BatchNorm, choose)


@torch.no_grad()
def blend_statistics(network: nn.Module, source: nn.Module, x: Tensor, weight: float) -> None:
    """Move each layer's statistics from `source`'s towards x's, as earlier layers now give it."""
    trained: dict[Any, Any] = dict(zip(batch_norms(network), batch_norms(source), strict=True))

    def blend(layer: Any, inputs: tuple[Tensor]) -> None:
        seen = inputs[0].to(layer.running_mean.dtype)
        var, mean = torch.var_mean(seen, [0, *range(2, seen.ndim)], correction=0)
        share = 0 if weight == 1 and has_no_variance(seen) else weight
        torch.lerp(trained[layer].running_mean, mean, share, out=layer.running_mean)
        torch.lerp(trained[layer].running_var, var, share, out=layer.running_var)

    with before_forward(network, _BatchNorm, blend):
        network.eval()(x)


class OnFeatures(Adapter):
    """An adapter that changes no weight, and works on what the head reads."""

    changes_network = False

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        if not any(isinstance(layer, nn.Linear) for layer in model.modules()):
            raise UserError(f"{cls.__name__} needs a model that ends in a linear layer.")
