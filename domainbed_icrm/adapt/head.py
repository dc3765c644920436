"""A model's last linear layer, and the features that it reads."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams


class Read(NamedTuple):
    head: nn.Linear
    features: Tensor
    logits: Tensor


class OnFeatures(Adapter):
    """An adapter that changes no weight, and works on what the head reads."""

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        if not any(isinstance(layer, nn.Linear) for layer in model.modules()):
            raise UserError(f"{cls.__name__} needs a model that ends in a linear layer.")

    def reset(self) -> None:
        if not hasattr(self, "network"):  # One copy will do.
            super().reset()


@torch.no_grad()
def read(adapter: str, model: nn.Module, x: Tensor) -> Read:
    """The head is the linear layer that runs last, wherever it is kept."""
    last: list[Any] = []

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        last[:] = layer, inputs[0]

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        logits = model(x)
    own = last[0](last[1]).flatten() if last else logits[:0]  # The model may have overwritten it.
    if len(own) != logits.numel() or not own.allclose(logits.flatten(), 0, 0, equal_nan=True):
        raise UserError(
            f"{adapter} needs the logits to be the output of a linear layer, one for each class."
        )
    return Read(last[0], last[1].reshape(len(x), -1), logits)
