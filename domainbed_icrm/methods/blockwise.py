"""Answering many blocks of queries in one pass, each with a context of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor])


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


def over_blocks(answer: Function) -> Function:
    """Marks an `answer` that also takes an axis of blocks. An override lacks the mark."""
    vars(answer)["over_blocks"] = True
    return answer


def is_over_blocks(answer: Callable[..., Tensor]) -> bool:
    return getattr(answer, "over_blocks", False)
