"""`evaluate`, `adapt`, `zero_shot` and `results`. They leave the process as they found it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from domainbed_icrm import eval_context, notices, registry
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.core.predictor import Predictor
from domainbed_icrm.core.task import Metric, Task
from domainbed_icrm.data.texts import Tokens
from domainbed_icrm.domains import Domains
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing, printable
from domainbed_icrm.eval_context import Evaluation, is_usual, open_evaluator
from domainbed_icrm.evaluation.scenario import Scenario, as_scenario
from domainbed_icrm.evaluation.search import (
    Grid,
    check_searched,
    choose_settings,
    learn_from_source,
)
from domainbed_icrm.fitting import as_domains, as_plain, checked_seeds
from domainbed_icrm.foreign.hub import Transform
from domainbed_icrm.foreign.own_model import Estimator, OwnPredictor
from domainbed_icrm.methods.clip_zeroshot import USUAL_TEMPLATE
from domainbed_icrm.models.adaptation import Adaptation, FromSource
from domainbed_icrm.models.matching import is_its_own, predictor_and_data, without_seen
from domainbed_icrm.models.sites import TrainedOn, note_far_domains
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.models.zero_shot import zero_shot_model
from domainbed_icrm.registry.hparams import parse
from domainbed_icrm.runtime.devices import Resources
from domainbed_icrm.runtime.state import preserve_process
from domainbed_icrm.saving import Location
from domainbed_icrm.settings import MAX_CONTEXT, Hparam, Hparams, JobSettings, integer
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
    labels: int | None = None,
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
    refused, unless `seen` is "skip" or "mark". So many of a context's rows show their `labels`.

    The model may be a torch module or a scikit-learn classifier of one's own. `class_names` then
    name its outputs, and `transform` turns a picture into its input.
    """
    parts = ModelParts.of(model)
    sizes, seed = parts.checked_sizes(context_sizes), parts.checked_seed(trial_seed)
    resources = Resources(progress=progress, **as_plain({"workers": workers}))
    grid, searched = _values_to_try(search, parts.adaptation), None
    with preserve_process(progress=progress), notices.collecting() as caveats:
        predictor, data = parts.meeting(as_domains(data), class_names, transform)
        data, marked = without_seen(data, parts.trained, seen, parts.source.seen)
        if labels is not None:
            predictor = predictor.showing_labels(checked_count("labels", labels))
        entries = metric_entries(metrics, data.task)
        unusual = _unless_usual(scenario, data)
        if isinstance(predictor, OwnPredictor) and unusual and unusual.queries_meet:
            predictor.uses_context = True  # Its batch is a context, even if it takes no other.
        # Under its own scenario, a model that was trained to adapt has chosen already.
        searches_by_default = search is None and max(sizes) and (parts.adaptation or unusual)
        with open_evaluator(predictor, parts.hparams, data, seed, resources) as evaluator:
            if grid is not None or searches_by_default:
                evaluator, searched = choose_settings(
                    evaluator, parts.hparams, data, sizes, unusual, parts.fixed, grid
                )
            functions = {name: data.metric(entry) for name, entry in entries.items()}
            unshared = (
                is_its_own(data, parts.trained) and data.task.metric in entries and not marked
            )
            evaluation = eval_context.evaluate(
                evaluator, data, sizes, unusual, functions, False, unshared
            )
            table = _table(evaluation, unusual, entries, marked)
        warn_if_idle(model.name if parts.adaptation else "The method", evaluation.outcomes)

    if predictor.n_labels:
        table.insert(3, "labels", table.context.clip(upper=predictor.n_labels))
    if seen != "mark":
        table = table.drop(columns="seen")
    if metrics is None:  # Some are undefined, such as AUROC with more than two classes.
        table = table[table.groupby("metric").value.transform("count") > 0].reset_index(drop=True)
    table.attrs["notes"] = list(dict.fromkeys([*data.dataset.notes, *caveats]))
    if searched or parts.source.search:
        table.attrs["search"] = searched or parts.source.search
    return table


@dataclass(frozen=True)
class ModelParts:
    """A trained model, an adaptation or a user's own model, as scoring needs to know it."""

    #: The model without any adapter, and the same again if this package trained it.
    base: Any
    trained: TrainedModel | None
    adaptation: Adaptation | None
    hparams: Hparams
    source: FromSource

    @staticmethod
    def of(model: Any) -> ModelParts:
        if isinstance(model, Adaptation):
            trained = None if model.own else model.model
            return ModelParts(model.own or trained, trained, model, model.hparams, model.source)
        if isinstance(model, TrainedModel):
            return ModelParts(model, model, None, model.hparams, FromSource())
        return ModelParts(model, None, None, {}, FromSource())

    @property
    def fixed(self) -> Hparams:
        """The settings that the user has given, which no search may change."""
        if self.adaptation:
            return self.adaptation.chosen
        return parse(self.trained.args["hparams"]) if self.trained else {}

    def checked_sizes(self, given: Sequence[int] | None) -> list[int]:
        name = "context_sizes"
        sizes = JobSettings(self.hparams).context_sizes if given is None else given
        JobSettings.named(name)[name].check(name, plain := as_plain({name: sizes})[name])
        return plain

    def checked_seed(self, given: int | None) -> int:
        usual = self.trained.args["trial_seed"] if self.trained else 0
        return checked_seeds(trial_seed=usual if given is None else given)["trial_seed"]

    def meeting(
        self,
        data: Domains,
        class_names: Sequence[Any] | None = None,
        transform: Transform | None = None,
    ) -> tuple[Predictor, Domains]:
        """Its predictor, and the test data as that reads it."""
        names = (self.source.class_names or None) if class_names is None else class_names
        predictor, data = predictor_and_data(self.base, data, names, transform, self.source.reader)
        if self.trained:
            note_far_domains(self.trained.trained_on.ranges, data.parts("test", "in"))
        return self.adaptation.episodic(predictor) if self.adaptation else predictor, data


def checked_count(name: str, given: Any, least: int = 0, most: float = MAX_CONTEXT) -> int:
    count = as_plain({name: given})[name]
    Hparam(least, rule=integer(least, most)).check(name, count)
    return count


def _unless_usual(given: str | Scenario | type[Scenario] | None, data: Domains) -> Scenario | None:
    scenario = as_scenario(given) if given else None
    return None if scenario and is_usual(scenario, data) else scenario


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
    parts, learns, reader = ModelParts.of(adaptation), adaptation.adapter.learns, None
    if learns and adaptation.own and isinstance(adaptation.own.module, Estimator):
        reader = next((r for r in data.dataset.readers if not isinstance(r, Tokens)), None)
    predictor, data = predictor_and_data(parts.base, data, class_names, None, reader, "train")
    episodic, seed = adaptation.episodic(predictor), parts.checked_seed(None)
    with open_evaluator(episodic, adaptation.hparams, data, seed, Resources()) as evaluator:
        search = learn_from_source(evaluator, data)
        if not learns:
            batches = evaluator.sample(data.parts("train", "in"), SAMPLED_INPUTS)
            adaptation.draw_inputs_from(torch.cat([x for x, *_ in batches]))
    seen = data.seen if learns else None
    names = list(getattr(predictor.task, "class_names", ())) if adaptation.own else None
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
            notices.warn(printable(warning))
        for note in table.attrs["notes"]:
            notices.caveat(printable(note))
    return table
