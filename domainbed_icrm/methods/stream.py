"""Prediction for inputs that arrive one by one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.inputs import as_inputs, like_weights
from domainbed_icrm.methods.predictor import Predictor, evaluating


class Stream:
    """Each input's context is the inputs before it, up to `window` of them.

    A full window drops its oldest `stride` inputs. With stride 1 the context is always the last
    `window` inputs; a larger stride lets ICRM reuse its keys and values for that many more.
    """

    #: From raw data, and its name in an error, to inputs.
    read: Callable[[Any, str], Tensor] | None = None
    #: From labels as the user has them to columns of the logits.
    read_labels: Callable[[Any], Tensor] = staticmethod(torch.as_tensor)

    def __init__(self, method: Predictor, window: int | None, stride: int) -> None:
        self.method = method
        self.window = method.default_window() if window is None else window
        self.stride = stride
        if not 1 <= stride <= self.window:
            raise UserError(
                f"A stream needs 1 <= stride <= window, not {stride} and {self.window}."
            )
        method.check_context_size(self.window)
        self.reset()

    def reset(self) -> None:
        """Forget the context, as when the environment changes."""
        self._encoded: list[Tensor] = []
        self._labels: list[Tensor] = []
        self._forget()

    def __len__(self) -> int:
        return len(self._encoded)

    @torch.no_grad()
    def predict(self, x: Any, labels: Any = None) -> Tensor:
        """Logits for one input, or for a batch taken in order; x then joins the context.

        For a method that uses `labels`, each joins the context after its input is scored.
        """
        x = self.read(x, "x") if self.read else x
        x = as_inputs(x, "x", self.method, self.method.takes_integers)
        labels = None if labels is None else self.read_labels(labels)
        if tuple(x.shape) == self.method.input_shape:
            return self._in_turn(x[None], None if labels is None else labels.view(1))[0]
        return self._in_turn(x, labels)

    def _in_turn(self, x: Tensor, labels: Tensor | None) -> Tensor:
        self.method.check_inputs(x, "x")
        self.method.check_labels(labels, len(x))
        logits, device = [], like_weights(self.method).device
        with evaluating(self.method):
            for row, encoded in enumerate(self.method.encode(x).split(1)):
                logits.append(self._score(encoded))
                self._encoded.append(encoded.clone())
                if labels is not None:
                    self._labels.append(labels[row].to(device, copy=True))
                if len(self) > self.window:
                    del self._encoded[: self.stride], self._labels[: self.stride]
                    self._forget()
        return torch.cat(logits)

    def _score(self, query: Tensor) -> Tensor:
        context = torch.cat([query[:0], *self._encoded])
        labels = torch.stack(self._labels) if self._labels else None
        return self.method.answer(query, context, [len(context)], labels)[0]

    def _forget(self) -> None:
        """Called when the context loses examples."""
