"""A model with an adapter that starts afresh for each context; and each adapter as an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm import registry
from domainbed_icrm.adapt.base import Adapter, AdapterSettings, Learnt
from domainbed_icrm.core.predictor import Blockwise, Predictor, Shape, Traceable, session
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.predictors import WithoutContext, as_predictor
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.settings import PRESETS, Hparam, Hparams


def check_task(base: Predictor, adapter: type[Adapter]) -> None:
    if base.task.name not in adapter.tasks:
        raise UserError(f"{adapter.__name__} needs classes, and this is {base.task.name}.")


class Adapting(Predictor):
    """For each context, the adapter starts afresh and observes it. At context 0 it is the base."""

    adapter_class: type[Adapter]
    base: Predictor
    learnt: Learnt

    def episodic(self, settings: Hparams) -> "Episodic":
        """The same model and adapter, with `settings` changed."""
        return Episodic(self.base, self.adapter_class, self.hparams | settings, self.learnt)

    @property
    def takes_labels(self) -> bool:  # type: ignore[override]
        return self.adapter_class.takes_labels

    @property
    def n_labels(self) -> int:  # type: ignore[override]
        return self.hparams.get("labels", 0) if self.takes_labels else 0

    def showing_labels(self, count: int) -> Predictor:
        return (
            self.episodic({"labels": count}) if self.takes_labels else super().showing_labels(count)
        )

    def check_context_size(self, size: int) -> None:
        if size:
            self.adapter_class.check(self.base, self.hparams)

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        return torch.stack([self._answer_after(queries, context, labels, size) for size in sizes])

    def blockwise(self) -> Blockwise | None:
        has_one = self.adapter_class.blockwise is not Adapter.blockwise
        if not (has_one and self.base.stateless) or self.base.takes_integers:
            return None
        if not (own := self._new_adapter().blockwise(self.input_shape)):
            return None

        def answer(
            queries: Tensor, context: Tensor, sizes: Sequence[int], y: Tensor | None
        ) -> Tensor:
            return own.answer(queries, context, sizes, y if y is None else self.task.scaled(y))

        return replace(own, answer=answer)

    def traceable(self) -> Traceable | None:
        return self._new_adapter().traceable()

    def answer_together(self, x: Tensor) -> Tensor:
        return self._adapted_to(x).predict(x)

    def online(self) -> Callable[[Tensor], Tensor]:
        return self._new_adapter().step

    def _new_adapter(self) -> Adapter:
        return self.adapter_class(WithoutContext(self.base), self.hparams).load_learnt(self.learnt)

    def _answer_after(
        self, queries: Tensor, context: Tensor, y: Tensor | None, size: int
    ) -> Tensor:
        if not size:
            return self.base.without_context(queries)
        adapter = self._adapted_to(
            context[:size], *([] if y is None else [self.task.scaled(y[:size])])
        )
        if self.base.stateless and adapter.isolates:
            return adapter.predict(queries)
        # It remembers what it has checked.
        checked = as_predictor(adapter, self.input_shape, self.task)
        return session().memo.setdefault((self, "checked"), checked).without_context(queries)

    def _adapted_to(self, x: Tensor, *labels: Tensor) -> Adapter:
        """One adapter serves a whole evaluation, since a new one would copy the model."""
        memo = session().memo
        if self in memo:
            memo[self].reset()
        else:
            memo[self] = self._new_adapter()
        memo[self].observe(x, *labels)
        return memo[self]


class Episodic(Adapting):
    """Any trained model with an adapter."""

    def __init__(
        self, base: Predictor, adapter_class: type[Adapter], hparams: Hparams, learnt: Learnt
    ) -> None:
        super().__init__(base.input_shape, hparams)
        check_task(base, adapter_class)
        self.base, self.adapter_class, self.learnt = base, adapter_class, learnt
        self.takes_integers, self.task = base.takes_integers, base.task
        self.outlier_rule = base.outlier_rule

    def guarded(self) -> Any:
        return self.base.guarded()  # The adapter works on a copy.


class _AtTestTime(AdapterSettings):
    @classmethod
    def specs(cls, dataset: str = "", preset: str = PRESETS[0]) -> dict[str, Hparam]:
        return {k: replace(v, test_time=True) for k, v in super().specs(dataset, preset).items()}


LEARNT = "learnt."


class TrainedToAdapt(Adapting, ERM):
    """What its adapter has learnt is saved with its weights, though no shape is known before."""

    uses_context = True
    base: Any = property(lambda self: self)

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        super()._build_for(input_shape, num_classes)
        self.learnt = {}
        # The host's code builds every algorithm on its own network, and predicts without context.
        if self.settings.backbone != "host":
            self.check_context_size(1)

    def without_context(self, x: Tensor) -> Tensor:
        return self.network(x)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state.update({prefix + LEARNT + name: value for name, value in self.learnt.items()})

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        own = [key for key in state if key.startswith(prefix + LEARNT)]
        self.learnt = {key.removeprefix(prefix + LEARNT): state.pop(key) for key in own}
        super()._load_from_state_dict(state, prefix, *rest)


@cache
def _algorithm(name: str, adapter_class: type[Adapter]) -> type:
    own = type(adapter_class.settings)
    bases = (_AtTestTime,) if issubclass(_AtTestTime, own) else (_AtTestTime, own)
    settings = type(own.__name__, bases, {})
    members = {"adapter_class": adapter_class, "settings": settings(), "__module__": __name__}
    members["tasks"] = adapter_class.tasks
    return type(name, (TrainedToAdapt,), members, stateless=True)


def __getattr__(name: str) -> Any:
    try:
        entry = None if name.startswith("_") else registry.plugin_entry("adapter", name)
    except UserError as error:
        raise AttributeError(str(error)) from error
    if entry is None:
        raise AttributeError(name)
    return _algorithm(registry.unmarked(entry.name), entry.load())
