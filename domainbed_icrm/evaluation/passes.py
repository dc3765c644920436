"""Running a method over a scenario's blocks."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.data.loading import BATCHES_AHEAD, Loader, Pending, to_device
from domainbed_icrm.evaluation.scenario import Block, Stage
from domainbed_icrm.methods.predictor import Predictor

#: Beyond this, the encodings of the splits that were used longest ago are dropped.
MAX_ENCODED_BYTES = 2**27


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
        self.width = batch_size or min(128, max(32, 2**23 // math.prod(method.input_shape)))
        self.device = next(method.parameters()).device
        self._encoded: dict[int, Tensor] = {}

    def without_context(self, n_columns: int) -> Iterator[tuple[Block, Tensor]]:
        columns = [(column, 0) for column in range(n_columns)]
        for split, start in zip(self.stage.scored, self.stage.starts, strict=False):
            for rows, x in self.loader.passes(split, self.width):
                encoded = self.method.encode(to_device(x, self.device))
                logits = self.method.answer(encoded, encoded[:0], [0])
                self.between()
                yield Block(start + rows, rows[:0], columns), logits.expand(n_columns, -1, -1)

    def of(self, blocks: Iterator[Block]) -> Iterator[tuple[Block, Tensor]]:
        """Each block, with its logits [columns, queries, classes]. Files load a little ahead."""
        queue: deque[tuple[Block, Pending, Pending | None]] = deque()
        for block in blocks:
            encode = self.method.overrides("encode") and not block.together
            needed = len(block.context) and not block.together
            context = self._request(block.context, encode) if needed else None
            queue.append((block, self._request(block.queries, encode), context))
            if len(queue) > BATCHES_AHEAD:
                yield self._answer(*queue.popleft())
        while queue:
            yield self._answer(*queue.popleft())

    def _answer(
        self, block: Block, queries: Pending, context: Pending | None
    ) -> tuple[Block, Tensor]:
        x, labels = queries(), None
        if block.together:
            logits = self.method.answer_together(x)[None]
        else:
            if self.method.uses_labels:
                labels = torch.from_numpy(self.stage.labels[block.context]).to(self.device)
            prefixes = [prefix for _, prefix in block.columns]
            logits = self.method.answer(x, context() if context else x[:0], prefixes, labels)
        self.between()
        return block, logits

    def _request(self, rows: np.ndarray, encode: bool) -> Pending:
        found = self.stage.locate(rows)
        parts = [self._part(number, own, encode) for number, own, _ in found]
        if len(parts) == 1:
            return parts[0]
        as_asked = np.argsort(np.concatenate([np.asarray(places) for _, _, places in found]))
        return lambda: torch.cat([part() for part in parts])[as_asked]

    def _part(self, number: int, rows: np.ndarray, encode: bool) -> Pending:
        if encode:
            return lambda: self._encodings(number)[rows]
        split = self.stage.splits[number]
        pending = self.loader.request(split.env, split.indices[rows])
        return lambda: to_device(pending(), self.device)

    def _encodings(self, number: int) -> Tensor:
        """Of a whole split, so that each input passes the backbone once."""
        if number not in self._encoded:
            while len(self._encoded) > 1 and _bytes([*self._encoded.values()]) > MAX_ENCODED_BYTES:
                del self._encoded[next(iter(self._encoded))]
            parts = []
            for _, x in self.loader.passes(self.stage.splits[number], self.width):
                parts.append(self.method.encode(to_device(x, self.device)))
                self.between()
            self._encoded[number] = torch.cat(parts)
        self._encoded[number] = self._encoded.pop(number)
        return self._encoded[number]


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
