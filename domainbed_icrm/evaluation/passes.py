"""Running a predictor over a scenario's blocks in large passes, with no wait for the device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.core.outliers import LEFT_OUT
from domainbed_icrm.core.predictor import Blockwise, Predictor, Shape, like_weights
from domainbed_icrm.data.loading import Loader, Pending, in_batches, prefetched
from domainbed_icrm.evaluation.scenario import Block, Stage
from domainbed_icrm.runtime.devices import to_device

#: The limits on a round's encodings and on its tables.
MAX_ENCODED_BYTES, MAX_INDICES = 2**28, 2**22
#: A pass has room for fewer inputs if they would have more outputs than this.
MAX_OUTPUTS = 2**22
ROWS_TO_MEASURE = 4096
#: The share of a pass's work that may be padding. On a GPU, one more pass costs more than that.
MAX_PADDING, MAX_PADDING_ON_A_GPU = 0.1, 0.4


class Pass(NamedTuple):
    """Blocks with the same columns. The tables are places in the round's `rows`."""

    blocks: list[Block]
    #: [blocks, queries]. A shorter block repeats its queries.
    queries: Tensor
    #: [blocks, context]
    context: Tensor
    #: If it is set, each entry of `queries` is a block, and this has the length of its context.
    lengths: Tensor | None = None


class Round(NamedTuple):
    """Passes that share one encoding of their rows."""

    rows: np.ndarray
    passes: list[Pass]

    @property
    def n_indices(self) -> int:
        return sum(step.queries.numel() + step.context.numel() for step in self.passes)


def rounds(
    blocks: Iterable[Block], stage: Stage, method: Blockwise, room: int, device: torch.device
) -> Iterator[Round]:
    """A pass costs at most `room`, in the method's terms, unless it is a single block."""
    most_rows, remaining = MAX_ENCODED_BYTES // (4 * method.width), iter(blocks)
    for first in remaining:
        needed = np.zeros(stage.n_rows, bool)
        taken, n_rows, n_indices = [], 0, 0
        for block in chain([first], remaining):
            taken.append(block)
            for rows in (block.queries, block.context[: _context_length(block)]):
                n_rows += len(rows) - int(needed[rows].sum())
                n_indices += len(rows)
                needed[rows] = True
            if n_rows >= most_rows or n_indices >= MAX_INDICES:
                break
        rows = np.flatnonzero(needed)
        yield Round(rows, list(_passes(rows, taken, method, room, device)))


def _passes(
    rows: np.ndarray, blocks: list[Block], method: Blockwise, room: int, device: torch.device
) -> Iterator[Pass]:
    def places(table: list[Any]) -> Tensor:
        return to_device(torch.from_numpy(rows.searchsorted(table)), device)

    nests, blocks = _nested(blocks) if method.answer_each else ({}, blocks)
    for members in _packed(blocks, method, room, device):
        width, length = len(members[0].queries), _context_length(members[0])
        queries = places([np.resize(block.queries, width) for block in members])
        yield Pass(members, queries, places([block.context[:length] for block in members]))
    for (width, length), groups in nests.items():
        count = max(1, int(room / (width * method.query_cost + length * method.context_cost)))
        for start in range(0, len(groups), count):
            some = groups[start : start + count]
            queries = places([[block.queries[0] for block in group] for group in some])
            context = places([group[0].context[:length] for group in some])
            lengths = torch.tensor([list(map(_context_length, group)) for group in some])
            yield Pass(list(chain(*some)), queries, context, to_device(lengths, device))


def _context_length(block: Block) -> int:
    return max(prefix for _, prefix in block.columns)


def _packed(
    blocks: list[Block], method: Blockwise, room: int, device: torch.device
) -> Iterator[list[Block]]:
    allowed = MAX_PADDING if device.type == "cpu" else MAX_PADDING_ON_A_GPU
    alike = defaultdict(list)
    for block in blocks:
        alike[tuple(map(tuple, block.columns))].append(block)
    for columns, members in alike.items():
        members.sort(key=lambda block: -len(block.queries))
        context = _context_length(members[0]) * method.context_cost
        current: list[Block] = []
        padding = 0
        for block in members:
            width = len(current[0].queries) if current else len(block.queries)
            count = len(current) + 1
            padding += width - len(block.queries)
            per_query = len(columns) * method.query_cost  # In time; sizes take turns in memory.
            wasteful = padding * per_query > allowed * count * (width * per_query + context)
            if current and (wasteful or count * (width * method.query_cost + context) > room):
                yield current
                current, padding = [], 0
            current.append(block)
        yield current


def _nested(blocks: list[Block]) -> tuple[dict[Shape, list[list[Block]]], list[Block]]:
    """Groups of lone queries whose contexts all begin the first one's; and the other blocks.

    The groups are listed by their numbers of queries and of context rows.
    """
    by_start: dict[int, list[Block]] = defaultdict(list)
    nests: dict[Shape, list[list[Block]]] = defaultdict(list)
    rest: list[Block] = []
    for block in blocks:
        is_lone = len(block.queries) == len(block.columns) == 1 and _context_length(block)
        (by_start[block.context[0]] if is_lone else rest).append(block)
    for members in by_start.values():
        longest, *others = sorted(members, key=_context_length, reverse=True)
        group = [longest]
        for block in others:
            length = _context_length(block)
            is_prefix = block.context[:length].tolist() == longest.context[:length].tolist()
            (group if is_prefix else rest).append(block)
        nests[len(group), _context_length(longest)].append(group)
    return nests, rest


class Answered(NamedTuple):
    blocks: Sequence[Block]
    #: [columns, blocks, queries, classes], with padding after a shorter block's queries.
    logits: Tensor


def default_width(input_shape: Shape, device: torch.device) -> int:
    """Inputs per pass: what stays in a CPU's caches, or what takes a few GB of a GPU."""
    if device.type == "cpu":
        return min(128, max(32, 2**23 // math.prod(input_shape)))
    return min(4096, max(32, 2**25 // math.prod(input_shape)))


class Passes:
    """`between` is called after every pass of the method."""

    def __init__(
        self,
        method: Predictor,
        stage: Stage,
        loader: Loader,
        batch_size: int | None,
        between: Callable[[], None],
    ) -> None:
        self.method, self.stage, self.loader, self.between = method, stage, loader, between
        self.device = like_weights(method).device
        self.width = batch_size or default_width(method.input_shape, self.device)

    def without_context(self) -> Iterator[Answered]:
        for rows, x in self.inputs(np.arange(self.stage.n_scored)):
            logits = self.method.without_context(x)
            self.between()
            yield Answered([Block(rows, rows[:0], [(0, 0)])], logits[None, None])

    @cached_property
    def blockwise(self) -> Blockwise | None:
        """None where nothing is gained by encoding ahead or by packing."""
        own = self.method.blockwise()
        if own or not self.method.overrides("encode"):
            return own

        def one_block(x: Tensor, context: Tensor, sizes: Sequence[int], y: Tensor | None) -> Tensor:
            return self.method.ask(x[0], context[0], sizes, y if y is None else y[0])[:, None]

        width = self.method.encode(self._request(np.arange(1))()).numel()
        self.between()
        return Blockwise(self.method.encode, one_block, width, query_cost=self.width)

    def without_outliers(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Each size's context is judged alone, as `predict` would judge it."""
        rule = self.method.outlier_rule
        parts = in_batches(np.arange(self.stage.n_rows), ROWS_TO_MEASURE)
        distances = torch.cat([rule.distances(self._request(part)()) for part in parts]).cpu()
        is_suspect = rule.suspects(distances).numpy()
        for block in blocks:
            if not is_suspect[block.context].any():
                yield block
                continue
            whole = []
            for column, prefix in block.columns:
                context = block.context[:prefix]
                kept = context[~rule.outliers(distances[context]).numpy()]
                if len(kept) < prefix:
                    notices.caveat(LEFT_OUT)
                    yield replace(block, context=kept, columns=[(column, len(kept))])
                else:
                    whole.append((column, prefix))
            if whole:
                yield replace(block, columns=whole)

    def pack(self, blocks: Iterator[Block]) -> Iterator[Round]:
        assert self.blockwise
        room = min(self.width, MAX_OUTPUTS // max(1, self.method.task.n_outputs))
        return rounds(blocks, self.stage, self.blockwise, room, self.device)

    def of_round(self, packed: Round) -> Iterator[Answered]:
        assert self.blockwise
        parts = []
        for _, x in self.inputs(packed.rows):
            parts.append(self.blockwise.encode(x))
            self.between()
        encoded = torch.cat(parts)
        del parts
        targets = self._targets(packed.rows)
        for step in packed.passes:
            prefixes = [prefix for _, prefix in step.blocks[0].columns]
            labels = None if targets is None else self._shown(targets[step.context])
            queries, context = encoded[step.queries], encoded[step.context]
            if step.lengths is not None and self.blockwise.answer_each:
                logits = self.blockwise.answer_each(queries, context, step.lengths)
                logits = logits.flatten(0, 1)[None, :, None]
            else:
                logits = self.blockwise.answer(queries, context, prefixes, labels)
            self.between()
            yield Answered(step.blocks, logits)

    def one_by_one(self, blocks: Iterator[Block]) -> Iterator[Answered]:
        def request(block: Block) -> Pending:
            context = [] if block.together else [block.context]
            return self._request(np.concatenate([block.queries, *context]))

        stream: Callable[[Tensor], Tensor] | None = None
        for block, inputs in prefetched(blocks, request):
            if block.place:
                if stream is None or block.place[0] == 0:
                    stream = self.method.online()
                logits = stream(inputs)[None]
            elif block.together:
                logits = self.method.answer_together(inputs)[None]
            else:
                encoded = self.method.encode(inputs)
                count = len(block.queries)
                targets = self._targets(block.context)
                labels = None if targets is None else self._shown(targets)
                prefixes = [prefix for _, prefix in block.columns]
                logits = self.method.ask(encoded[:count], encoded[count:], prefixes, labels)
            self.between()
            yield Answered([block], logits[:, None])

    def _targets(self, rows: np.ndarray) -> Tensor | None:
        """None unless the method reads its context's labels."""
        if not (self.method.uses_labels or self.stage.n_labels):
            return None
        return to_device(torch.from_numpy(self.stage.labels[rows]), self.device)

    def _shown(self, labels: Tensor) -> Tensor:
        """Of contexts [..., rows]."""
        if self.method.uses_labels:
            return labels
        is_hidden = torch.arange(labels.shape[-1], device=labels.device) >= self.stage.n_labels
        return labels.float().masked_fill(is_hidden, torch.nan)

    def inputs(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        return prefetched(in_batches(rows, self.width), self._request)

    def _request(self, rows: np.ndarray) -> Pending:
        stage = self.stage
        pending = self.loader.examples(stage.environments, stage.numbers(rows), stage.indices[rows])
        return lambda: to_device(pending(), self.device)
