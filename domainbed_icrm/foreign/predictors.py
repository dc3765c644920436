"""Other people's modules: as plain copies, and as a `Predictor` whose queries never meet."""

import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from domainbed_icrm.core.predictor import Predictor, Shape
from domainbed_icrm.core.task import Task
from domainbed_icrm.runtime.state import UNGUARDED, Snapshot, copy_module

#: Errors in a row's logits, relative to the largest.
TOLERANCE, COARSEST_ROUNDING = 1e-4, 0.05


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def without_optimizers(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`. An optimizer's state is twice the size of the weights."""
    held = (value for module in model.modules() for value in vars(module).values())
    return {id(value): None for value in held if isinstance(value, Optimizer)}


@torch.inference_mode(False)
def plain_copy(model: nn.Module) -> nn.Module:
    """Uncompiled, and in float32 or better: half precision rounds an adapter's steps away.

    It shares the weights that need no conversion.
    """
    kept = without_optimizers(model)
    for tensor in chain(model.parameters(), model.buffers()):
        kept[id(tensor)] = tensor
        if tensor.dtype in (torch.float16, torch.bfloat16):
            precise = tensor.detach().float()
            is_weight = isinstance(tensor, nn.Parameter)
            kept[id(tensor)] = nn.Parameter(precise) if is_weight else precise
    plain = copy_module(model, kept)
    for module in list(plain.modules()):
        # Such a function would go on calling the original's layers.
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            del module.forward
        for name, child in module.named_children():
            if (inner := unwrapped(child)) is not child:
                setattr(module, name, inner)
    return plain


def as_predictor(algorithm: Any, input_shape: Shape, task: Task | None = None) -> Predictor:
    """Any algorithm as a predictor. With `task`, all of its parts are told what a target is."""
    inner = algorithm.base if getattr(algorithm, "is_wrapper", False) else algorithm
    predictor = inner if isinstance(inner, Predictor) else ForeignPredictor(inner, input_shape)
    if task:
        predictor.task = task
        if inner is not algorithm:
            algorithm.task = task
    return predictor


class ForeignPredictor(Predictor):
    """The host's or a plugin's algorithm. It gets context if its `predict` has that parameter.

    Each call of `predict` starts from the same state, and leaves none behind.
    """

    def __init__(self, algorithm: Any, input_shape: Shape) -> None:
        super().__init__(input_shape, getattr(algorithm, "hparams", {}))
        self.algorithm = algorithm
        parameters = inspect.signature(predict_of(algorithm)).parameters
        self.uses_context = self.takes_context = "context" in parameters
        self._snapshot: Snapshot | None = None
        self._n_batches = 0
        #: The context sizes at which it was caught letting queries see each other.
        self._sizes_scored_by_row: set[int] = set()

    @contextmanager
    def guarded(self) -> Iterator[Callable[[], None]]:
        outer, self._snapshot = self._snapshot, self._snapshot or Snapshot(self.algorithm)
        try:
            yield lambda: None  # `_call` has done it.
        finally:
            self._snapshot = outer

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        with self.guarded():
            if not self.takes_context:
                return self._isolated(queries, context[:0]).expand(len(sizes), -1, -1)
            return torch.stack([self._isolated(queries, context[:size]) for size in sizes])

    def _isolated(self, x: Tensor, context: Tensor) -> Tensor:
        """One batched call if checks show that it is sound; otherwise a call per row."""
        if len(context) not in self._sizes_scored_by_row:
            logits, is_random = self._call(x, context)
            checked = len(x) > 1 and not UNGUARDED.get()
            if not (is_random or (checked and self._depends_on_batch(x, context, logits))):
                return self.task.outputs(logits)
            self._sizes_scored_by_row.add(len(context))
        # MTL draws noise even in eval mode; a seed from the row's bytes ties it to the row.
        seeds = (zlib.crc32(row.tobytes()) for row in x.float().cpu().numpy())
        rows = zip(x.split(1), seeds, strict=True)
        return self.task.outputs(torch.cat([self._call(x, context, seed)[0] for x, seed in rows]))

    def _depends_on_batch(self, x: Tensor, context: Tensor, logits: Tensor) -> bool:
        """A batch of another size rounds differently, on a GPU or in bf16 by far more than the
        tolerance. A batch of the same size with other neighbours does not, so that decides."""

        def changes_among_copies(kept: Sequence[int], filler: int) -> bool:
            source = torch.full((len(x),), filler)
            source[list(kept)] = torch.tensor(kept)
            again = self._call(x[source], context)[0]
            return max(_errors(again[list(kept)], logits[list(kept)])) > TOLERANCE

        least_sure = int(logits.float().softmax(1).amax(1).argmin())
        rows = [least_sure, (least_sure + 1 + self._n_batches % (len(x) - 1)) % len(x)]
        alone = torch.cat([self._call(x[row : row + 1], context)[0] for row in rows])
        error, worst = max(zip(_errors(alone, logits[rows]), rows, strict=True))
        if error > COARSEST_ROUNDING:
            return True
        if error > TOLERANCE and changes_among_copies([worst], worst):
            return True
        # Checking every row triples the cost, so it is done for batch number 1, 2, 4, 8, ...
        self._n_batches += 1
        if self._n_batches.bit_count() > 1:
            return False
        return any(changes_among_copies(range(start, len(x), 2), start) for start in (0, 1))

    def _call(self, x: Tensor, context: Tensor, seed: int | None = None) -> tuple[Tensor, bool]:
        """The logits, and whether random numbers were drawn for them."""
        assert self._snapshot
        given = {"context": context.clone() if len(context) else None} if self.takes_context else {}
        try:
            if seed is not None:
                self._snapshot.reseed(seed)
            logits = predict_of(self.algorithm)(x.clone(), **given).clone()
            return logits, seed is None and self._snapshot.drew_random_numbers()
        finally:
            self._snapshot.restore()


class WithoutContext(nn.Module):
    """A method as a plain module from inputs to logits, whose layers keep the modes they are in."""

    def __init__(self, method: Predictor) -> None:
        super().__init__()
        self.inner = method.algorithm if isinstance(method, ForeignPredictor) else method
        self.task = method.task

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self.inner, Predictor):
            return self.task.outputs(predict_of(self.inner)(x))
        return self.inner.without_context(x)


def predict_of(algorithm: Any) -> Callable[..., Tensor]:
    """A plain torch module has only its `forward`."""
    return getattr(algorithm, "predict", algorithm)


def _errors(found: Tensor, expected: Tensor) -> list[float]:
    """For each row, relative to its largest logit."""
    scale = expected.float().abs().amax(1).clamp_min(1e-2)
    return ((found.float() - expected.float()).abs().amax(1) / scale).tolist()
