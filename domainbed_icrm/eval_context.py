"""The one context-aware evaluator.

Accuracy at context size k: every example of a split is scored exactly once, given k unlabeled
examples of the same split, never including itself. docs/protocol.md has the rules in full.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.data.loading import Loader, to_device
from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.methods.base import Method, evaluating
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.presets import MAX_CONTEXT
from domainbed_icrm.seeding import seed_hash

MAX_BLOCK = 256


@dataclass(frozen=True)
class Block:
    """Queries that share a context. Both are row numbers, within their splits."""

    queries: np.ndarray
    context: np.ndarray
    #: For each of the evaluation's sizes that this block serves: (its column, the prefix to use).
    columns: Sequence[tuple[int, int]]
    #: True if the context is shorter than asked for, or holds repeats.
    short: bool
    repeats: bool = False


@dataclass(frozen=True)
class Score:
    #: The predicted classes [sizes, examples], in the split's order.
    predictions: np.ndarray
    accuracy: list[float]
    repeated_context: bool
    short_context: bool = False


def block_size(n: int) -> int:
    """At least two blocks, each leaving enough examples outside it for the usual context sizes.

    It ignores the sizes asked for, so that adding one never changes the result at another.
    """
    outside = min(100, (n - 1) // 25 * 25) or n - 1
    return min(MAX_BLOCK, n - outside, math.ceil(n / 2))


def plan_blocks(
    split: Split, sizes: Sequence[int], trial_seed: int, other: Split | None = None
) -> Iterator[Block]:
    """The draws, which depend on the trial seed and the environment alone.

    With `other`, the contexts come from that split instead.
    """
    if split.env.ordered and other is None:
        yield from _in_natural_order(len(split), sizes)
        return
    rng, longest = _generator(split, trial_seed), max(sizes)
    order, width = rng.permutation(len(split)), block_size(len(split))
    for start in range(0, len(split), width):
        queries = order[start : start + width]
        available = len(split) - len(queries) if other is None else len(other)
        # Always the longest draw allowed, so that a smaller context is a prefix of any larger.
        picks = rng.choice(available, min(available, MAX_CONTEXT), replace=False)[:longest]
        if other is None:
            picks = order[picks + len(queries) * (picks >= start)]
        context = np.resize(picks, longest) if available else picks
        columns = [(column, min(size, len(context))) for column, size in enumerate(sizes)]
        yield Block(queries, context, columns, available < longest, 0 < available < longest)


def _in_natural_order(n: int, sizes: Sequence[int]) -> Iterator[Block]:
    """The context is the examples just before the query; the first few have fewer."""
    for row in range(n):
        for column, size in enumerate(sizes):
            context = np.arange(max(0, row - size), row)
            yield Block(np.array([row]), context, [(column, len(context))], len(context) < size)


def form_of(method: Method, hparams: Mapping[str, Any]) -> str:
    """One `--hparams` serves a whole sweep, and only some of its methods have a batch form."""
    return (
        hparams.get("eval_form", "protocol") if hasattr(method, "answer_together") else "protocol"
    )


def _generator(split: Split, trial_seed: int) -> np.random.Generator:
    return np.random.default_rng(seed_hash(trial_seed, split.env.name, split.env.role, split.part))


@dataclass
class Evaluator:
    """Scores splits with one method, and changes nothing: no weight, buffer or random state."""

    method: Method
    trial_seed: int = 0
    loader: Loader = field(default_factory=Loader)
    #: Inputs per pass of the backbone. It affects memory and speed, not results.
    batch_size: int | None = None
    #: "batch" is the published form of ARM and TENT: k queries at a time are their own context.
    form: str = "protocol"
    #: Called between passes; it may raise to abandon the evaluation.
    heartbeat: Callable[[], None] = lambda: None
    _undo: Callable[[], None] = field(default=lambda: None, init=False, repr=False)

    def score(self, split: Split, sizes: Sequence[int], other: Split | None = None) -> Score:
        predictions = torch.full((len(sizes), len(split)), -1, device=self._device)
        finite, short, repeats = torch.tensor(True, device=self._device), False, False
        for block, logits in self.logits(split, sizes, other):
            columns = torch.tensor([column for column, _ in block.columns])
            predictions[columns[:, None], torch.from_numpy(block.queries)] = logits.argmax(-1)
            finite &= logits.isfinite().all()
            short |= block.short and not block.repeats
            repeats |= block.repeats
        if not finite:
            raise DivergedError(f"the logits for environment {split.env.name} are not finite")
        classes = predictions.cpu().numpy()
        return Score(classes, (classes == split.labels).mean(1).tolist(), repeats, short)

    def logits(
        self, split: Split, sizes: Sequence[int], other: Split | None = None
    ) -> Iterator[tuple[Block, Tensor]]:
        """Each block, with its logits [columns, queries, classes]. Use it up before going on."""
        self.method.check_context_size(max(sizes))
        method = self.method
        with (
            torch.no_grad(),
            evaluating(method),
            leaving_no_trace(method),
            method.guarded() as undo,
        ):
            self._undo = undo
            if not self.method.uses_context or not max(sizes):
                results = self._without_context(split, range(len(sizes)))
            elif self.form == "batch":
                results = self._in_batches(split, sizes, other)
            else:
                results = self._in_blocks(split, sizes, other)
            for result in results:
                self.heartbeat()
                undo()
                yield result

    def _without_context(
        self, split: Split, columns: Sequence[int]
    ) -> Iterator[tuple[Block, Tensor]]:
        for rows, x in self._passes(split):
            encoded = self.method.encode(x)
            logits = self.method.answer(encoded, encoded[:0], [0])
            block = Block(rows, rows[:0], [(column, 0) for column in columns], False)
            yield block, logits.expand(len(columns), -1, -1)

    def _in_blocks(
        self, split: Split, sizes: Sequence[int], other: Split | None
    ) -> Iterator[tuple[Block, Tensor]]:
        source = split if other is None else other
        blocks, for_queries, for_context = tee(plan_blocks(split, sizes, self.trial_seed, other), 3)
        encoded = self._encode_once(split)
        encoded_source = encoded if other is None else self._encode_once(other)
        for block, queries, context in zip(
            blocks,
            self._fetch(split, encoded, (block.queries for block in for_queries)),
            self._fetch(source, encoded_source, (block.context for block in for_context)),
            strict=True,
        ):
            labels = None
            if self.method.uses_labels:
                labels = source.env.labels[source.indices[block.context]]
                labels = torch.from_numpy(labels).to(self._device)
            prefixes = [prefix for _, prefix in block.columns]
            yield (
                block,
                self.method.answer(queries, context[: len(block.context)], prefixes, labels),
            )

    def _in_batches(
        self, split: Split, sizes: Sequence[int], other: Split | None
    ) -> Iterator[tuple[Block, Tensor]]:
        together: Any = getattr(self.method, "answer_together", None)
        if together is None or other is not None:
            raise UserError(
                "The batch form exists for ARM_CML, TENT, BN_Adapt and Bayesian_BN_Adapt, "
                "with context from the query's own environment."
            )
        order = np.arange(len(split))
        if not split.env.ordered:
            order = _generator(split, self.trial_seed).permutation(order)
        for column, size in enumerate(sizes):
            if not size:
                yield from self._without_context(split, [column])
                continue
            groups = np.split(order, range(size, len(order), size))
            for rows, x in zip(groups, self._fetch(split, None, iter(groups)), strict=True):
                yield Block(rows, rows, [(column, len(rows))], len(order) < size), together(x)[None]

    def _encode_once(self, split: Split) -> Tensor | None:
        """The whole split's encodings; None if the method works on the inputs, which are large."""
        if type(self.method).encode is Method.encode:
            return None
        parts = []
        for _, x in self._passes(split):
            self.heartbeat()
            parts.append(self.method.encode(x))
            self._undo()
        return torch.cat(parts)

    def _passes(self, split: Split) -> Iterator[tuple[np.ndarray, Tensor]]:
        width = self.batch_size or min(128, max(32, 2**23 // math.prod(self.method.input_shape)))
        return ((rows, to_device(x, self._device)) for rows, x in self.loader.passes(split, width))

    def _fetch(
        self, split: Split, encoded: Tensor | None, groups: Iterator[np.ndarray]
    ) -> Iterator[Tensor]:
        if encoded is not None:
            return (encoded[rows] for rows in groups)
        # Environments cannot load nothing, so an empty group loads a row that its caller drops.
        indices = (split.indices[rows] if len(rows) else split.indices[:1] for rows in groups)
        return (to_device(x, self._device) for x in self.loader.batches(split.env, indices))

    @property
    def _device(self) -> torch.device:
        return next(self.method.parameters()).device
