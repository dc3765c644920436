"""Gradient accumulation inside the backbone, which is exact whatever the loss does with features.

The backbone runs on a few examples at a time and keeps only their features. The backward pass runs
each part again and adds up the gradients, so one part's activations are in memory at a time.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.layers import Shape, batch_norms

#: Layers that mix examples, such as MixStyle, may do so only now and then.
PROBES = 6
_INEXACT = "examples_per_pass would change the step"


class InPasses:
    """A backbone's `forward`. As an object it survives copying and pickling."""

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
