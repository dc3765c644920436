"""Training one method as a comparison does, and scoring it on a fold's held-out domains."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from domainbed_icrm import api, fitting, notices, registry
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.comparison.folds import Fold
from domainbed_icrm.comparison.summary import LABELLED, OTHER, PLAIN, SKEWED, Column
from domainbed_icrm.core.task import Metric
from domainbed_icrm.domains import Domains, Holdout, for_training
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.eval_context import Evaluator, open_evaluator
from domainbed_icrm.evaluation.scenario import Scenario, Scene, as_scenario
from domainbed_icrm.evaluation.scenarios import at_random
from domainbed_icrm.evaluation.search import choose_settings
from domainbed_icrm.reading.rows import ArrayRows, TableRows
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.runtime.devices import Resources
from domainbed_icrm.runtime.state import preserve_process
from domainbed_icrm.settings import Hparams

#: Only the metrics of regression and of two classes can be undefined in a domain, and so pooled.
POOLED_OUTPUTS = 2
#: So many training domains may lend the control their examples too.
DONORS = 20


class Control(Scenario):
    """For each block another domain, drawn by size, so that no one donor's luck decides."""

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        sizes = np.diff(scene.stage.starts)
        sizes[scene.number] = 0
        donor = scene.rng.choice(len(sizes), p=sizes / sizes.sum())
        return at_random(scene, scene.stage.rows(int(donor)))


def adapts(method: Any) -> bool:
    if isinstance(method, str):
        return bool(registry.plugin_entry("adapter", method))
    return isinstance(method, type) and issubclass(method, Adapter)


def is_estimator(method: Any) -> bool:
    return hasattr(method, "get_params") and not isinstance(method, type)


@dataclass(frozen=True)
class Recipe:
    """How every method of a comparison is trained, on a fold or in the end on all the data."""

    context: int
    labels: int
    seed: int
    device: str
    hparams: Hparams

    def fit(self, method: Any, data: Domains, progress: bool | None) -> Any:
        if is_estimator(method):
            return _fitted_estimator(method, data)
        if adapts(method) and not isinstance(method, str):
            return api.adapt(self.fit(BASELINE, data, progress), method, source=data)
        chosen: Hparams = {"context_sizes": [self.context]} | self.hparams
        return fitting.fit(
            method, data, trial_seed=self.seed, device=self.device, progress=progress, **chosen
        )


@dataclass
class Outcome:
    #: column -> domain -> score
    scores: dict[Column, dict[str, float]] = field(default_factory=dict)
    #: The outputs for all held-out examples, and their targets.
    outputs: dict[Column, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    #: method -> why it has no scores
    failed: dict[str, str] = field(default_factory=dict)
    said: list[notices.Notice] = field(default_factory=list)


@dataclass(frozen=True)
class Piece:
    """One training on one fold, and the scores of all that use its weights."""

    fold: Fold
    #: name -> a name, a class or an estimator. Adapters share the baseline's weights.
    methods: dict[str, Any]
    metric: str | Metric
    recipe: Recipe

    def run(self) -> Outcome:
        outcome, base = Outcome(), None
        with preserve_process(progress=False), notices.held() as outcome.said:
            data = Domains.of(self.fold.source)
            for name, method in self.methods.items():
                try:
                    if base is None:
                        base = self.recipe.fit(BASELINE if adapts(method) else method, data, False)
                    model = api.adapt(base, method, source=data) if adapts(method) else base
                    self._score(name, model, data, outcome)
                except (UserError, DivergedError) as error:
                    outcome.failed[name] = str(error)
        return outcome

    def _score(self, name: str, model: Any, data: Domains, outcome: Outcome) -> None:
        parts, size = api.ModelParts.of(model), self.recipe.context
        predictor, data = parts.meeting(data)
        reads_context, hparams = parts.trained and predictor.uses_context, parts.hparams
        with open_evaluator(predictor, hparams, data, self.recipe.seed, Resources()) as evaluator:
            evaluator, _ = choose_settings(
                evaluator, hparams, data, [size], None, self.recipe.hparams
            )
            if self.recipe.labels and predictor.takes_labels:
                shown = replace(evaluator, method=predictor.showing_labels(self.recipe.labels))
                self._record(outcome, shown, data, (name, LABELLED, size), None)
                if data.task.name not in predictor.adapter_class.unlabeled_tasks:
                    return
            record = partial(self._record, outcome, evaluator, data)
            record((name, PLAIN, 0), None)
            if reads_context:
                record((name, PLAIN, size), None)
                if not data.environments[0].ordered:
                    record((name, SKEWED, size), as_scenario(SKEWED))
                record((name, OTHER, size), Control())

    def _record(
        self,
        outcome: Outcome,
        evaluator: Evaluator,
        data: Domains,
        column: Column,
        scenario: Scenario | None,
    ) -> None:
        [entry] = api.metric_entries([self.metric], data.task).values()
        metrics, is_pooled = {entry.name: data.metric(entry)}, data.task.n_outputs <= POOLED_OUTPUTS
        tests = data.parts("test", "in")
        donors = data.parts("train", "in")[:DONORS] if isinstance(scenario, Control) else []
        scores = evaluator.score_all(tests, column[2:], scenario, donors, metrics, is_pooled)
        if any(score.repeated_context for score in scores):
            notices.caveat(f"{api.REPEATS}.")
        outcome.scores[column] = {
            split.env.name: score.metrics[entry.name][0] * (100 if entry.percent else 1)
            for split, score in zip(tests, scores, strict=True)
        }
        if is_pooled:
            [outputs] = np.concatenate([score.logits for score in scores], 1)
            outcome.outputs[column] = outputs, data.targets("test")


def _fitted_estimator(estimator: Any, data: Domains) -> Any:
    """On the rows that our methods train on, as the user has them."""
    from sklearn.base import clone

    hparams = hyperparameters.values(BASELINE, data.source, data.source.options)
    data = for_training(data.source, hparams | {"train_holdout": False}, Holdout())
    dataset = data.dataset
    if not isinstance(dataset, TableRows | ArrayRows):
        raise UserError("An estimator is compared on tables and arrays only.")
    trained = [i for i in data.indices("train") if "in" in data.splits[i]]
    members = [rows for *_, rows in dataset.groups.members]
    rows = np.concatenate([members[i][data.splits[i]["in"].indices] for i in trained])
    if isinstance(dataset, ArrayRows):
        x = dataset.raw[rows].reshape(len(rows), -1)
    elif dataset.feature_names:
        x = dataset.raw.iloc[rows][
            [name for name in dataset.feature_names if name in dataset.table.offered]
        ]
    else:
        x = dataset.raw.iloc[rows][dataset.table.offered].to_numpy()
    return clone(estimator).fit(x, data.task.labels(data.targets("train")))
