"""A `Predictor` gives outputs from queries and a context. It is all that evaluation uses."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain
from types import UnionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.algorithms import WITH_LABELS
from domainbed_icrm.core.outliers import OutlierRule
from domainbed_icrm.core.task import Classification, Task
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.state import Snapshot
from domainbed_icrm.settings import Hparams, JobSettings

NO_LABELS = f"This model cannot use labels. Leave them out, or fit {WITH_LABELS}, which can."

Shape = tuple[int, ...]
#: (inputs, context, count) -> the outputs after the first `count` rows of the context. That of a
#: method that `takes_labels` may get those too.
Traceable = Callable[..., Tensor]
#: A batch of inputs on the model's device, with their targets and their domains' numbers.
Labelled = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Blockwise:
    """A method's `encode` and `answer`, in a form that the evaluator can batch."""

    encode: Callable[[Tensor], Tensor]
    #: As `Predictor.answer`, but queries, context and labels have an axis of blocks in front,
    #: and the logits are [sizes, blocks, queries, classes].
    answer: Callable[[Tensor, Tensor, Sequence[int], Tensor | None], Tensor]
    #: How many numbers `encode` gives for an input.
    width: int
    #: The memory that one takes in `answer`, where an input in the backbone takes 1.
    query_cost: float = 1.0
    context_cost: float = 1.0
    #: (queries, context, lengths [blocks, queries]) -> [blocks, queries, classes], where each
    #: query has its own prefix of the context. Overlapping windows then share their work.
    answer_each: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


@dataclass
class Session:
    """What an adapter may read and note during one evaluation, or in one adaptation."""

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


def check_outputs(logits: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """Names the input that made them not finite. A method may take NaN for a missing value."""
    if not math.isfinite(logits.detach().sum()):
        for name, x in inputs.items():
            check_finite(x, name)
    return logits


def check_finite(x: Tensor, name: str) -> Tensor:
    if len(rows := (~x.isfinite()).nonzero()):
        raise UserError(f"{name} holds NaN or infinity, first in row {int(rows[0, 0])}.")
    return x


def no_labels(x: Tensor) -> Tensor:
    return torch.full((len(x),), torch.nan, device=x.device)


def latest(labels: Tensor, count: int) -> Tensor:
    """The places of the last `count` rows, where no unlabeled row pushes out a labelled one."""
    return (~labels.isnan()).byte().argsort(stable=True)[-count:].sort().values


class Precomputed(nn.Module):
    """For a model that is no torch module: a row holds its outputs, and then any features."""

    def __init__(self, n_outputs: int) -> None:
        super().__init__()
        self.n_outputs = n_outputs

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.n_outputs]


def features_and_outputs(
    model: nn.Module, x: Tensor, head: type | UnionType = nn.Linear | Precomputed
) -> tuple[Tensor, Tensor]:
    """Features are what the last `head` layer reads; without one, vectors or else the outputs."""
    features = x if x.ndim == 2 and x.is_floating_point() else None

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        nonlocal features
        if inputs and inputs[0].ndim > 1 and math.prod(inputs[0].shape[:-1]) == x.shape[0]:
            start = layer.n_outputs if isinstance(layer, Precomputed) else 0
            features = inputs[0].flatten(0, -2)[:, start:]

    with before_forward(model, head, note):
        outputs = model(x)
    return (features if features is not None and features.shape[1] else outputs), outputs


@contextmanager
def before_forward(
    model: nn.Module, kind: type | UnionType, hook: Callable[[Any, tuple[Tensor]], None]
) -> Iterator[None]:
    """Inside, `hook` gets each layer of that kind and its inputs, just before the layer runs."""
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, kind):
                hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


class Predictor(nn.Module):
    """A subclass defines `answer`, and may define `encode`.

    One that is declared with `stateless=True` promises that neither changes it, which spares the
    evaluator a copy. Its subclasses must promise for themselves.
    """

    settings = JobSettings()
    #: Training sets it to the data's.
    task: Task = Classification()
    #: The names of the tasks that it can be trained for.
    tasks: Sequence[str] = (Classification.name,)
    uses_context = True
    #: True if it needs a label for every row of a context.
    uses_labels = False
    #: True if it can do with labels for some. The others' are NaN.
    takes_labels = False
    #: How many of a context's first rows show it their labels in an evaluation.
    n_labels = 0
    #: The longest context that it can take, if there is a limit.
    max_context: int | None = None
    #: True if its dataset's inputs are integers, such as token ids.
    takes_integers = False
    stateless = False
    #: False for one that has learned nothing from its dataset.
    trains = True
    #: Training replaces it with one that knows the training data's ranges.
    outlier_rule = OutlierRule()
    #: The `Adapter` that reads its context, if one does.
    adapter_class: Any = None

    def __init_subclass__(cls, stateless: bool = False, **more: Any) -> None:
        super().__init_subclass__(**more)
        cls.stateless = stateless
        # A shortcut that was written for an ancestor's `answer` would pass over a newer one.
        for name in ("blockwise", "answer_among", "precompute", "stream"):
            if name not in next(vars(c) for c in cls.__mro__ if vars(c).keys() & {name, "answer"}):
                setattr(cls, name, getattr(Predictor, name))

    def __init__(self, input_shape: Shape, hparams: Hparams) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape)
        self.hparams = hparams

    def set_classes(self, class_names: Sequence[str]) -> None:
        """Called before training, for a method that uses the classes' names."""

    def encode(self, x: Tensor) -> Tensor:
        """The work on each input that no context affects. The evaluator does it once."""
        return x

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        """Logits [sizes, queries, classes], given the first k of `context` for each k in `sizes`.

        Both come from `encode`. No query may affect another's logits.
        """
        raise NotImplementedError

    def ask(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None
    ) -> Tensor:
        """Calls `answer`, which has the labels as a fourth parameter if it reads any."""
        reads_labels = self.uses_labels or self.takes_labels
        return self.answer(queries, context, sizes, *([labels] if reads_labels else []))

    def showing_labels(self, count: int) -> "Predictor":
        """The same, with that `n_labels`."""
        if count and self.uses_labels:
            raise UserError(
                f"{type(self).__name__} reads all of a context's labels, so its context size is "
                f"their number. Leave out labels, or fit {WITH_LABELS}."
            )
        if count:
            raise UserError(NO_LABELS)
        return self

    def without_context(self, x: Tensor) -> Tensor:
        """Logits [n, classes] of inputs that are not yet encoded."""
        queries = self.encode(x)
        return self.answer(queries, queries[:0], [0])[0]

    def blockwise(self) -> Blockwise | None:
        """A faster way to the logits of `answer`, if there is one."""
        return None

    def answer_among(self, queries: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        """Logits [queries, classes], each with its `visible` [queries, rows] rows as context.

        A method defines it if contexts that overlap can share their work.
        """
        raise NotImplementedError

    def answer_together(self, x: Tensor) -> Tensor:
        """Logits for inputs that are their own context, as some methods were published."""
        raise UserError(f"{type(self).__name__} has no batch form: its queries never meet.")

    def online(self) -> Callable[[Tensor], Tensor]:
        """A new stream: a function from each batch, in turn, to its logits.

        By default a batch's context is the latest inputs, its own included.
        """
        self.check_may_be_own_context()
        seen: list[Tensor] = []

        def step(x: Tensor) -> Tensor:
            queries = self.encode(x)
            context = torch.cat([*seen, queries])[-max(len(x), self.default_window()) :]
            seen[:] = [context]
            return self.answer(queries, context, [len(context)])[0]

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
            if context is None or not len(context) or not self.uses_context:
                return self.without_context(x)
            queries = self.encode(x)
            return self.with_context(context, context_labels)(queries)

    def with_context(self, context: Tensor, labels: Tensor | None) -> Callable[[Tensor], Tensor]:
        """From encoded queries to their logits, with the work on the context done once."""
        self.check_inputs(context, "context")
        self.check_context_size(len(context))
        labels = self.checked_labels(labels, len(context))
        if self.has_outliers:
            kept = ~self.outlier_rule.outliers(self.outlier_rule.distances(context))
            context, labels = context[kept], None if labels is None else labels[kept]
        return self.precompute(self.encode(context), labels)

    @property
    def has_outliers(self) -> bool:
        """True for a method that reads a context of vectors, where `outlier_rule` applies."""
        return self.uses_context and len(self.input_shape) == 1 and not self.takes_integers

    def precompute(self, context: Tensor, labels: Tensor | None) -> Callable[[Tensor], Tensor]:
        """`with_context`, for a context that is checked and encoded."""
        return lambda queries: self.ask(queries, context, [len(context)], labels)[0]

    def traceable(self) -> Traceable | None:
        """For `export`, a form that has no branch on a length; None if there is none."""
        if not self.uses_context:
            return lambda x, *_: self.without_context(x)
        blockwise = self.blockwise()
        if blockwise is None or blockwise.answer_each is None:
            return None
        encode, each = blockwise.encode, blockwise.answer_each
        return lambda x, context, n: each(encode(x)[None], encode(context)[None], n.view(1, 1))[0]

    def stream(self, window: int | None = None, stride: int = 1) -> "Stream":
        """For inputs that arrive one by one: each has the up to `window` before it as context."""
        return Stream(self, window, stride)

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
        has_its_type = x.is_floating_point() or self.takes_integers
        if tuple(x.shape[1:]) != self.input_shape or not has_its_type:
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

    def check_may_be_own_context(self) -> None:
        if self.uses_labels or self.n_labels:
            raise UserError("A batch cannot be its own context where that shows its labels.")

    def checked_labels(self, labels: Tensor | None, count: int) -> Tensor | None:
        """Those of `count` context rows, as `answer` takes them."""
        if labels is not None and not (self.uses_labels or self.takes_labels):
            raise UserError(NO_LABELS)
        if self.uses_labels:
            if labels is None or labels.shape != (count,) or labels.isnan().any():
                raise UserError(f"{type(self).__name__} needs one label for each context example.")
            return labels.long() if isinstance(self.task, Classification) else labels
        if labels is not None and labels.shape != (count,):
            raise UserError(
                f"There are {labels.numel():,} labels for {count:,} rows. Give one for each, with "
                "None or NaN where it is not known."
            )
        return labels if labels is None else labels.float()


def _has_training_layer(model: nn.Module | None) -> bool:
    """`modules` builds each layer's name, which takes an eighth of a small model's query."""
    if model is None:
        return False
    return model.training or any(map(_has_training_layer, model._modules.values()))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each layer is back in the mode that it had."""
    modes = []
    if _has_training_layer(model):
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Stream:
    """Each input's context is the inputs before it, up to `window` of them.

    A full window drops its oldest `stride` inputs, the unlabeled ones first. A larger stride lets
    ICRM reuse its keys and values for that many more.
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
        self._distances = torch.zeros(0)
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
        labels = self.method.checked_labels(labels, len(x))
        if labels is None and self.method.takes_labels:
            labels = no_labels(x)
        logits, rule = [], self.method.outlier_rule
        with evaluating(self.method):
            for row, encoded in enumerate(self.method.encode(x).split(1)):
                logits.append(self._score(encoded, rule.outliers(self._distances)))
                if self.method.has_outliers:
                    distance = rule.distances(x[row : row + 1]).cpu()
                    self._distances = torch.cat([self._distances, distance])
                self._encoded.append(encoded.clone())
                if labels is not None:
                    self._labels.append(labels[row].to(x.device, copy=True))
                if len(self) > self.window:
                    self._shorten()
        return self.method.task.in_units(torch.cat(logits))

    def _shorten(self) -> None:
        kept = list(range(self.stride, len(self)))
        if self._labels:
            kept = latest(torch.stack(self._labels), len(kept)).tolist()
            self._labels = [self._labels[place] for place in kept]
        self._encoded = [self._encoded[place] for place in kept]
        if len(self._distances):
            self._distances = self._distances[kept]
        self._forget()

    def _score(self, query: Tensor, outliers: Tensor) -> Tensor:
        context = torch.cat([query[:0], *self._encoded])
        labels = torch.stack(self._labels) if self._labels else None
        if labels is not None and labels.isnan().all():  # That spares a fit to no labels.
            labels = None
        if outliers.any():
            context, labels = context[~outliers], None if labels is None else labels[~outliers]
        return self.method.ask(query, context, [len(context)], labels)[0]

    def _forget(self) -> None:
        """Called when the context loses examples."""
