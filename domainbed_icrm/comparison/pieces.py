"""Training one method as a comparison does, and scoring it on a fold's held-out domains."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from domainbed_icrm import api, eval_context, notices
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.comparison.folds import Fold
from domainbed_icrm.comparison.summary import OTHER, PLAIN, SKEWED, Column
from domainbed_icrm.core import hparams as hyperparameters
from domainbed_icrm.core import registry
from domainbed_icrm.core.devices import Resources
from domainbed_icrm.core.task import Metric
from domainbed_icrm.data.tables.rows import ArrayRows, TableRows
from domainbed_icrm.domains import Domains, Holdout, for_training
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.evaluation.scenario import as_scenario
from domainbed_icrm.evaluation.search import choose_settings
from domainbed_icrm.models.adaptation import Adaptation
from domainbed_icrm.models.matching import predictor_and_data
from domainbed_icrm.models.sites import note_far_domains
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.saving import leaving_the_process_alone
from domainbed_icrm.settings import Hparams

#: Only the metrics of regression and of two classes can be undefined in a domain, and so pooled.
POOLED_OUTPUTS = 2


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
    seed: int
    device: str
    hparams: Hparams

    def fit(self, method: Any, data: Domains, progress: bool | None) -> Any:
        if is_estimator(method):
            return _fitted_estimator(method, data)
        if adapts(method) and not isinstance(method, str):
            return api.adapt(self.fit(BASELINE, data, progress), method, source=data)
        chosen: Hparams = {"context_sizes": [self.context]} | self.hparams
        return api.fit(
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
        with leaving_the_process_alone(progress=False), notices.held() as outcome.said:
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
        base, size = model.model if isinstance(model, Adaptation) else model, self.recipe.context
        predictor, data = predictor_and_data(base, data)
        hparams = {}
        if isinstance(base, TrainedModel):
            hparams = base.hparams
            note_far_domains(base.trained_on.ranges, data.parts("test", "in"))
        if isinstance(model, Adaptation):
            predictor = model.episodic(predictor)
        asked = {PLAIN: [0]}
        if isinstance(base, TrainedModel) and predictor.uses_context:
            asked = {PLAIN: [0, size], OTHER: [size]}
            if not data.environments[0].ordered:
                asked[SKEWED] = [size]
        [entry] = api.metric_entries([self.metric], data.task).values()
        metric, unit = {name: data.metric(entry)}, 100 if entry.percent else 1
        is_pooled = data.task.n_outputs <= POOLED_OUTPUTS
        opened = eval_context.open_evaluator(
            predictor, hparams, data, self.recipe.seed, Resources()
        )
        with opened as evaluator:
            if isinstance(model, Adaptation):
                evaluator, _ = choose_settings(
                    evaluator, hparams, data, [size], None, self.recipe.hparams
                )
            for label, sizes in asked.items():
                scenario = None if label == PLAIN else as_scenario(label)
                tests = data.parts("test", "in")
                scores = evaluator.score_all(
                    tests, sizes, scenario, data.spare(), metric, is_pooled
                )
                if any(score.repeated_context for score in scores):
                    notices.caveat(f"{api.REPEATS}.")
                for place, own_size in enumerate(sizes):
                    column = (name, label, own_size)
                    outcome.scores[column] = {
                        split.env.name: unit * score.metrics[name][place]
                        for split, score in zip(tests, scores, strict=True)
                    }
                    if is_pooled:
                        outputs = np.concatenate([score.logits for score in scores], 1)[place]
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
