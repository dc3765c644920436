"""`evaluate`, `adapt`, `zero_shot` and `results`. They leave the process as they found it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from domainbed_icrm import eval_context, notices
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.core import registry
from domainbed_icrm.core.devices import Resources
from domainbed_icrm.core.hparams import parse
from domainbed_icrm.core.hub import Transform
from domainbed_icrm.core.own_model import Estimator, OwnPredictor
from domainbed_icrm.core.state import preserve_process
from domainbed_icrm.core.task import Metric, Task
from domainbed_icrm.data.texts import Tokens
from domainbed_icrm.domains import Domains
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.eval_context import Evaluation, is_usual, open_evaluator
from domainbed_icrm.evaluation.scenario import Scenario, as_scenario
from domainbed_icrm.evaluation.search import (
    Grid,
    check_searched,
    choose_settings,
    learn_from_source,
)
from domainbed_icrm.fitting import as_domains, as_plain, checked_seeds
from domainbed_icrm.methods.clip_zeroshot import USUAL_TEMPLATE
from domainbed_icrm.models.adaptation import Adaptation, FromSource
from domainbed_icrm.models.matching import is_its_own, predictor_and_data, without_seen
from domainbed_icrm.models.sites import TrainedOn, note_far_domains
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.models.zero_shot import zero_shot_model
from domainbed_icrm.saving import Location
from domainbed_icrm.settings import JobSettings
from domainbed_icrm.train.scoring import warn_if_idle

if TYPE_CHECKING:
    from pandas import DataFrame

#: In place of an environment, for a metric over all test examples.
ALL = "(all)"
#: How many training inputs an adaptation keeps.
SAMPLED_INPUTS = 2000
REPEATS = "Too few examples, so some contexts hold repeats"


def evaluate(
    model: Any,
    data: Domains,
    context_sizes: Sequence[int] | None = None,
    scenario: str | Scenario | type[Scenario] | None = None,
    metrics: str | Metric | Sequence[str | Metric] | Mapping[str, Metric] | None = None,
    *,
    search: bool | dict[str, Sequence[Any]] | None = None,
    seen: str = "refuse",
    class_names: Sequence[Any] | None = None,
    transform: Transform | None = None,
    trial_seed: int | None = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> DataFrame:
    """Score the test domains: the columns environment, scenario, context, metric and value.

    By default with the model's own sizes and trial, the data's usual scenario, and every metric.
    A metric is a name, or a function of logits and labels. Named fractions, such as accuracy, are
    in percent. An adaptation's settings are first chosen on the validation data, unless `search`
    is False, and `attrs["search"]` says how. Examples that the model was trained or chosen on are
    refused, unless `seen` is "skip" or "mark".

    The model may be a torch module or a scikit-learn classifier of one's own. `class_names` then
    name its outputs, and `transform` turns a picture into its input.
    """
    adaptation = model if isinstance(model, Adaptation) else None
    base = (adaptation.own or adaptation.model) if adaptation else model
    ours = base if isinstance(base, TrainedModel) else None
    hparams = adaptation.hparams if adaptation else ours.hparams if ours else {}
    sizes = JobSettings(hparams).context_sizes if context_sizes is None else context_sizes
    sizes = as_plain({"context_sizes": sizes})["context_sizes"]
    JobSettings.named("context_sizes")["context_sizes"].check("context_sizes", sizes)
    usual_seed = ours.args["trial_seed"] if ours else 0
    seed = checked_seeds(trial_seed=usual_seed if trial_seed is None else trial_seed)["trial_seed"]
    resources = Resources(progress=progress, **as_plain({"workers": workers}))
    source = adaptation.source if adaptation else FromSource()
    asked, found = _values_to_try(search, adaptation), None

    with preserve_process(progress=progress), notices.collecting() as caveats:
        given = (
            source.class_names if class_names is None else class_names,
            transform,
            source.reader,
        )
        predictor, data = predictor_and_data(base, as_domains(data), *given)
        data, marked = without_seen(data, ours, seen, source.seen)
        note_far_domains(ours.trained_on.ranges if ours else None, data.parts("test", "in"))
        entries = metric_entries(metrics, data.task)
        chosen = as_scenario(scenario) if scenario else None
        chosen = None if chosen and is_usual(chosen, data) else chosen
        if adaptation:
            predictor = adaptation.episodic(predictor)
        elif isinstance(predictor, OwnPredictor) and chosen and chosen.queries_meet:
            predictor.uses_context = True  # Its batch is a context, even if it takes no other.
        with open_evaluator(predictor, hparams, data, seed, resources) as evaluator:
            # Under its own scenario, a model that was trained to adapt has chosen already.
            if asked is not None or (search is None and (adaptation or chosen) and max(sizes)):
                trained_with = ours.args["hparams"] if ours else None
                fixed = adaptation.chosen if adaptation else parse(trained_with)
                evaluator, found = choose_settings(
                    evaluator, hparams, data, sizes, chosen, fixed, asked
                )
            functions = {name: data.metric(entry) for name, entry in entries.items()}
            unshared = is_its_own(data, ours) and data.task.metric in entries and not marked
            evaluation = eval_context.evaluate(
                evaluator, data, sizes, chosen, functions, False, unshared
            )
            table = _table(evaluation, chosen, entries, marked)
        warn_if_idle(adaptation.name if adaptation else "The method", evaluation.outcomes)

    table = table if seen == "mark" else table.drop(columns="seen")
    if metrics is None:  # Some are undefined, such as AUROC with more than two classes.
        table = table[table.groupby("metric").value.transform("count") > 0].reset_index(drop=True)
    table.attrs["notes"] = list(dict.fromkeys([*data.dataset.notes, *caveats]))
    table.attrs.update({"search": found or source.search} if found or source.search else {})
    return table


def metric_entries(given: Any, task: Task) -> dict[str, MetricEntry]:
    given = [given] if isinstance(given, str) or callable(given) else given
    given = given or [
        name for name in registry.metrics_of(task.name) if not registry.is_marked(name)
    ]
    entries: dict[str, MetricEntry] = {}
    for name, metric in given.items() if isinstance(given, Mapping) else (("", m) for m in given):
        if not (isinstance(metric, str) or callable(metric)):
            raise UserError(f"A metric must be a name or a function, not {metric!r}.")
        entry = registry.entry_of("metric", metric)
        if not isinstance(entry, MetricEntry):
            entry = MetricEntry(entry.name, entry.target, percent=False, task=task.name)
        task.check_metric(entry)
        if entries.setdefault(name or entry.name, entry) != entry:
            raise UserError(f"Two metrics are called {entry.name}. Pass a dict that names each.")
    return entries


def _table(
    evaluation: Evaluation,
    scenario: Scenario | None,
    metrics: Mapping[str, MetricEntry],
    marked: set[int],
) -> DataFrame:
    import pandas as pd

    environments, sizes, rows = evaluation.data.environments, evaluation.sizes, []
    if names := [environments[i].name for i, s in evaluation.scores.items() if s.repeated_context]:
        notices.caveat(f"{REPEATS}: {listing(names)}.")
    units = {name: 100 if entry.percent else 1 for name, entry in metrics.items()}
    for index, score in evaluation.scores.items():
        env = environments[index]
        usual = "natural" if env.ordered else "iid"
        label = scenario.label if scenario else usual
        for column, size in enumerate(sizes):
            for name, values in score.metrics.items():
                value = values[column] * units.get(name, 100)
                rows.append((env.name, label, size, name, value, index in marked))
    for name, values in evaluation.pooled.items():
        if name in metrics and isinstance(metrics[name].target, str):  # A user's may be a namesake.
            for size, value in zip(sizes, values, strict=True):
                rows.append((ALL, label, size, f"pooled_{name}", units[name] * value, bool(marked)))
    return pd.DataFrame(
        rows, columns=["environment", "scenario", "context", "metric", "value", "seen"]
    )


def _values_to_try(search: object, adaptation: Adaptation | None) -> Grid | None:
    if search is False or search is None:
        return None
    if search is not True and not isinstance(search, dict):
        raise UserError("search must be True, or a dict with a list of values for each setting.")
    given = {} if search is True else as_plain({"search": search})["search"]
    check_searched(given, [type(adaptation.adapter)] if adaptation else [])
    return given


def adapt(
    model: Any,
    method: str | type[Adapter],
    *,
    source: Any = None,
    class_names: Sequence[Any] | None = None,
    transform: Transform | None = None,
    **settings: Any,
) -> Adaptation:
    """A test-time method on a copy of a trained model, or of any module from inputs to logits.

    `method` is a name or a class. `source` is the training data, for a method that reads it: as
    `Domains`, or as inputs if it needs no labels. `class_names` name the outputs of a model of
    one's own, and `transform` turns a picture into its input. Other keywords are settings.
    """
    inner = model.method if isinstance(model, TrainedModel) else None
    with preserve_process():
        adaptation = Adaptation(model, inner, method, as_plain(settings), transform)
        if isinstance(source, Domains):
            _read_source(adaptation, source, class_names)
        elif adaptation.adapter.learns:
            raise UserError(
                f"{adaptation.name} learns from labelled training domains. Give source=data, the "
                "Domains that the model was trained on."
            )
        elif source is not None:
            adaptation.draw_inputs_from(adaptation.inputs(source, "source"))
        return adaptation


def _read_source(adaptation: Adaptation, data: Domains, class_names: Sequence[Any] | None) -> None:
    base, learns, reader = (
        adaptation.own or adaptation.model,
        adaptation.adapter.learns,
        None,
    )
    if learns and isinstance(getattr(base, "module", None), Estimator):
        reader = next((r for r in data.dataset.readers if not isinstance(r, Tokens)), None)
    predictor, data = predictor_and_data(base, data, class_names, None, reader, "train")
    episodic, seed = adaptation.episodic(predictor), getattr(base, "args", {}).get("trial_seed", 0)
    with open_evaluator(episodic, adaptation.hparams, data, seed, Resources()) as evaluator:
        search = learn_from_source(evaluator, data)
        if not learns:
            batches = evaluator.sample(data.parts("train", "in"), SAMPLED_INPUTS)
            adaptation.draw_inputs_from(torch.cat([x for x, *_ in batches]))
    seen = data.seen if learns else None
    names = list(getattr(data.task, "class_names", ())) if adaptation.own else None
    if adaptation.own:
        adaptation.trained_on = TrainedOn(data.dataset.headings)
    adaptation.take(FromSource(episodic.learnt, search, seen, predictor.input_shape, reader, names))


def zero_shot(
    name: str,
    class_names: Sequence[str],
    template: str | Sequence[str] = USUAL_TEMPLATE,
    device: str = "auto",
) -> TrainedModel:
    """A CLIP as a model of pictures. Each name takes the place of `{}` in the template."""
    with preserve_process(str(device)) as place:
        return zero_shot_model(str(name), class_names, as_plain({"": template})[""]).to(place)


def results(
    folder: Location,
    selection: Sequence[str] | str = (),
    metrics: Sequence[str] | str = (),
    pool_code: bool = False,
) -> DataFrame:
    """What `collect --format csv` prints for a sweep or a job. `attrs["notes"]` has its notes."""
    import pandas as pd

    from domainbed_icrm.report import formats
    from domainbed_icrm.report.results import load_results

    rules, names = ([given] if isinstance(given, str) else given for given in (selection, metrics))
    with preserve_process():
        found = load_results(Path(folder).expanduser(), rules, names, pool_code=pool_code)
        table = pd.DataFrame(formats.tidy_rows(found), columns=formats.CSV_COLUMNS)
        table.attrs["notes"] = formats.csv_remarks(found)
        for warning in found.warnings:
            notices.warn(formats.printable(warning))
        for note in table.attrs["notes"]:
            notices.caveat(formats.printable(note))
    return table
