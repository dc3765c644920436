"""MAP's adapters. Each is linear, so it is folded into its layer's weight rather than run."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams, Setting, Settings, number, one_of


class LayerSettings(Settings):
    map_connection = Setting("residual", one_of("residual", "serial"))
    map_form = Setting("matrix", one_of("matrix", "channel"))
    map_init = Setting("random", one_of("random", "identity"))
    map_init_scale = Setting(1e-4, number(0))


class LayerAdapter(nn.Module):
    """A 1 x 1 map A beside a layer (residual: Wx + Ax) or after it (serial: (I + A)(Wx + b)).

    As a matrix, A mixes channels. In channel form it scales each; where a residual adapter's layer
    changes width, output channel o reads input channel o modulo the input width. In a grouped
    convolution, A mixes within each group.
    """

    def __init__(self, layer: nn.Conv2d | nn.Linear, hparams: Hparams, rng: torch.Generator):
        super().__init__()
        settings = LayerSettings(hparams)
        self.serial = settings.map_connection == "serial"
        self.groups = getattr(layer, "groups", 1)
        n_out, n_in = layer.weight.shape[:2]
        width = n_out // self.groups if self.serial else n_in
        self.diagonal: Tensor
        diagonal = F.one_hot(torch.arange(n_out) % width, width).to(layer.weight.dtype)
        self.register_buffer("diagonal", diagonal, persistent=False)
        start = diagonal if settings.map_form == "matrix" else diagonal.new_ones(n_out, 1)
        if settings.map_init == "random":
            start = torch.empty_like(start).uniform_(-1, 1, generator=rng)
        elif self.serial:  # I + A is the identity when A is zero.
            start = torch.zeros_like(start)
        self.alpha = nn.Parameter(settings.map_init_scale * start)

    def matrix(self) -> Tensor:
        """A as [outputs, inputs per group]."""
        return self.alpha if self.alpha.shape == self.diagonal.shape else self.alpha * self.diagonal

    def fold(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.serial:
            return self._after(weight), None if bias is None else self._after(bias)
        if weight.ndim == 2:
            return weight + self.matrix(), bias
        height, width = weight.shape[2:]
        centre_tap = ((width - 1) // 2, width // 2, (height - 1) // 2, height // 2)
        return weight + F.pad(self.matrix()[..., None, None], centre_tap), bias

    def _after(self, tensor: Tensor) -> Tensor:
        mix = self.matrix().unflatten(0, (self.groups, -1))
        return tensor + (mix @ tensor.reshape(*mix.shape[:2], -1)).view(tensor.shape)


class AdaptedLayer:
    """Mixed into the class of a layer that has an adapter."""

    adapter: LayerAdapter
    weight: Tensor
    bias: Any

    def folded(self) -> tuple[Tensor, Tensor | None]:
        return self.adapter.fold(self.weight, self.bias)


class AdaptedConv2d(AdaptedLayer, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, *self.folded())


class AdaptedLinear(AdaptedLayer, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.folded())


def attach(backbone: nn.Module, hparams: Hparams, rng: torch.Generator) -> dict[Any, LayerAdapter]:
    """Give an adapter to each convolution or, where there is none, to each linear layer."""
    for plain, adapted in ((nn.Conv2d, AdaptedConv2d), (nn.Linear, AdaptedLinear)):
        layers: list[Any] = [layer for layer in backbone.modules() if isinstance(layer, plain)]
        adapters = {layer: LayerAdapter(layer, hparams, rng) for layer in layers}
        for layer, adapter in adapters.items():
            kind = type(layer)
            if kind.forward is not plain.forward:
                raise UserError(
                    f"MAP cannot fold an adapter into {kind.__name__}, which has its own forward. "
                    "Choose another backbone."
                )
            layer.__class__ = adapted if kind is plain else type(kind.__name__, (adapted, kind), {})
            # No submodule, so that the base never trains it.
            vars(layer).update(adapter=adapter, plain_class=kind)
        if adapters:
            return adapters
    raise UserError("MAP found no convolution or linear layer in the backbone.")


@torch.no_grad()
def fold_in(network: nn.Module) -> None:
    """Write the adapters into the weights for good, which leaves plain layers."""
    layers: list[Any] = [m for m in network.modules() if isinstance(m, AdaptedLayer)]
    for layer in layers:
        for parameter, value in zip((layer.weight, layer.bias), layer.folded(), strict=True):
            if parameter is not None:
                parameter.copy_(value)
        layer.__class__ = layer.plain_class
        del layer.adapter, layer.plain_class
