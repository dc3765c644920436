"""The one context-aware evaluator.

A score at context size k: every example of a split is scored exactly once, given k unlabeled
examples that a scenario chooses. docs/protocol.md has the rules in full.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.core import records
from domainbed_icrm.core.predictor import Labelled, Predictor, Session, evaluating, like_weights
from domainbed_icrm.core.task import Classification, Metric
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import out_of_memory_means
from domainbed_icrm.evaluation.passes import Answered, Passes, Round
from domainbed_icrm.evaluation.scenario import Scenario, Stage
from domainbed_icrm.evaluation.scenarios import IID, Natural, Usual
from domainbed_icrm.evaluation.scores import Score, Scoresheet, checked_plan
from domainbed_icrm.notices import progress_bar
from domainbed_icrm.runtime.devices import Resources, autocast
from domainbed_icrm.runtime.state import preserve_state
from domainbed_icrm.settings import Hparams, JobSettings

#: A job has two plans: its test environments, and the rest.
MAX_KEPT_PLANS, MAX_KEPT_INDICES = 2, 2**23
#: The limits of what an adapter learns from.
SAMPLED_DOMAINS, SAMPLED_EXAMPLES = 200, 20_000
#: In time, a new domain's labels are those of its first rows, so that sample has these.
FIRST_ROWS = 20


@dataclass
class Evaluator:
    """Scores splits with one method, and changes nothing: no weight, buffer or random state."""

    method: Predictor
    trial_seed: int = 0
    loader: Loader = field(default_factory=Loader)
    #: Inputs per pass of the backbone. It affects memory and speed, not results.
    batch_size: int | None = None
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
        if len(sizes) > 1 and not (self.method.uses_context and max(sizes)):
            alone = self.start(splits, [0], metrics=metrics, keep_logits=keep_logits)
            return lambda: [score.at_every_size(len(sizes)) for score in alone()]
        stage = Stage(splits, self.trial_seed, spare, self.method.n_labels)
        sheet = Scoresheet(stage, self.method.task, len(sizes), metrics or {}, keep_logits)
        for answered in self.answers(stage, sizes, scenario):
            sheet.add(answered)
        return sheet.scores

    def score(self, split: Split, sizes: Sequence[int]) -> Score:
        return self.score_all([split], sizes)[0]

    def sample(self, splits: Sequence[Split], count: int = SAMPLED_EXAMPLES) -> Iterator[Labelled]:
        """Batches of an equal share of each split, as far as it has that many."""
        rng = np.random.default_rng(self.trial_seed)
        chosen = [splits[i] for i in np.sort(rng.permutation(len(splits))[:SAMPLED_DOMAINS])]
        if not chosen:
            return
        stage = Stage(chosen)
        share = count // len(chosen)
        own = []
        for number, split in enumerate(chosen):
            first, rest = np.split(stage.rows(number), [FIRST_ROWS if split.env.ordered else 0])
            own.append(np.concatenate([first, rng.permutation(rest)])[:share])
        passes = Passes(self.method, stage, self.loader, self.batch_size, self.heartbeat)
        for rows, x in passes.inputs(np.sort(np.concatenate(own))):
            self.heartbeat()
            y = self.method.task.scaled(torch.from_numpy(stage.labels[rows]))
            yield x, y, torch.from_numpy(stage.numbers(rows))

    def answers(
        self, stage: Stage, sizes: Sequence[int], scenario: Scenario | None
    ) -> Iterator[Answered]:
        method = self.method
        method.check_context_size(max(sizes))
        plan = (*stage.splits, len(stage.scored), tuple(sizes), scenario, self.trial_seed)
        scenario = scenario or Usual()
        if scenario.queries_meet and stage.n_labels:
            method.check_may_be_own_context()
        session = Session(self._training_inputs if self.source else None)
        self.outcomes = session.outcomes
        with (
            torch.no_grad(),
            session.active(),
            evaluating(method),
            preserve_state(method),
            method.guarded() as undo,
            out_of_memory_means("Lower --eval_batch_size, or the largest of context_sizes."),
        ):

            def between() -> None:
                self.heartbeat()
                undo()

            passes = Passes(method, stage, self.loader, self.batch_size, between)
            blocks = checked_plan(scenario, stage, list(sizes))
            if method.has_outliers and not scenario.queries_meet:
                blocks = passes.without_outliers(blocks)
            if not (method.uses_context and max(sizes)):
                yield from passes.without_context()
            elif scenario.queries_meet or not passes.blockwise:
                yield from passes.one_by_one(blocks)
            else:
                key = (plan, method, passes.width, passes.device)
                for packed in self._packed.get(key) or self._keeping(key, passes.pack(blocks)):
                    yield from passes.of_round(packed)

    def _training_inputs(self, count: int, size: int) -> Iterator[Tensor]:
        """Random batches, the same for every method of a trial."""
        stage = Stage(self.source)
        rows = np.random.default_rng(self.trial_seed).permutation(stage.starts[-1])[:count]
        passes = Passes(self.method, stage, self.loader, size, self.heartbeat)
        return (x for _, x in passes.inputs(rows))

    def _keeping(self, key: object, rounds: Iterator[Round]) -> Iterator[Round]:
        kept: list[Round] = []
        n_indices = 0
        for packed in rounds:
            n_indices += packed.n_indices
            kept = [*kept, packed] if n_indices <= MAX_KEPT_INDICES else []
            yield packed
        self._packed = dict(list(self._packed.items())[1 - MAX_KEPT_PLANS :]) | {key: kept}


@dataclass(frozen=True)
class Evaluation:
    """The scores of the test domains. Reading them waits for the device."""

    data: Domains
    sizes: Sequence[int]
    #: An adapter's steps, as `Session.outcomes` counts them.
    outcomes: dict[str, int]
    _pending: Callable[[], list[Score]]
    _with_unshared: bool

    @cached_property
    def scores(self) -> dict[int, Score]:
        """By the index of the environment."""
        data = self.data
        scores = dict(zip(data.indices("test"), self._pending(), strict=True))
        if not self._with_unshared:
            return scores
        for i, shared in data.shared.items():
            targets = data.splits[i]["in"].labels[~shared]
            scores[i].metrics[records.UNSHARED] = [
                data.task.score(at_size[~shared], targets) if len(targets) else math.nan
                for at_size in scores[i].predictions
            ]
        return scores

    @cached_property
    def pooled(self) -> dict[str, list[float]]:
        """The metrics over all test examples at once, if there are several domains."""
        if len(self.scores) < 2:
            return {}
        kept = np.concatenate([score.for_pooling for score in self.scores.values()], 1)
        data = self.data
        by_size = [data.task.pooled(own, data.targets("test"), data.all_targets) for own in kept]
        defined = [name for name, value in by_size[0].items() if math.isfinite(value)]
        return {name: [values[name] for values in by_size] for name in defined}


def evaluate(
    evaluator: Evaluator,
    data: Domains,
    sizes: Sequence[int],
    scenario: Scenario | None = None,
    metrics: Mapping[str, Metric] | None = None,
    keep_logits: bool = False,
    with_unshared: bool = True,
) -> Evaluation:
    """Scores the test domains, for Python, for a job's checkpoints and for the command alike.

    With `with_unshared`, a domain that shares examples with training is also scored without them.
    """
    tests = data.parts("test", "in")
    pending = evaluator.start(tests, sizes, scenario, data.spare(), metrics, keep_logits)
    with_unshared &= isinstance(data.task, Classification)
    return Evaluation(data, sizes, dict(evaluator.outcomes), pending, with_unshared)


@contextmanager
def open_evaluator(
    method: Predictor, hparams: Hparams, data: Domains, trial_seed: int, resources: Resources
) -> Iterator[Evaluator]:
    device = like_weights(method).device
    loader = Loader(data.environments, resources.workers_for(device), device)
    for env in data.environments:
        env.work_on(device, resources.workers_for(device))
    precision = JobSettings(hparams).precision
    bar = progress_bar("Scoring", None, show=resources.progress, unit=" passes")
    with loader, autocast(precision, device), bar:
        width = resources.eval_batch_size
        source = data.parts("train", "in")
        yield Evaluator(method, trial_seed, loader, width, bar.update, source)


def is_usual(scenario: Scenario, data: Domains) -> bool:
    """True if the job's own records were scored in this way."""
    return all(
        type(scenario) is (Natural if s.env.ordered else IID) for s in data.parts("test", "in")
    )
