"""Running a method over a scenario's blocks, without waiting for the device."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.data.loading import Loader, Pending, a_little_ahead
from domainbed_icrm.data.transfer import to_device
from domainbed_icrm.evaluation.packing import Round, rounds
from domainbed_icrm.evaluation.scenario import Block, Stage
from domainbed_icrm.methods.blockwise import Blockwise
from domainbed_icrm.methods.inputs import like_weights
from domainbed_icrm.methods.predictor import Predictor
from domainbed_icrm.networks.layers import Shape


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

    def without_context(self, n_columns: int) -> Iterator[Answered]:
        columns = [(column, 0) for column in range(n_columns)]
        for rows, x in self._inputs(np.arange(self.stage.starts[len(self.stage.scored)])):
            encoded = self.method.encode(x)
            logits = self.method.answer(encoded, encoded[:0], [0])
            self.between()
            yield Answered([Block(rows, rows[:0], columns)], logits.expand(n_columns, 1, -1, -1))

    @cached_property
    def blockwise(self) -> Blockwise | None:
        """None where nothing is gained by encoding ahead or by packing."""
        if (own := self.method.blockwise()) or not self.method.overrides("encode"):
            return own

        def one_block(x: Tensor, context: Tensor, sizes: Sequence[int], y: Tensor | None) -> Tensor:
            return self.method.answer(x[0], context[0], sizes, y if y is None else y[0])[:, None]

        width = self.method.encode(self._request(np.arange(1))()).numel()
        self.between()
        return Blockwise(self.method.encode, one_block, width, query_cost=self.width)

    def pack(self, blocks: Iterator[Block]) -> Iterator[Round]:
        assert self.blockwise
        return rounds(blocks, self.stage, self.blockwise, self.width, self.device)

    def of_round(self, packed: Round) -> Iterator[Answered]:
        assert self.blockwise
        parts = []
        for _, x in self._inputs(packed.rows):
            parts.append(self.blockwise.encode(x))
            self.between()
        encoded = torch.cat(parts)
        del parts
        for step in packed.passes:
            prefixes = [prefix for _, prefix in step.blocks[0].columns]
            labels = step.labels if self.method.uses_labels else None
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
            context = block.context[: 0 if block.together else None]
            return self._request(np.concatenate([block.queries, context]))

        stream: Callable[[Tensor], Tensor] | None = None
        for block, inputs in a_little_ahead(blocks, request):
            if block.place:
                stream = stream if stream and block.place[0] else self.method.online()
                logits = stream(inputs)[None]
            elif block.together:
                logits = self.method.answer_together(inputs)[None]
            else:
                encoded, count, labels = self.method.encode(inputs), len(block.queries), None
                if self.method.uses_labels:
                    labels = to_device(
                        torch.from_numpy(self.stage.labels[block.context]), self.device
                    )
                prefixes = [prefix for _, prefix in block.columns]
                logits = self.method.answer(encoded[:count], encoded[count:], prefixes, labels)
            self.between()
            yield Answered([block], logits[:, None])

    def at_random(self, count: int, size: int) -> Iterator[Tensor]:
        """Batches of the stage's inputs, the same for every method of a trial."""
        rows = np.random.default_rng(self.stage.trial_seed).permutation(self.stage.starts[-1])[
            :count
        ]
        return (
            x
            for _, x in a_little_ahead(np.split(rows, range(size, len(rows), size)), self._request)
        )

    def _inputs(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        return a_little_ahead(
            np.split(rows, range(self.width, len(rows), self.width)), self._request
        )

    def _request(self, rows: np.ndarray) -> Pending:
        stage = self.stage
        pending = self.loader.examples(stage.environments, stage.numbers(rows), stage.indices[rows])
        return lambda: to_device(pending(), self.device)
