"""MAP's implicit gradient (supplement, equations 1 to 3), read off the base's own `update`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from domainbed_icrm.errors import UserError
from domainbed_icrm.methods import state
from domainbed_icrm.methods.map_layers import AdaptedLayer
from domainbed_icrm.torch_versions import before_step, plain_attention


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
        with ExitStack() as stack:
            stack.enter_context(before_step(stop))
            stack.enter_context(suppress(_ObjectiveSeenError))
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
