"""A user's arrays as a model's inputs."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.errors import UserError


def like_weights(model: nn.Module) -> Tensor:
    """A tensor with the model's device and type of float, also if it has no parameters."""
    weights = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    return next(weights, torch.zeros(()))


def as_inputs(x: Any, name: str, model: nn.Module, keep_integers: bool = False) -> Tensor:
    """A tensor, an array, a frame or lists -> the model's device, and its type of float."""
    like = like_weights(model)
    if not isinstance(x, Tensor):
        try:
            array = np.asarray(x)
            whole = keep_integers and array.dtype.kind in "biu"
            x = torch.from_numpy(array.astype(np.int64 if whole else np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} must be an array of numbers: {error}.") from error
    return x.to(like.device, like.dtype if x.is_floating_point() else None)


def blame_inputs(logits: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """The logits, unless an input has spoilt them. A method may take NaN for a missing value."""
    if not logits.isfinite().all():
        for name, x in inputs.items():
            check_finite(x, name)
    return logits


def check_finite(x: Tensor, name: str) -> Tensor:
    if len(rows := (~x.isfinite()).nonzero()):
        raise UserError(f"{name} holds NaN or infinity, first in row {int(rows[0, 0])}.")
    return x
