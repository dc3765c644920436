"""MAP (Zhang et al. 2023): adapters alpha on any algorithm's network omega, trained bilevel."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from domainbed_icrm import registry
from domainbed_icrm.core.predictor import Shape, Stream
from domainbed_icrm.core.task import ANY_TASK
from domainbed_icrm.data.batch import Batch, Minibatches
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.methods import map_layers
from domainbed_icrm.methods.base import Losses, Method, Wrapper, logged, own_update
from domainbed_icrm.methods.map_layers import AdaptedLayer
from domainbed_icrm.registry.backbones import is_frozen_encoder
from domainbed_icrm.runtime import state
from domainbed_icrm.runtime.devices import before_step, is_autocasting, plain_attention
from domainbed_icrm.settings import (
    BOOLEAN,
    POSITIVE,
    BackboneSettings,
    Hparams,
    JobSettings,
    Setting,
    integer,
    number,
)


class _ObjectiveSeenError(Exception):
    """Ends a replay once R's gradients are there, before any weight moves."""


class BaseStep:
    """Runs one update of the base, and can then replay it to look at its objective R again."""

    def __init__(
        self, base: nn.Module, alpha: Sequence[Tensor], update: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.base, self.alpha, self.update = base, alpha, update
        self.adapted = {m.weight for m in base.modules() if isinstance(m, AdaptedLayer)}
        self.before, self.random_before = state.capture(base), state.random_state()
        #: The learning rate of each parameter that the update moved.
        self.rates: dict[Tensor, float] = {}
        #: grad_alpha R(omega_old); None if the backbone took no step, as in DANN's other phase.
        self.gradient: list[Tensor] | None = None
        self._clear_gradients()
        with before_step(self._watch):
            self.losses = update()

    def _watch(self, optimizer: Optimizer, *_: object) -> None:
        rates = _rates(optimizer)
        self.rates |= rates
        if self.adapted.isdisjoint(rates):
            return
        if self.gradient is not None or all(a.grad is None for a in self.alpha):
            raise UserError(
                f"MAP cannot wrap {type(self.base).__name__} faithfully: its update is not one "
                "step of the backbone along the `backward` of one objective."
            )
        self.gradient = self._alpha_gradients()

    def implicit_gradient(self, v: Mapping[Tensor, Tensor], epsilon: float | None) -> list[Tensor]:
        """-lr * v . grad_omega grad_alpha R(omega_old), exactly if `epsilon` is None.

        Otherwise by a finite difference, whose step in omega has length `epsilon`.
        """
        if self.gradient is None:
            return [torch.zeros_like(a) for a in self.alpha]
        direction = {p: rate * v[p] for p, rate in self.rates.items() if p in v}
        with self._back_in_time():
            if epsilon is None:
                with plain_attention(), _SecondOrder(direction, self.alpha):
                    self._replay()
                return [-gradient for gradient in self._alpha_gradients()]
            length = torch.stack([step.norm() for step in direction.values()]).norm()
            with torch.no_grad():
                for parameter, step in direction.items():
                    parameter += epsilon * (step / length.clamp_min(1e-30))
            self._replay()
            pairs = zip(self._alpha_gradients(), self.gradient, strict=True)
            return [(old - moved) * (length / epsilon) for moved, old in pairs]

    @contextmanager
    def _back_in_time(self) -> Iterator[None]:
        now, random_now = state.capture(self.base), state.random_state()
        state.restore(self.base, self.before)
        state.set_random_state(self.random_before)
        try:
            yield
        finally:
            state.restore(self.base, now)
            state.set_random_state(random_now)

    def _replay(self) -> None:
        def stop(optimizer: Optimizer, *_: object) -> None:
            if not self.adapted.isdisjoint(_rates(optimizer)):
                raise _ObjectiveSeenError

        self._clear_gradients()
        with before_step(stop), suppress(_ObjectiveSeenError):
            self.update()

    def _clear_gradients(self) -> None:
        for parameter in self.alpha:
            parameter.grad = None

    def _alpha_gradients(self) -> list[Tensor]:
        return [torch.zeros_like(a) if a.grad is None else a.grad.clone() for a in self.alpha]


def _rates(optimizer: Optimizer) -> dict[Tensor, float]:
    return {p: float(group["lr"]) for group in optimizer.param_groups for p in group["params"]}


class _SecondOrder(TorchFunctionMode):
    """Turns the base's `R.backward()` into the backward pass of direction . grad_omega R."""

    def __init__(self, direction: Mapping[Tensor, Tensor], alpha: Sequence[Tensor]) -> None:
        super().__init__()
        self.direction, self.alpha = direction, alpha

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.backward:
            inputs = [*self.direction, *self.alpha]
            slopes = torch.autograd.grad(args[0], inputs, create_graph=True, allow_unused=True)
            # A loss that alpha does not reach, such as TRM's inner one, takes its usual course.
            if any(slope is not None for slope in slopes[len(self.direction) :]):
                pairs = zip(slopes, self.direction.values(), strict=False)
                along = torch.stack([(g * step).sum() for g, step in pairs if g is not None]).sum()
                return along.backward(inputs=list(self.alpha))
        return func(*args, **(kwargs or {}))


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
        if BackboneSettings(self.hparams).freeze_backbone and not is_frozen_encoder(self.hparams):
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
    #: As far as its base does them.
    tasks = ANY_TASK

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
        with state.preserve_state(self.base):
            for part in self._erm_losses(batch):
                total += part.detach()
                new = torch.autograd.grad(part, inputs, materialize_grads=True)
                gradients = [old + more for old, more in zip(gradients, new, strict=True)]
        return total, gradients

    def _erm_losses(self, batch: Batch) -> Iterator[Tensor]:
        if not isinstance(self.base, Method):
            yield self.task.loss(self.base.predict(batch.x), batch.y)
            return
        for part in self.base.passes(batch):
            yield self.task.loss(self.base.logits(part), part.y) * (len(part.y) / len(batch.y))

    def _descend(self, gradients: Iterable[Tensor]) -> None:
        for parameter, gradient in zip(self.adapters.parameters(), gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()

    def predict(self, x: Tensor, *context: Any, **named_context: Any) -> Tensor:
        return as_predictor(self.base, self.input_shape).predict(x, *context, **named_context)

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        return as_predictor(self.base, self.input_shape).stream(window, stride)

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
