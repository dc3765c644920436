"""For each adapter, the algorithm of its name: it trains as the baseline, and then adapts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from torch import Tensor

from domainbed_icrm.adapt.adapted import Adapted
from domainbed_icrm.adapt.base import Adapter, AdapterSettings
from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.blockwise import Blockwise
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.networks.layers import Shape
from domainbed_icrm.settings import PRESETS, Hparam, Hparams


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
        return Adapted(self, self.adapter_class, self.hparams).answer(queries, context, sizes)

    def blockwise(self) -> Blockwise | None:
        if self.overrides("answer", TrainedToAdapt):
            return None
        return Adapted(self, self.adapter_class, self.hparams).blockwise()

    def online(self) -> Callable[[Tensor], Tensor]:
        return Adapted(self, self.adapter_class, self.hparams).online()

    def answer_together(self, x: Tensor) -> Tensor:
        return Adapted(self, self.adapter_class, self.hparams).answer_together(x)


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
    return _algorithm(entry.name.removeprefix(registry.PREFIX), entry.load())
