"""A model with an adapter that starts afresh for each context; and each adapter as an algorithm."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm import registry
from domainbed_icrm.adapt.base import Adapter, AdapterSettings, Adapting, Learnt
from domainbed_icrm.core.predictor import Blockwise, Predictor, Shape, Traceable
from domainbed_icrm.core.task import Classification
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.predictors import ForeignPredictor, WithoutContext
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.settings import PRESETS, Hparam, Hparams


def check_has_classes(base: Predictor, adapter: str) -> None:
    if not isinstance(base.task, Classification):
        raise UserError(f"{adapter} needs classes, and this is {base.task.name}.")


class Episodic(Adapting):
    """For each context, the adapter starts afresh and observes it. At context 0 it is the base."""

    def __init__(
        self,
        base: Predictor,
        adapter_class: type[Adapter],
        hparams: Hparams,
        learnt: Learnt | None = None,
    ) -> None:
        super().__init__(base.input_shape, hparams)
        check_has_classes(base, adapter_class.__name__)
        self.base, self.adapter_class = base, adapter_class
        self.learnt = learnt or {}
        self.takes_integers, self.task = base.takes_integers, base.task
        self.outlier_rule = base.outlier_rule
        self._adapter: Adapter | None = None

    def episodic(self, settings: Hparams) -> "Episodic":
        return Episodic(self.base, self.adapter_class, self.hparams | settings, self.learnt)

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
        return torch.stack([self._answer_after(queries, context[:size]) for size in sizes])

    def blockwise(self) -> Blockwise | None:
        has_one = self.adapter_class.blockwise is not Adapter.blockwise
        if not (has_one and self.base.stateless) or self.base.takes_integers:
            return None
        return self._new_adapter().blockwise(self.input_shape)

    def traceable(self) -> Traceable | None:
        return self._new_adapter().traceable()

    def answer_together(self, x: Tensor) -> Tensor:
        return self._adapted_to(x).predict(x)

    def online(self) -> Callable[[Tensor], Tensor]:
        return self._new_adapter().step

    def _new_adapter(self) -> Adapter:
        adapter = self.adapter_class(WithoutContext(self.base), self.hparams)
        return adapter.load_learnt(self.learnt)

    def _answer_after(self, queries: Tensor, context: Tensor) -> Tensor:
        if not len(context):
            return self.base.without_context(queries)
        adapter = self._adapted_to(context)
        if self.base.stateless and adapter.isolates:
            return adapter.predict(queries)
        # It remembers what it has checked. In `vars`, so that it is no submodule.
        checked = vars(self).setdefault("_checked", ForeignPredictor(adapter, self.input_shape))
        return checked.without_context(queries)

    def _adapted_to(self, x: Tensor) -> Adapter:
        if self._adapter is None:
            self._adapter = self._new_adapter()
        else:
            self._adapter.reset()
        self._adapter.observe(x)
        return self._adapter


class _AtTestTime(AdapterSettings):
    @classmethod
    def specs(cls, dataset: str = "", preset: str = PRESETS[0]) -> dict[str, Hparam]:
        return {k: replace(v, test_time=True) for k, v in super().specs(dataset, preset).items()}


LEARNT = "learnt."


class TrainedToAdapt(ERM, Adapting):
    """What its adapter has learnt is saved with its weights, though no shape is known before."""

    tasks = Predictor.tasks
    uses_context = True

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.learnt: Learnt = {}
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
        return self.episodic({}).answer(queries, context, sizes)

    def blockwise(self) -> Blockwise | None:
        if self.overrides("answer", TrainedToAdapt):
            return None
        return self.episodic({}).blockwise()

    def online(self) -> Callable[[Tensor], Tensor]:
        return self.episodic({}).online()

    def traceable(self) -> Traceable | None:
        return self.episodic({}).traceable()

    def answer_together(self, x: Tensor) -> Tensor:
        return self.episodic({}).answer_together(x)

    def episodic(self, settings: Hparams) -> Episodic:
        return Episodic(self, self.adapter_class, self.hparams | settings, self.learnt)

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
    return type(name, (TrainedToAdapt,), members, stateless=True)


def __getattr__(name: str) -> Any:
    try:
        entry = None if name.startswith("_") else registry.plugin_entry("adapter", name)
    except UserError as error:
        raise AttributeError(str(error)) from error
    if entry is None:
        raise AttributeError(name)
    return _algorithm(registry.unmarked(entry.name), entry.load())
