"""The one context-aware evaluator.

Accuracy at context size k: every example of a split is scored exactly once, given k unlabeled
examples that a scenario chooses. docs/protocol.md has the rules in full.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm.adapt.session import Session
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import UserError, out_of_memory_means
from domainbed_icrm.evaluation.metrics import Metric
from domainbed_icrm.evaluation.packing import Round
from domainbed_icrm.evaluation.passes import Answered, Passes
from domainbed_icrm.evaluation.scenario import Block, Scenario, Stage, block_size
from domainbed_icrm.evaluation.scenarios import InBatches, Other, Usual
from domainbed_icrm.evaluation.tally import Score, Scoresheet, checked_plan
from domainbed_icrm.methods.predictor import Predictor, evaluating
from domainbed_icrm.methods.state import leaving_no_trace

__all__ = ["Block", "Evaluator", "Score", "block_size", "form_of", "plan_blocks"]

#: A job has two: its test environments, and the rest.
MAX_KEPT_PLANS, MAX_KEPT_INDICES = 2, 2**23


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
    #: The training data, of which an adapter may read the inputs.
    source: Sequence[Split] = ()
    #: How adapting went in the latest run, as `Session.outcomes`.
    outcomes: Counter[str] = field(default_factory=Counter, init=False)
    #: Draws are the same at every checkpoint, so a job packs its blocks once.
    _packed: dict[object, list[Round]] = field(default_factory=dict, init=False, repr=False)

    def score_all(
        self,
        splits: Sequence[Split],
        sizes: Sequence[int],
        scenario: Scenario | None = None,
        spare: Sequence[Split] = (),
        metrics: Mapping[str, Metric] | None = None,
        keep_logits: bool = False,
    ) -> list[Score]:
        """A scenario may draw on all of `splits` and, if there is only one, on `spare`."""
        return self.start(splits, sizes, scenario, spare, metrics, keep_logits)()

    def start(
        self,
        splits: Sequence[Split],
        sizes: Sequence[int],
        scenario: Scenario | None = None,
        spare: Sequence[Split] = (),
        metrics: Mapping[str, Metric] | None = None,
        keep_logits: bool = False,
    ) -> Callable[[], list[Score]]:
        """`score_all` in two halves: only the function that this gives waits for the device."""
        if not splits:
            return list
        if len(sizes) > 1 and not self.method.uses_context:
            alone = self.start(splits, [0], metrics=metrics, keep_logits=keep_logits)
            return lambda: [score.at_every_size(len(sizes)) for score in alone()]
        stage = Stage(splits, self.trial_seed, spare)
        sheet = Scoresheet(stage, len(sizes), metrics or {}, keep_logits)
        for answered in self._run(stage, sizes, scenario):
            sheet.add(answered)
        return sheet.scores

    def score(self, split: Split, sizes: Sequence[int], other: Split | None = None) -> Score:
        """With `other`, the contexts come from that split instead."""
        return self.score_all([split], sizes, *_drawing_on(other))[0]

    def logits(
        self, split: Split, sizes: Sequence[int], other: Split | None = None
    ) -> Iterator[tuple[Block, Tensor]]:
        """Each block, with its logits [columns, queries, classes]. Use it up before going on."""
        scenario, spare = _drawing_on(other)
        for blocks, logits in self._run(Stage([split], self.trial_seed, spare), sizes, scenario):
            for number, block in enumerate(blocks):
                yield _within_splits(block, split, other), logits[:, number, : len(block.queries)]

    def _run(
        self, stage: Stage, sizes: Sequence[int], scenario: Scenario | None
    ) -> Iterator[Answered]:
        method = self.method
        method.check_context_size(max(sizes))
        if self.form == "batch" and scenario:
            raise UserError("The batch form takes its context from the query's own batch only.")
        key: tuple[object, ...] = (
            *stage.splits,
            len(stage.scored),
            tuple(sizes),
            scenario,
            self.trial_seed,
        )
        scenario = scenario or (InBatches() if self.form == "batch" else Usual())
        session = Session(self._training_inputs if self.source else None)
        self.outcomes = session.outcomes
        with (
            torch.no_grad(),
            session.active(),
            evaluating(method),
            leaving_no_trace(method),
            method.guarded() as undo,
            out_of_memory_means("Lower --eval_batch_size, or the largest of context_sizes."),
        ):

            def between() -> None:
                self.heartbeat()
                undo()

            passes = Passes(method, stage, self.loader, self.batch_size, between)
            blocks = checked_plan(scenario, stage, list(sizes))
            if not (method.uses_context and max(sizes)):
                yield from passes.without_context(len(sizes))
            elif scenario.queries_meet or not passes.blockwise:
                yield from passes.one_by_one(blocks)
            else:
                key += (method, passes.width, passes.device)
                for packed in self._packed.get(key) or self._keeping(key, passes.pack(blocks)):
                    yield from passes.of_round(packed)

    def _training_inputs(self, count: int, size: int) -> Iterator[Tensor]:
        stage = Stage(self.source, self.trial_seed)
        return Passes(self.method, stage, self.loader, size, self.heartbeat).at_random(count, size)

    def _keeping(self, key: object, rounds: Iterator[Round]) -> Iterator[Round]:
        kept: list[Round] = []
        n_indices = 0
        for packed in rounds:
            n_indices += packed.n_indices
            kept = [*kept, packed] if n_indices <= MAX_KEPT_INDICES else []
            yield packed
        self._packed = dict(list(self._packed.items())[1 - MAX_KEPT_PLANS :]) | {key: kept}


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
