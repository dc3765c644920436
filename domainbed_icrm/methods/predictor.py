"""Prediction from context: the half of a method that the evaluator uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.blockwise import Blockwise
from domainbed_icrm.methods.snapshot import Snapshot
from domainbed_icrm.networks.layers import Shape
from domainbed_icrm.settings import Hparams, JobSettings, Setting, one_of


class BatchFormSettings(JobSettings):
    """Of a method that has `answer_together`."""

    eval_form = Setting("protocol", one_of("protocol", "batch"), test_time=True)


class Predictor(nn.Module):
    """A subclass defines `answer`, and may define `encode`.

    One that is declared with `stateless=True` promises that neither changes it, which spares the
    evaluator a copy. Its subclasses must promise for themselves.
    """

    settings = JobSettings()
    uses_context = True
    uses_labels = False
    #: The longest context that it can take, if there is a limit.
    max_context: int | None = None
    #: True if its dataset's inputs are integers, such as token ids.
    takes_integers = False
    stateless = False
    #: False for one that has learned nothing from its dataset.
    trains = True

    def __init_subclass__(cls, stateless: bool = False, **more: Any) -> None:
        super().__init_subclass__(**more)
        cls.stateless = stateless

    def __init__(self, input_shape: Shape, hparams: Hparams) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)
        self.hparams = hparams

    def encode(self, x: Tensor) -> Tensor:
        """The work on each input that no context affects. The evaluator does it once."""
        return x

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        """Logits [sizes, queries, classes], given the first k of `context` for each k in `sizes`.

        Both come from `encode`. No query may affect another's logits.
        """
        raise NotImplementedError

    def blockwise(self) -> Blockwise | None:
        """A faster way to the logits of `answer`, if there is one."""
        return None

    def answer_together(self, x: Tensor) -> Tensor:
        """Logits for inputs that are their own context, as some methods were published."""
        raise UserError(f"{type(self).__name__} has no batch form: its queries never meet.")

    def online(self) -> Callable[[Tensor], Tensor]:
        """A new stream: a function from each batch, in turn, to its logits.

        By default a batch's context is the latest inputs, its own included.
        """
        if self.uses_labels:
            raise UserError(
                f"{type(self).__name__} reads its context's labels, so it cannot have its own "
                "batch as context."
            )
        seen: list[Tensor] = []

        def step(x: Tensor) -> Tensor:
            encoded = self.encode(x)
            seen[:] = [torch.cat([*seen, encoded])[-max(len(x), self.default_window()) :]]
            return self.answer(encoded, seen[0], [len(seen[0])])[0]

        return step

    def attend(self, x: Tensor, context: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Hidden states [n, width], and each layer's attention [heads, n, len(context) + 1]."""
        raise UserError(f"{type(self).__name__} does not attend to unlabeled examples.")

    def predict(
        self, x: Tensor, context: Tensor | None = None, context_labels: Tensor | None = None
    ) -> Tensor:
        """Logits for x [n, *input_shape]. Each row sees the context and itself, never another."""
        self.check_inputs(x, "x")
        with evaluating(self):
            queries = self.encode(x)
            if context is None or not len(context) or not self.uses_context:
                return self.answer(queries, queries[:0], [0])[0]
            self.check_inputs(context, "context")
            self.check_context_size(len(context))
            self.check_labels(context_labels, len(context))
            return self.answer(queries, self.encode(context), [len(context)], context_labels)[0]

    @contextmanager
    def guarded(self) -> Iterator[Callable[[], None]]:
        """Gives a function that undoes all that predicting has done; it also runs at the end."""
        if self.stateless:
            yield lambda: None
            return
        snapshot = Snapshot(self)
        try:
            yield snapshot.restore
        finally:
            snapshot.restore()

    def overrides(self, name: str, base: type | None = None) -> bool:
        return getattr(type(self), name) is not getattr(base or Predictor, name)

    def default_window(self) -> int:
        return self.max_context or max(1, *self.settings.context_sizes)

    def check_inputs(self, x: Tensor, name: str) -> None:
        if tuple(x.shape[1:]) != self.input_shape or not (
            x.is_floating_point() or self.takes_integers
        ):
            raise UserError(
                f"{name} must be floats of shape (n, {', '.join(map(str, self.input_shape))}), "
                f"not {x.dtype} of shape {tuple(x.shape)}."
            )

    def check_context_size(self, size: int) -> None:
        if self.max_context is not None and size > self.max_context:
            raise UserError(
                f"A context of {size} is longer than the {self.max_context} that this model has "
                "learned positions for. Use a shorter one, or train with positions set to none."
            )

    def check_labels(self, labels: Tensor | None, count: int) -> None:
        if self.uses_labels and (labels is None or labels.shape != (count,)):
            raise UserError(f"{type(self).__name__} needs one label for each context example.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each layer is back in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
