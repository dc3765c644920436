"""Choosing on validation data: by another metric than accuracy, and among an adapter's settings."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np

from domainbed_icrm import records
from domainbed_icrm.adapt.adapted import Adapted
from domainbed_icrm.adapt.base import AdapterSettings
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparams import check_value
from domainbed_icrm.errors import DivergedError, UserError, nearest
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.tally import Score
from domainbed_icrm.records import Search, Selection
from domainbed_icrm.settings import Hparams, rule_like
from domainbed_icrm.train.job_data import JobData

MAX_COMBINATIONS = 1000
Grid = dict[str, list[Any]]


def pooled(metric: str, data: JobData, scores: Sequence[Score]) -> Selection:
    """Over all validation examples at once, since a small environment may lack most classes."""
    if metric in getattr(data.dataset, "METRICS", ()):  # The benchmark's own.
        predicted = zip(data.indices("val"), (s.predictions[-1] for s in scores), strict=True)
        value = data.dataset.official_metrics(dict(predicted), "val")[metric]
        return {"metric": metric, "value": value, "higher_is_better": True}
    entry, splits = registry.metric(metric), data.validation()
    logits = np.concatenate([score.logits[-1] for score in scores if score.logits is not None])
    value = float(entry.load()(logits, np.concatenate([split.labels for split in splits])))
    if not math.isfinite(value):
        raise UserError(f"select_by is {metric}, which is undefined on this validation data.")
    return {"metric": entry.name, "value": value, "higher_is_better": entry.higher_is_better}


def grid_of(adapter: Any, given: Mapping[str, Any], fixed: Mapping[str, Any]) -> Grid:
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
            check_value(name, value, specs[name].rule or rule_like(specs[name].default))
    if (count := math.prod(map(len, grid.values()))) > MAX_COMBINATIONS:
        raise UserError(
            f"The search has {count:,} combinations; the limit is {MAX_COMBINATIONS:,}."
        )
    return dict(sorted(grid.items()))


def check_searched(given: Mapping[str, Any], adapters: Sequence[Any]) -> None:
    known = [name for adapter in adapters for name in adapter.settings.specs()]
    if not adapters:
        raise UserError("A search is among a test-time method's settings, and none is scored.")
    for name in given.keys() - set(known):
        raise UserError(f"No method that is scored has the setting {name!r}.{nearest(name, known)}")


def searched_by_default(
    evaluator: Evaluator,
    hparams: Hparams,
    fixed: Collection[str],
    data: JobData,
    size: int,
    scenario: Scenario | None = None,
) -> tuple[Evaluator, Search | None]:
    """The adapter's own search, unless there is no call for it or the user has `fixed` a value."""
    method = evaluator.method
    if not ((adapter := getattr(method, "adapter_class", None)) and size and data.validation()):
        return evaluator, None
    if (wanted := AdapterSettings(hparams).adapter_search) is None:
        wanted = hparams.get("preset") not in adapter.presets_as_published
    if not (wanted and adapter.grid) or any(name in fixed for name, _ in adapter.grid):
        return evaluator, None
    # The values in force come first, so they win a tie.
    settings = type(adapter.settings)(hparams)
    grid = {n: list(dict.fromkeys([getattr(settings, n), *own])) for n, own in sorted(adapter.grid)}
    start = Adapted(method.base if isinstance(method, Adapted) else method, adapter, hparams)  # type: ignore[arg-type]
    evaluator, search = searched(evaluator, start, grid, data, size, scenario)
    search["by_default"] = True
    return evaluator, search


def searched(
    evaluator: Evaluator,
    start: Adapted,
    grid: Grid,
    data: JobData,
    size: int,
    scenario: Scenario | None,
) -> tuple[Evaluator, Search]:
    """With the first best combination, under the scenario of the test. No test example is read."""

    def trying(settings: Hparams) -> Evaluator:
        method = Adapted(start.base, start.adapter_class, start.hparams | settings)
        return replace(evaluator, method=method)

    metric = start.settings.select_by
    if not (splits := data.validation()):
        raise UserError("A search needs validation data, and nothing was held out.")
    spare = [split for split in data.parts("train", "in") if split.env is not splits[0].env][:1]
    combinations = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    values: list[float | None] = []
    merits = []
    for settings in combinations:
        try:
            scores = trying(settings).score_all(
                splits, [size], scenario, spare, keep_logits=metric != "accuracy"
            )
        except DivergedError:
            values.append(None)
            merits.append(-math.inf)
            continue
        found = None if metric == "accuracy" else pooled(metric, data, scores)
        values.append(found["value"] if found else fmean(s.accuracy[0] for s in scores))
        merits.append(records.merit(found) if found else values[-1] or 0.0)
    chosen = combinations[int(np.argmax(merits))]
    return trying(chosen), {"grid": grid, "chosen": chosen, "scores": values}
