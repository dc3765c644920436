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
#: The share of a pass's work that may be padding.
MAX_PADDING = 0.1


@dataclass(frozen=True)
class Pass:
    """Blocks with the same columns. The tables are places in the round's `rows`."""

    blocks: list[Block]
    #: [blocks, queries]. A shorter block repeats its first query.
    queries: Tensor
    #: [blocks, context], both.
    context: Tensor
    labels: Tensor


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
            yield _round(np.flatnonzero(needed), _packed(taken, method, room), stage, device)
            needed[:], taken, n_rows, n_indices = False, [], 0, 0
    if taken:
        yield _round(np.flatnonzero(needed), _packed(taken, method, room), stage, device)


def _longest(block: Block) -> int:
    return max(prefix for _, prefix in block.columns)


def _packed(blocks: list[Block], method: Blockwise, room: int) -> list[list[Block]]:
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
            wasteful = padding * per_query > MAX_PADDING * count * (width * per_query + context)
            if current and (wasteful or count * (width * method.query_cost + context) > room):
                passes.append(current)
                current, padding = [], 0
            current.append(block)
        passes.append(current)
    return passes


def _round(
    rows: np.ndarray, packed: list[list[Block]], stage: Stage, device: torch.device
) -> Round:
    tables = []
    for blocks in packed:
        queries = np.empty((len(blocks), len(blocks[0].queries)), np.int64)
        for padded, block in zip(queries, blocks, strict=True):
            padded[:] = block.queries[0]
            padded[: len(block.queries)] = block.queries
        longest = _longest(blocks[0])
        context = np.array([block.context[:longest] for block in blocks], np.int64)
        tables += [rows.searchsorted(queries), rows.searchsorted(context), stage.labels[context]]
    flat = to_device(torch.from_numpy(np.concatenate([table.ravel() for table in tables])), device)
    parts = flat.split([table.size for table in tables])
    shaped = iter([part.view(table.shape) for part, table in zip(parts, tables, strict=True)])
    passes = [Pass(blocks, next(shaped), next(shaped), next(shaped)) for blocks in packed]
    return Round(rows, passes, len(flat))
