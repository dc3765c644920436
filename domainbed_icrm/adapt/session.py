"""What adapters share while a model's weights stay the same: its data, and how adapting went."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Session:
    #: From a count and a batch size to random training inputs, if they are at hand.
    source: Callable[[int, int], Iterator[Tensor]] | None = None
    #: "batches" observed; of those, "idle" ones changed nothing, and "reset" ones undid all.
    outcomes: Counter[str] = field(default_factory=Counter)
    #: For what depends only on the weights and on `source`.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Session] = ContextVar("session")


def session() -> Session:
    return _current.get(None) or Session()
