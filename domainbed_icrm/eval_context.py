"""The one context-aware evaluator.

Accuracy at context size k: every example of a split is scored exactly once, given k unlabeled
examples that a scenario chooses. docs/protocol.md has the rules in full.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.evaluation.metrics import Metric
from domainbed_icrm.evaluation.passes import Passes
from domainbed_icrm.evaluation.scenario import Block, Scenario, Stage, block_size
from domainbed_icrm.evaluation.scenarios import InBatches, Other, Usual
from domainbed_icrm.evaluation.tally import Score, Tally, checked_plan
from domainbed_icrm.methods.predictor import Predictor, evaluating
from domainbed_icrm.methods.state import leaving_no_trace

__all__ = ["Block", "Evaluator", "Score", "block_size", "form_of", "plan_blocks"]


@dataclass
class Evaluator:
    """Scores splits with one method, and changes nothing: no weight, buffer or random state."""

    method: Predictor
    trial_seed: int = 0
    loader: Loader = field(default_factory=Loader)
    #: Inputs per pass of the backbone. It affects memory and speed, not results.
    batch_size: int | None = None
    #: "batch" makes that scenario the usual one.
    form: str = "protocol"
    #: Called between passes; it may raise to abandon the evaluation.
    heartbeat: Callable[[], None] = lambda: None

    def score_all(
        self,
        splits: Sequence[Split],
        sizes: Sequence[int],
        scenario: Scenario | None = None,
        spare: Sequence[Split] = (),
        metrics: Mapping[str, Metric] | None = None,
    ) -> list[Score]:
        """A scenario may draw on all of `splits` and, if there is only one, on `spare`."""
        if not splits:
            return []
        if len(sizes) > 1 and not self.method.uses_context:
            alone = self.score_all(splits, [0], metrics=metrics)
            return [score.at_every_size(len(sizes)) for score in alone]
        stage = Stage(splits, self.trial_seed, spare)
        tallies = [Tally(split, len(sizes), metrics or {}) for split in splits]
        for block, logits in self._run(stage, sizes, scenario):
            for number, rows, places in stage.locate(block.queries):
                tallies[number].add(block, rows, logits[:, places])
        return [tally.score for tally in tallies if tally.score]

    def score(self, split: Split, sizes: Sequence[int], other: Split | None = None) -> Score:
        """With `other`, the contexts come from that split instead."""
        return self.score_all([split], sizes, *_drawing_on(other))[0]

    def logits(
        self, split: Split, sizes: Sequence[int], other: Split | None = None
    ) -> Iterator[tuple[Block, Tensor]]:
        """Each block, with its logits [columns, queries, classes]. Use it up before going on."""
        scenario, spare = _drawing_on(other)
        for block, logits in self._run(Stage([split], self.trial_seed, spare), sizes, scenario):
            yield _within_splits(block, split, other), logits

    def _run(
        self, stage: Stage, sizes: Sequence[int], scenario: Scenario | None
    ) -> Iterator[tuple[Block, Tensor]]:
        method = self.method
        method.check_context_size(max(sizes))
        if self.form == "batch" and scenario:
            raise UserError("The batch form takes its context from the query's own batch only.")
        scenario = scenario or (InBatches() if self.form == "batch" else Usual())
        with (
            torch.no_grad(),
            evaluating(method),
            leaving_no_trace(method),
            method.guarded() as undo,
        ):

            def between() -> None:
                self.heartbeat()
                undo()

            passes = Passes(method, stage, self.loader, self.batch_size, between)
            if method.uses_context and max(sizes):
                yield from passes.of(checked_plan(scenario, stage, list(sizes)))
            else:
                yield from passes.without_context(len(sizes))


def form_of(method: Predictor, hparams: Mapping[str, Any]) -> str:
    """One `--hparams` serves a whole sweep, and only some of its methods have a batch form."""
    has_one = method.overrides("answer_together")
    return hparams.get("eval_form", "protocol") if has_one else "protocol"


def plan_blocks(
    split: Split, sizes: Sequence[int], trial_seed: int, other: Split | None = None
) -> Iterator[Block]:
    """The blocks that `Evaluator.score` scores."""
    scenario, spare = _drawing_on(other)
    for block in (scenario or Usual()).plan(Stage([split], trial_seed, spare), sizes):
        yield _within_splits(block, split, other)


def _drawing_on(other: Split | None) -> tuple[Scenario | None, list[Split]]:
    return (None, []) if other is None else (Other(), [other])


def _within_splits(block: Block, split: Split, other: Split | None) -> Block:
    return block if other is None else replace(block, context=block.context - len(split))
