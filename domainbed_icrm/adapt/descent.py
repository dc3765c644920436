"""What the test-time methods that take gradient steps share."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt import layers
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.core.predictor import session
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.settings import Hparams, Setting, integer, number, one_of

OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "momentum": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9),
    "nesterov": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9, nesterov=True),
    "adam": torch.optim.Adam,
}
RATES = (1e-4, 1e-3, 1e-2)


def steps() -> Setting[int]:
    return Setting(1, integer(1, 1000))


def rate() -> Setting[float]:
    return Setting(1e-3, number(0), draw=lambda r: 10 ** r.uniform(-4, -2))


def optimizer(default: str = "adam") -> Setting[str]:
    return Setting(default, one_of(*OPTIMIZERS))


class Descent(Adapter):
    """A subclass defines `update`, and the settings `<prefix>_steps`, `_lr` and `_optimizer`.

    While it learns, BatchNorm uses the batch's statistics and dropout is off.
    """

    prefix: ClassVar[str]

    @classmethod
    def moving(cls, model: nn.Module) -> list[nn.Parameter]:
        return scales_and_shifts(layers.norms(model).values())

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        missing = None if cls.moving(model) else "BatchNorm, LayerNorm or GroupNorm"
        layers.check_norms(cls.__name__, model, hparams, missing)

    def reset(self) -> None:
        super().reset()
        self.weights = [weight.requires_grad_() for weight in self.moving(self.network)]
        self.trained = self.moving(self.source)
        self.new_optimizer()

    def new_optimizer(self) -> None:
        self.optimizer = OPTIMIZERS[self._own("optimizer")](self.weights, self._own("lr"))

    def update(self, x: Tensor) -> Tensor:
        """One step on a batch. Gives the logits that the method reports for it."""
        raise NotImplementedError

    def observe(self, x: Tensor) -> None:
        self.step(x)
        self.settle(x)

    def step(self, x: Tensor) -> Tensor:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            layers.batch_statistics(self.network),
        ):
            x = x.clone() if x.is_inference() else x
            for _ in range(self._own("steps")):
                session().outcomes["batches"] += 1
                logits = self.update(x)
        return logits.detach()

    def settle(self, x: Tensor) -> None:
        """Fix BatchNorm at x's statistics, so that a later row is predicted alone."""
        if batch_norms(self.network):
            layers.blend_statistics(self.network, self.source, x, 1.0)

    def descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward(inputs=self.weights)
        self.optimizer.step()

    def _own(self, name: str) -> Any:
        return getattr(self.settings, f"{self.prefix}_{name}")


def scales_and_shifts(norms: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [weight for layer in norms for weight in layer.parameters(recurse=False)]


def cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """For each row, with both given as logits."""
    return -(target.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    return (cross_entropy(first, second) + cross_entropy(second, first)) / 2


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)


def entropy_margin(share: float, logits: Tensor) -> float:
    """E0: a share of the most that the classes allow."""
    return share * math.log(logits.shape[1])
