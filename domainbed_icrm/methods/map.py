"""MAP (Zhang et al. 2023): adapters alpha on any algorithm's network omega, trained bilevel."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.encoders import is_frozen_encoder
from domainbed_icrm.data.batch import Batch, Minibatches
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods import map_layers, state
from domainbed_icrm.methods.base import Losses, Method, logged, own_update
from domainbed_icrm.methods.map_implicit import BaseStep
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.stream import Stream
from domainbed_icrm.methods.wrapper import Wrapper
from domainbed_icrm.networks.layers import Shape
from domainbed_icrm.settings import (
    BOOLEAN,
    POSITIVE,
    Hparams,
    JobSettings,
    Setting,
    integer,
    number,
)
from domainbed_icrm.torch_versions import is_autocasting


class MAPSettings(map_layers.LayerSettings, JobSettings):
    map_lr = Setting(1e-4, number(0), draw=lambda r: 10 ** r.uniform(-5, -3.5), tuned=1e-5)
    map_epsilon = Setting(1e-2, POSITIVE)
    map_second_order = Setting(False, BOOLEAN)
    map_implicit_only = Setting(False, BOOLEAN)
    map_extra_steps = Setting(0, integer(0, 1000))

    def check(self, algorithm: AlgorithmEntry) -> None:
        name = algorithm.name
        if self.precision == "bf16":
            raise UserError(f"{name} takes a finite difference, which needs precision fp32.")
        if self.hparams.get("freeze_backbone") and not is_frozen_encoder(self.hparams):
            raise UserError(f"{name} adapts the backbone, so it cannot have freeze_backbone.")

    def unused(self) -> dict[str, str]:
        unused = {}
        if self.map_second_order:
            unused["map_epsilon"] = "map_second_order takes no finite difference"
        if (self.map_connection, self.map_init) == ("serial", "identity"):
            unused["map_init_scale"] = "a serial adapter starts as the identity from zero"
        return unused


class MAP(Wrapper):
    """Steps the base through its own `update`; no objective is copied."""

    settings = MAPSettings()

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        # A generator of its own leaves the base with the random numbers it has unwrapped.
        rng = torch.Generator().manual_seed(torch.initial_seed())
        attached = map_layers.attach(_backbone_of(self.base), hparams, rng)
        self.adapters = nn.ModuleList(attached.values())
        self.optimizer = torch.optim.Adam(self.adapters.parameters(), self.settings.map_lr)
        self.previous_batch: Minibatches | None = None

    def update(
        self,
        minibatches: Minibatches | Batch,
        unlabeled: object = None,
        outer: Minibatches | Batch | None = None,
    ) -> Losses:
        """`outer` is the batch for the adapters; without it, the previous call's batch serves."""
        if outer is None:
            now = Batch.of(minibatches).minibatches()
            outer, self.previous_batch = self.previous_batch or now, now
        outer = Batch.of(outer)
        alpha = list(self.adapters.parameters())
        omega = [parameter for parameter in self.base.parameters() if parameter.requires_grad]
        if is_autocasting(alpha[0].device):
            raise UserError(f"{type(self).__name__} takes a finite difference, which needs fp32.")

        step = BaseStep(self.base, alpha, lambda: own_update(self.base, minibatches, unlabeled))
        loss, gradients = self._erm_gradients(outer, alpha + omega)
        direct, v = gradients[: len(alpha)], dict(zip(omega, gradients[len(alpha) :], strict=True))
        exact = self.settings.map_second_order
        implicit = step.implicit_gradient(v, None if exact else self.settings.map_epsilon)
        if self.settings.map_implicit_only:
            self._descend(implicit)
        else:
            self._descend(a + b for a, b in zip(direct, implicit, strict=True))
        for _ in range(self.settings.map_extra_steps):
            self._descend(self._erm_gradients(outer, alpha)[1])
        return {**step.losses, "outer_loss": logged(loss)}

    def _erm_gradients(self, batch: Batch, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """L and its gradient in `inputs`."""
        total, gradients = inputs[0].new_zeros(()), [torch.zeros_like(x) for x in inputs]
        with state.leaving_no_trace(self.base):
            for part in self._erm_losses(batch):
                total += part.detach()
                new = torch.autograd.grad(part, inputs, materialize_grads=True)
                gradients = [old + more for old, more in zip(gradients, new, strict=True)]
        return total, gradients

    def _erm_losses(self, batch: Batch) -> Iterator[Tensor]:
        if not isinstance(self.base, Method):
            yield F.cross_entropy(self.base.predict(batch.x), batch.y)
            return
        for part in self.base.passes(batch):
            yield F.cross_entropy(self.base.logits(part), part.y) * (len(part.y) / len(batch.y))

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
        folded = super().export()
        map_layers.fold_in(folded)
        return folded


def _backbone_of(base: nn.Module) -> nn.Module:
    found = (getattr(base, name, None) for name in ("featurizer", "featurizer_label", "network"))
    return next((module for module in found if isinstance(module, nn.Module)), base)


def __getattr__(name: str) -> Any:
    """`<Base>_MAP`, for imports and pickles."""
    if not name.endswith("_MAP"):
        raise AttributeError(name)
    return registry.algorithm(name).load()
