"""A trained method and an adapter, as one method that the evaluator can score."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.methods.base import Method
from domainbed_icrm.methods.blockwise import Blockwise
from domainbed_icrm.methods.scoring import ForeignMethod, predict_of, two_columns
from domainbed_icrm.settings import Hparams


class WithoutContext(nn.Module):
    """A method as a plain module from inputs to logits, whose layers keep the modes they are in."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.inner = method.algorithm if isinstance(method, ForeignMethod) else method

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self.inner, Method):
            return two_columns(predict_of(self.inner)(x))
        encoded = self.inner.encode(x)
        return self.inner.answer(encoded, encoded[:0], [0])[0]


class Adapted(Method):
    """For each context, the adapter starts afresh and observes it. At context 0 it is the base."""

    def __init__(self, base: Method, adapter_class: type[Adapter], hparams: Hparams) -> None:
        super().__init__(base.input_shape, 0, 0, hparams)
        self.base, self.adapter_class = base, adapter_class
        self.takes_integers = base.takes_integers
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
        checked = vars(self).setdefault("_checked", ForeignMethod(adapter, self.input_shape))
        return checked.answer(queries, queries[:0], [0])[0]

    def _having_observed(self, x: Tensor) -> Adapter:
        if self._adapter is None:
            self._adapter = self.adapter_class(WithoutContext(self.base), self.hparams)
        else:
            self._adapter.reset()
        self._adapter.observe(x)
        return self._adapter
