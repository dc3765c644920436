"""A model with an adapter that starts afresh for each context; and each adapter as an algorithm."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt.base import Adapter, AdapterSettings
from domainbed_icrm.core import registry
from domainbed_icrm.core.foreign import ForeignPredictor, predict_of
from domainbed_icrm.core.predictor import Blockwise, Predictor, Shape
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.settings import PRESETS, Hparam, Hparams


class WithoutContext(nn.Module):
    """A method as a plain module from inputs to logits, whose layers keep the modes they are in."""

    def __init__(self, method: Predictor) -> None:
        super().__init__()
        self.inner = method.algorithm if isinstance(method, ForeignPredictor) else method
        self.task = method.task

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self.inner, Predictor):
            return self.task.outputs(predict_of(self.inner)(x))
        encoded = self.inner.encode(x)
        return self.inner.answer(encoded, encoded[:0], [0])[0]


class Episodic(Predictor):
    """For each context, the adapter starts afresh and observes it. At context 0 it is the base."""

    def __init__(self, base: Predictor, adapter_class: type[Adapter], hparams: Hparams) -> None:
        super().__init__(base.input_shape, hparams)
        self.base, self.adapter_class = base, adapter_class
        self.takes_integers, self.task = base.takes_integers, base.task
        self._adapter: Adapter | None = None

    def check_context_size(self, size: int) -> None:
        if size:
            self.adapter_class.check(self.base, self.hparams)

    @contextmanager
    def guarded(self) -> Iterator[Callable[[], None]]:
        self._adapter = None  # Its copy may be of earlier weights.
        vars(self).pop("_checked", None)
        with self.base.guarded() as undo:  # The adapter works on a copy.
            yield undo

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        return torch.stack([self._given(queries, context[:size]) for size in sizes])

    def blockwise(self) -> Blockwise | None:
        if not self.base.stateless or self.base.takes_integers:
            return None
        return self.adapter_class.blockwise(
            WithoutContext(self.base), self.input_shape, self.hparams
        )

    def answer_together(self, x: Tensor) -> Tensor:
        return self._having_observed(x).predict(x)

    def online(self) -> Callable[[Tensor], Tensor]:
        return self.adapter_class(WithoutContext(self.base), self.hparams).step

    def _given(self, queries: Tensor, context: Tensor) -> Tensor:
        if not len(context):
            encoded = self.base.encode(queries)
            return self.base.answer(encoded, encoded[:0], [0])[0]
        adapter = self._having_observed(context)
        if self.base.stateless and adapter.isolates:
            return adapter.predict(queries)
        # It remembers what it has checked. In `vars`, so that it is no submodule.
        checked = vars(self).setdefault("_checked", ForeignPredictor(adapter, self.input_shape))
        return checked.answer(queries, queries[:0], [0])[0]

    def _having_observed(self, x: Tensor) -> Adapter:
        if self._adapter is None:
            self._adapter = self.adapter_class(WithoutContext(self.base), self.hparams)
        else:
            self._adapter.reset()
        self._adapter.observe(x)
        return self._adapter


class _AtTestTime(AdapterSettings):
    @classmethod
    def specs(cls, dataset: str = "", preset: str = PRESETS[0]) -> dict[str, Hparam]:
        return {k: replace(v, test_time=True) for k, v in super().specs(dataset, preset).items()}


class TrainedToAdapt(ERM):
    adapter_class: ClassVar[type[Adapter]]
    uses_context = True

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        # The host's code builds every algorithm on its own network, and predicts without context.
        if self.settings.backbone != "host":
            self.check_context_size(1)

    def check_context_size(self, size: int) -> None:
        if size:
            self.adapter_class.check(self.network, self.hparams)

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        if not max(sizes):
            return super().answer(queries, context, sizes)
        return Episodic(self, self.adapter_class, self.hparams).answer(queries, context, sizes)

    def blockwise(self) -> Blockwise | None:
        if self.overrides("answer", TrainedToAdapt):
            return None
        return Episodic(self, self.adapter_class, self.hparams).blockwise()

    def online(self) -> Callable[[Tensor], Tensor]:
        return Episodic(self, self.adapter_class, self.hparams).online()

    def answer_together(self, x: Tensor) -> Tensor:
        return Episodic(self, self.adapter_class, self.hparams).answer_together(x)


@cache
def _algorithm(name: str, adapter_class: type[Adapter]) -> type:
    own = type(adapter_class.settings)
    settings = type(own.__name__, (_AtTestTime,) + (own,) * (not issubclass(_AtTestTime, own)), {})
    members = {"adapter_class": adapter_class, "settings": settings(), "__module__": __name__}
    return type(name, (TrainedToAdapt,), members, stateless=True)


def __getattr__(name: str) -> Any:
    try:
        entry = None if name.startswith("_") else registry.plugin_entry("adapter", name)
    except UserError as error:
        raise AttributeError(str(error)) from error
    if entry is None:
        raise AttributeError(name)
    return _algorithm(registry.unmarked(entry.name), entry.load())
