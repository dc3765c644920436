"""Packing a scenario's blocks into a few large passes, as padded tables of indices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.data.transfer import to_device
from domainbed_icrm.evaluation.scenario import Block, Stage
from domainbed_icrm.methods.blockwise import Blockwise

#: Of a round's encodings, and of its tables.
MAX_ENCODED_BYTES, MAX_INDICES = 2**28, 2**22
#: The share of a pass's work that may be padding. On a GPU, one more pass costs more than that.
MAX_PADDING, MAX_PADDING_ON_A_GPU = 0.1, 0.4


@dataclass(frozen=True)
class Pass:
    """Blocks with the same columns. The tables are places in the round's `rows`."""

    blocks: list[Block]
    #: [blocks, queries]. A shorter block repeats its first query.
    queries: Tensor
    #: [blocks, context], both.
    context: Tensor
    labels: Tensor
    #: If it is set, each entry of `queries` is a block, and this has the length of its context.
    lengths: Tensor | None = None


@dataclass(frozen=True)
class Round:
    """Passes that share one encoding of their rows."""

    rows: np.ndarray
    passes: list[Pass]
    n_indices: int


def rounds(
    blocks: Iterable[Block], stage: Stage, method: Blockwise, room: int, device: torch.device
) -> Iterator[Round]:
    """A pass costs at most `room`, in the method's terms, unless it is a single block."""
    most_rows = MAX_ENCODED_BYTES // (4 * method.width)
    needed, taken, n_rows, n_indices = np.zeros(stage.starts[-1], bool), [], 0, 0
    for block in blocks:
        for rows in (block.queries, block.context[: _longest(block)]):
            n_rows += len(rows) - int(needed[rows].sum())
            n_indices += len(rows)
            needed[rows] = True
        taken.append(block)
        if n_rows >= most_rows or n_indices >= MAX_INDICES:
            yield _round(np.flatnonzero(needed), taken, method, room, stage, device)
            needed[:], taken, n_rows, n_indices = False, [], 0, 0
    if taken:
        yield _round(np.flatnonzero(needed), taken, method, room, stage, device)


def _longest(block: Block) -> int:
    return max(prefix for _, prefix in block.columns)


def _packed(
    blocks: list[Block], method: Blockwise, room: int, device: torch.device
) -> list[list[Block]]:
    allowed = MAX_PADDING if device.type == "cpu" else MAX_PADDING_ON_A_GPU
    alike = defaultdict(list)
    for block in blocks:
        alike[tuple(map(tuple, block.columns))].append(block)
    passes = []
    for columns, members in alike.items():
        members.sort(key=lambda block: -len(block.queries))
        context = _longest(members[0]) * method.context_cost
        current: list[Block] = []
        padding = 0
        for block in members:
            width, count = len((current or [block])[0].queries), len(current) + 1
            padding += width - len(block.queries)
            per_query = len(columns) * method.query_cost  # In time; sizes take turns in memory.
            wasteful = padding * per_query > allowed * count * (width * per_query + context)
            if current and (wasteful or count * (width * method.query_cost + context) > room):
                passes.append(current)
                current, padding = [], 0
            current.append(block)
        passes.append(current)
    return passes


def _nested(blocks: list[Block]) -> tuple[list[list[Block]], list[Block]]:
    """Groups of lone queries whose contexts all begin the first one's; and the other blocks."""
    by_start, groups, rest = defaultdict(list), [], []
    for block in blocks:
        if len(block.queries) == len(block.columns) == 1 and _longest(block):
            by_start[block.context[0]].append(block)
        else:
            rest.append(block)
    for members in by_start.values():
        members.sort(key=_longest, reverse=True)
        whole = members[0].context.tolist()
        groups.append([members[0]])
        for block in members[1:]:
            fits = block.context[: _longest(block)].tolist() == whole[: _longest(block)]
            (groups[-1] if fits else rest).append(block)
    return groups, rest


def _nested_passes(
    groups: list[list[Block]], method: Blockwise, room: int
) -> Iterator[list[list[Block]]]:
    alike = defaultdict(list)
    for group in groups:
        alike[len(group), _longest(group[0])].append(group)
    for (n_queries, length), members in alike.items():
        count = max(1, int(room / (n_queries * method.query_cost + length * method.context_cost)))
        yield from (members[start : start + count] for start in range(0, len(members), count))


def _round(
    rows: np.ndarray,
    blocks: list[Block],
    method: Blockwise,
    room: int,
    stage: Stage,
    device: torch.device,
) -> Round:
    groups, blocks = _nested(blocks) if method.answer_each else ([], blocks)
    planned: list[tuple[list[Block], list[np.ndarray]]] = []

    def plan(
        members: list[Block], queries: np.ndarray, leaders: list[Block], *more: np.ndarray
    ) -> None:
        context = np.array([block.context[: _longest(block)] for block in leaders], np.int64)
        places = [rows.searchsorted(queries), rows.searchsorted(context)]
        planned.append((members, [*places, stage.labels[context], *more]))

    for members in _packed(blocks, method, room, device):
        queries = np.empty((len(members), len(members[0].queries)), np.int64)
        for padded, block in zip(queries, members, strict=True):
            padded[:] = block.queries[0]
            padded[: len(block.queries)] = block.queries
        plan(members, queries, members)
    for some in _nested_passes(groups, method, room):
        queries = np.array([[block.queries[0] for block in group] for group in some])
        lengths = np.array([list(map(_longest, group)) for group in some])
        plan(
            [block for group in some for block in group],
            queries,
            [group[0] for group in some],
            lengths,
        )

    tables = [table for _, own in planned for table in own]
    flat = to_device(torch.from_numpy(np.concatenate([table.ravel() for table in tables])), device)
    parts = iter(flat.split([table.size for table in tables]))
    passes = [Pass(members, *(next(parts).view(t.shape) for t in own)) for members, own in planned]
    return Round(rows, passes, len(flat))
