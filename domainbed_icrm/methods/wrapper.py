"""An algorithm that trains another, which then predicts for it."""

import copy
from functools import cache
from typing import Any, ClassVar

from torch import nn

from domainbed_icrm.catalogue import registry
from domainbed_icrm.networks.layers import Shape
from domainbed_icrm.settings import Hparams, JobSettings


class Wrapper(nn.Module):
    """The class of a `WrapperEntry`. A subclass defines `update` and `predict`."""

    settings = JobSettings()
    base_name: ClassVar[str]

    @classmethod
    @cache
    def around(cls, name: str, base_name: str) -> type["Wrapper"]:
        return type(name, (cls,), {"base_name": base_name, "__module__": cls.__module__})

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__()
        self.hparams = hparams
        self.input_shape = tuple(input_shape)
        base_class = registry.algorithm(self.base_name).load()
        self.base: Any = base_class(input_shape, num_classes, num_domains, hparams)

    def export(self) -> nn.Module:
        """A copy of the base that needs nothing of the wrapper."""
        return copy.deepcopy(self.base)
