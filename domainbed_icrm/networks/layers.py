"""What every backbone is made of, and gradient accumulation inside one."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint
from typing_extensions import Self

from domainbed_icrm import notices
from domainbed_icrm.core.predictor import Shape, before_forward
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams, JobSettings


@runtime_checkable
class FitsStatistics(Protocol):
    def fit_statistics(self, sample: Callable[[], Tensor]) -> None:
        """Called before the first step. `sample` gives training inputs."""


class Backbone(nn.Module):
    """[n, *input_shape] -> [n, n_outputs], like the result of DomainBed's `Featurizer`."""

    def __init__(
        self,
        layers: nn.Module,
        n_outputs: int,
        hparams: Hparams,
        channels_last: bool = True,
        takes_tokens: bool = False,
    ) -> None:
        super().__init__()
        # Channels-last is the layout that both oneDNN and cuDNN convolve fastest.
        self.layers = layers.to(memory_format=torch.channels_last) if channels_last else layers
        self.convolves = channels_last and any(isinstance(m, nn.Conv2d) for m in layers.modules())
        self.n_outputs, self.takes_tokens = n_outputs, takes_tokens
        self.freeze_bn = JobSettings(hparams).freeze_bn
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_floating_point() or self.takes_tokens):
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


class SoftClip(nn.Module):
    """Standardises vectors, and bends them so that no feature lies more than 3 deviations out.

    A new domain's far value, such as a 0 for "not measured", would otherwise outweigh all others.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit_statistics(self, sample: Callable[[], Tensor]) -> None:
        std, mean = torch.std_mean(sample().flatten(1).float(), 0, correction=0)
        own = slice(len(mean))  # A method may append inputs of its own.
        self.mean[own], self.std[own] = mean, std.where(std > 1e-6 * mean.abs(), 1)

    def forward(self, x: Tensor) -> Tensor:
        z = ((x - self.mean) / self.std).clamp(-1e4, 1e4)
        return z * (1 + z * z / 9).rsqrt()


class InputNoise(nn.Module):
    """Gaussian noise in training, of `strength` at 1,000 examples. More examples need less."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = self.scale = strength

    def fit_statistics(self, sample: Callable[[], Tensor]) -> None:
        if self.strength:
            self.scale = self.strength * min(2, (1000 / len(sample())) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(torch.randn_like(x), alpha=self.scale) if self.training and self.scale else x


def sum_of_prefixes(values: Tensor, lengths: Tensor) -> Tensor:
    """Of values [blocks, rows, ...], the first `lengths` [blocks, n]: [blocks, n, ...]."""
    counted = torch.arange(values.shape[1], device=values.device) < lengths[..., None]
    return (counted.to(values.dtype) @ values.flatten(2)).unflatten(2, values.shape[2:])


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


@torch.no_grad()
def linear_head(user: str, model: nn.Module, x: Tensor) -> tuple[nn.Linear, Tensor, Tensor]:
    """The linear layer that runs last, wherever it is kept; the features it reads; the logits."""
    calls: deque[Any] = deque(maxlen=1)
    with before_forward(model, nn.Linear, lambda *call: calls.append(call)):
        logits = model(x)
    if calls:
        head, (features,) = calls[0]
        own = head(features).flatten()  # The model may have overwritten the layer's output.
        if len(own) == logits.numel() and own.allclose(logits.flatten(), 0, 0, equal_nan=True):
            return head, features.reshape(len(x), -1), logits
    raise UserError(
        f"{user} needs the logits to be the output of a linear layer, one for each class."
    )


def image_channels(input_shape: Shape, user: str, smallest: int = 1) -> int:
    if len(input_shape) != 3 or min(input_shape[1:]) < smallest:
        raise UserError(
            f"{user} needs images of at least {smallest} x {smallest} pixels, "
            f"but this dataset's inputs have shape {tuple(input_shape)}."
        )
    return input_shape[0]


#: Layers that mix examples, such as MixStyle, may do so only now and then.
PROBES = 6
_INEXACT = "examples_per_pass would change the step"


class InPasses:
    """A backbone's `forward`, with gradient accumulation that is exact whatever the loss does.

    The backbone runs on a few examples at a time and keeps only their features. The backward pass
    runs each part again, so one part's activations are in memory at a time. As an object it
    survives copying and pickling.
    """

    def __init__(self, backbone: nn.Module, input_shape: Shape, count: int) -> None:
        self.backbone, self.input_shape, self.count = backbone, tuple(input_shape), count

    def __call__(self, x: Tensor, *more: object, **named: object) -> Tensor:
        forward = partial(type(self.backbone).forward, self.backbone)
        # Test-time methods must see the statistics of a whole context.
        learning = self.backbone.training and torch.is_grad_enabled()
        if not learning or len(x) <= self.count or more or named:
            return forward(x, *more, **named)
        self._refuse_live_batch_norm()
        parts = x.split(self.count)
        return torch.cat([checkpoint(forward, part, use_reentrant=False) for part in parts])

    @torch.no_grad()
    def check(self, device: torch.device) -> None:
        """Raise `UserError` if an example's features depend on others. It draws random numbers."""
        self._refuse_live_batch_norm()
        if getattr(self.backbone, "takes_tokens", False):  # Our own, which keeps texts apart.
            return
        first = torch.rand(3, *self.input_shape, device=device)
        second = torch.cat([first[:1], 2 * first[1:]])
        devices = [device] if device.type == "cuda" else []
        for _ in range(PROBES):
            with torch.random.fork_rng(devices):
                expected = self.backbone(first)[0]
            if not torch.allclose(self.backbone(second)[0], expected, rtol=1e-3, atol=1e-5):
                raise UserError(f"{_INEXACT}: the backbone mixes the examples of a batch.")

    def _refuse_live_batch_norm(self) -> None:
        if any(layer.training for layer in batch_norms(self.backbone)):
            raise UserError(
                f"{_INEXACT}: BatchNorm takes its statistics from the whole batch. "
                "Set freeze_bn to true, or lower batch_size instead."
            )


def check_passes(algorithm: nn.Module, device: torch.device) -> None:
    found = [m.forward for m in algorithm.modules() if isinstance(m.forward, InPasses)]
    if not found:
        raise UserError(
            f"examples_per_pass acts on the backbone, and {type(algorithm).__name__} builds a "
            "network of its own. Lower batch_size instead."
        )
    for passes in found:
        passes.check(device)
