"""Between training and testing: choosing on validation data, and an adapter's learning."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from domainbed_icrm import registry
from domainbed_icrm.adapt.base import Adapter, AdapterSettings, working_copy
from domainbed_icrm.adapt.episodic import Adapting
from domainbed_icrm.core import records
from domainbed_icrm.core.predictor import like_weights
from domainbed_icrm.core.records import Search, Selection
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import DivergedError, UserError, nearest
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.scores import Score
from domainbed_icrm.foreign.predictors import WithoutContext
from domainbed_icrm.runtime.devices import without_autocast
from domainbed_icrm.runtime.state import preserve_state
from domainbed_icrm.settings import Hparams, JobSettings

if TYPE_CHECKING:
    from domainbed_icrm.eval_context import Evaluator

MAX_COMBINATIONS = 1000
Grid = dict[str, list[Any]]


def pooled(metric: str, data: Domains, scores: Sequence[Score]) -> Selection:
    """Over all validation examples at once, since a small environment may lack most classes."""
    if metric in data.dataset.METRICS:  # The benchmark's own.
        predicted = zip(data.indices("val"), (s.predictions[-1] for s in scores), strict=True)
        value = data.dataset.official_metrics(dict(predicted), "val")[metric]
        return {"metric": metric, "value": value, "higher_is_better": True}
    entry, splits = registry.metric(metric), data.validation()
    logits = np.concatenate([score.logits[-1] for score in scores if score.logits is not None])
    value = float(data.metric(entry)(logits, np.concatenate([split.labels for split in splits])))
    if not math.isfinite(value):
        raise UserError(f"select_by is {metric}, which is undefined on this validation data.")
    return {"metric": entry.name, "value": value, "higher_is_better": entry.higher_is_better}


def grid_of(adapter: type[Adapter], given: Mapping[str, Any], fixed: Collection[str]) -> Grid:
    """What is `given` for this adapter's settings; or else its own, bar those that are `fixed`."""
    specs = adapter.settings.specs()
    grid = {name: values for name, values in given.items() if name in specs}
    grid = grid or {name: list(values) for name, values in adapter.grid if name not in fixed}
    for name, values in grid.items():
        if name in fixed or not isinstance(values, list) or not values:
            raise UserError(
                f"The search needs a list of values for {name}, and no value beside it."
            )
        for value in values:
            specs[name].check(name, value)
    if (count := math.prod(map(len, grid.values()))) > MAX_COMBINATIONS:
        raise UserError(
            f"The search has {count:,} combinations; the limit is {MAX_COMBINATIONS:,}."
        )
    return dict(sorted(grid.items()))


def check_searched(given: Mapping[str, Any], adapters: Sequence[type[Adapter]]) -> None:
    known = [name for adapter in adapters for name in adapter.settings.specs()]
    if not adapters:
        raise UserError("A search is among a test-time method's settings, and none is scored.")
    for name in given.keys() - set(known):
        raise UserError(f"No method that is scored has the setting {name!r}.{nearest(name, known)}")


def learn_from_source(evaluator: Evaluator, data: Domains) -> Search | None:
    """For an adapter that learns from the training domains. No test example is read."""
    method = evaluator.method
    if not (isinstance(method, Adapting) and method.adapter_class.learns):
        return None
    train, val = data.parts("train", "in"), data.parts("val", "in")
    method.adapter_class.check_source(len(train))
    hparams = method.hparams | {"ordered": train[0].env.ordered}
    # What is learnt must serve in any precision, and bf16 is too coarse for a covariance.
    with torch.no_grad(), preserve_state(), without_autocast(like_weights(method)):
        model = working_copy(WithoutContext(method.base))
        method.learnt, search = method.adapter_class.learn(
            model, hparams, evaluator.sample(train), evaluator.sample(val)
        )
    return search


def choose_settings(
    evaluator: Evaluator,
    hparams: Hparams,
    data: Domains,
    sizes: Sequence[int],
    scenario: Scenario | None = None,
    fixed: Collection[str] = (),
    asked: Mapping[str, Any] | None = None,
) -> tuple[Evaluator, Search | None]:
    """For an adapter: the evaluator with the settings that are best on validation data.

    `asked` has the values to try, and an empty one means the adapter's own. Without it, those are
    tried unless the hyperparameters say otherwise, or the user has `fixed` one of them.
    """
    if not isinstance(evaluator.method, Adapting):
        return evaluator, None
    adapter = evaluator.method.adapter_class
    if asked is not None and (grid := grid_of(adapter, asked, fixed)):
        return _grid_search(evaluator, hparams, grid, data, max(sizes), scenario)
    if (wanted := AdapterSettings(hparams).adapter_search) is None:
        wanted = hparams.get("preset") not in adapter.presets_as_published
    # At the job's own size, so that asking for other sizes changes no result.
    size = max(JobSettings(hparams).context_sizes) or max(sizes)
    is_open = adapter.grid and not any(name in fixed for name, _ in adapter.grid)
    if not (wanted and is_open and size and data.validation()):
        return evaluator, None
    # The values in force come first, so they win a tie.
    settings = type(adapter.settings)(hparams)
    grid = {n: list(dict.fromkeys([getattr(settings, n), *own])) for n, own in sorted(adapter.grid)}
    evaluator, search = _grid_search(evaluator, hparams, grid, data, size, scenario)
    search["by_default"] = True
    return evaluator, search


def _grid_search(
    evaluator: Evaluator,
    hparams: Hparams,
    grid: Grid,
    data: Domains,
    size: int,
    scenario: Scenario | None,
) -> tuple[Evaluator, Search]:
    """The first best combination wins, under the scenario of the test. No test example is read."""
    metric = JobSettings(hparams).select_by
    if not (splits := data.validation()):
        raise UserError("A search needs validation data, and nothing was held out.")
    spare = [split for split in data.parts("train", "in") if split.env is not splits[0].env][:1]

    def with_settings(settings: Hparams) -> Evaluator:
        assert isinstance(evaluator.method, Adapting)
        return replace(evaluator, method=evaluator.method.episodic(hparams | settings))

    def value_of(settings: Hparams) -> tuple[float | None, float]:
        """As it is recorded, and with the sign that makes higher better."""
        by_metric = metric != data.task.metric
        try:
            trial = with_settings(settings)
            scores = trial.score_all(splits, [size], scenario, spare, keep_logits=by_metric)
        except DivergedError:
            return None, -math.inf
        if not by_metric:
            mean = fmean(score.values[0] for score in scores)
            return mean, mean
        found = pooled(metric, data, scores)
        return found["value"], records.signed_value(found)

    combinations = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    values, signed = zip(*map(value_of, combinations), strict=True)
    chosen = combinations[int(np.argmax(signed))]
    return with_settings(chosen), {"grid": grid, "chosen": chosen, "scores": list(values)}
