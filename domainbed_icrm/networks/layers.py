"""What every backbone is made of."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from typing_extensions import Self

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams

Shape = tuple[int, ...]


class Backbone(nn.Module):
    """[n, *input_shape] -> [n, n_outputs], like the result of DomainBed's `Featurizer`."""

    def __init__(self, layers: nn.Module, n_outputs: int, hparams: Hparams) -> None:
        super().__init__()
        # Channels-last is the layout that both oneDNN and cuDNN convolve fastest.
        self.layers = layers.to(memory_format=torch.channels_last)
        self.convolves = any(isinstance(layer, nn.Conv2d) for layer in layers.modules())
        self.n_outputs = n_outputs
        self.freeze_bn = hparams.get("freeze_bn", False)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            notices.caveat(
                f"The inputs are {x.dtype}, and the backbone reads them as unscaled numbers."
            )
            x = x.float()
        if self.convolves and x.ndim == 4:
            x = x.to(memory_format=torch.channels_last)
        return self.layers(x)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            for layer in batch_norms(self):
                layer.eval()
        return self


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


def image_channels(input_shape: Shape, user: str, smallest: int = 1) -> int:
    if len(input_shape) != 3 or min(input_shape[1:]) < smallest:
        raise UserError(
            f"{user} needs images of at least {smallest} x {smallest} pixels, "
            f"but this dataset's inputs have shape {tuple(input_shape)}."
        )
    return input_shape[0]
