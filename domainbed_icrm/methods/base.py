"""What the methods share: DomainBed's contract, plus prediction from context."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.snapshot import Snapshot
from domainbed_icrm.methods.stream import Stream
from domainbed_icrm.networks.backbone import Shape

Minibatches = Sequence[tuple[Tensor, Tensor]]
Losses = dict[str, float | Tensor]


class Method(nn.Module):
    """A subclass defines `update` and `answer`, and may define `encode`."""

    uses_context = True
    uses_labels = False
    #: The longest context that it can take, if there is a limit.
    max_context: int | None = None
    #: True if its dataset's inputs are integers, such as token ids.
    takes_integers = False

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)
        self.hparams = hparams

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> Losses:
        """One training step on a list of (x, y), each from one environment."""
        raise NotImplementedError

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
        if type(self).__module__.startswith("domainbed_icrm."):
            yield lambda: None  # These adapt copies, which the tests check.
            return
        snapshot = Snapshot(self)
        try:
            yield snapshot.restore
        finally:
            snapshot.restore()

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        """For inputs that arrive one by one: each has the up to `window` before it as context."""
        return Stream(self, window, stride)

    def default_window(self) -> int:
        return self.max_context or max(1, *self.hparams.get("context_sizes", [100]))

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


def logged(value: Tensor) -> float | Tensor:
    """A loss to return from `update`. Reading it off an accelerator would stall each step."""
    return value.item() if value.is_cpu else value.detach()


def adam(network: nn.Module, hparams: Hparams, fused: bool | None = None) -> torch.optim.Adam:
    return torch.optim.Adam(
        network.parameters(), hparams["lr"], weight_decay=hparams["weight_decay"], fused=fused
    )
