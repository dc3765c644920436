"""MAP (Zhang et al. 2023): adapters alpha on any algorithm's network omega, trained bilevel."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm import registry
from domainbed_icrm.algorithms import MAP_SUFFIX, base_of
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods import state
from domainbed_icrm.methods.base import Losses, Minibatches, logged
from domainbed_icrm.methods.map_implicit import BaseStep
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.stream import Stream
from domainbed_icrm.networks import adapters
from domainbed_icrm.networks.backbone import Shape
from domainbed_icrm.torch_versions import is_autocasting


class MAP(nn.Module):
    """Wraps the algorithm `base_name` through its own `update`; no objective is copied."""

    base_name: str
    #: Asks the training loop for a second, independent batch at each step.
    takes_outer_batch = True

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__()
        self.hparams = hparams
        self.input_shape = tuple(input_shape)
        base_class = registry.algorithm(self.base_name).load()
        self.base: Any = base_class(input_shape, num_classes, num_domains, hparams)
        # A generator of its own leaves the base with the random numbers it has unwrapped.
        rng = torch.Generator().manual_seed(torch.initial_seed())
        attached = adapters.attach(_backbone_of(self.base), hparams, rng)
        self.adapters = nn.ModuleList(attached.values())
        self.optimizer = torch.optim.Adam(self.adapters.parameters(), hparams["map_lr"])
        self.previous_batch: Minibatches | None = None

    def update(
        self, minibatches: Minibatches, unlabeled: object = None, outer: Minibatches | None = None
    ) -> Losses:
        """`outer` is the batch for the adapters; without it, the previous call's batch serves."""
        if outer is None:
            outer, self.previous_batch = self.previous_batch or minibatches, minibatches
        alpha = list(self.adapters.parameters())
        omega = [parameter for parameter in self.base.parameters() if parameter.requires_grad]
        if is_autocasting(alpha[0].device):
            raise UserError(f"{type(self).__name__} takes a finite difference, which needs fp32.")

        step = BaseStep(self.base, alpha, lambda: self.base.update(minibatches, unlabeled))
        loss, gradients = self._erm_gradients(outer, alpha + omega)
        direct, v = gradients[: len(alpha)], dict(zip(omega, gradients[len(alpha) :], strict=True))
        exact = self.hparams["map_second_order"]
        implicit = step.implicit_gradient(v, None if exact else self.hparams["map_epsilon"])
        if self.hparams["map_implicit_only"]:
            self._descend(implicit)
        else:
            self._descend(a + b for a, b in zip(direct, implicit, strict=True))
        for _ in range(self.hparams["map_extra_steps"]):
            self._descend(self._erm_gradients(outer, alpha)[1])
        return {**step.losses, "outer_loss": logged(loss)}

    def _erm_gradients(
        self, minibatches: Minibatches, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """L and its gradient in `inputs`."""
        total, gradients = inputs[0].new_zeros(()), [torch.zeros_like(x) for x in inputs]
        with state.leaving_no_trace(self.base):
            for part in self._erm_losses(minibatches):
                total += part.detach()
                new = torch.autograd.grad(part, inputs, materialize_grads=True)
                gradients = [old + more for old, more in zip(gradients, new, strict=True)]
        return total, gradients

    def _erm_losses(self, minibatches: Minibatches) -> Iterator[Tensor]:
        if hasattr(self.base, "erm_losses"):
            yield from self.base.erm_losses(minibatches)
        else:
            x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
            yield F.cross_entropy(self.base.predict(x), y)

    def _descend(self, gradients: Iterable[Tensor]) -> None:
        for parameter, gradient in zip(self.adapters.parameters(), gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()

    def predict(self, x: Tensor, *context: Any, **named_context: Any) -> Tensor:
        return as_method(self.base, self.input_shape).predict(x, *context, **named_context)

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        return as_method(self.base, self.input_shape).stream(window, stride)

    def export(self) -> nn.Module:
        """A copy of the base algorithm with the adapters folded in: the base's shape and cost."""
        folded = copy.deepcopy(self.base)
        adapters.fold_in(folded)
        return folded


def _backbone_of(base: nn.Module) -> nn.Module:
    found = (getattr(base, name, None) for name in ("featurizer", "featurizer_label", "network"))
    return next((module for module in found if isinstance(module, nn.Module)), base)


@cache
def __getattr__(name: str) -> type[MAP]:
    """`<Base>_MAP`, made on first use."""
    if not name.endswith(MAP_SUFFIX):
        raise AttributeError(name)
    return type(name, (MAP,), {"base_name": base_of(name), "__module__": __name__})
