"""The Python API. It runs what the commands run, and leaves the process as it found it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from domainbed_icrm import notices
from domainbed_icrm.adapt.adaptation import Adaptation
from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue import registry
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.evaluation.scenario import parse_scenario
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.job import train_in_folder
from domainbed_icrm.jobs.models import check_checkpoint_name, load_model
from domainbed_icrm.jobs.rescoring import evaluator_for, is_usual
from domainbed_icrm.methods.clip_zeroshot import USUAL_TEMPLATE
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.own_model.classifier import Classifier, OwnMethod
from domainbed_icrm.own_model.pictures import Transform
from domainbed_icrm.report.select.results import load_results
from domainbed_icrm.report.tables import formats
from domainbed_icrm.scored import for_own_model, for_scoring, is_its_own, without_seen
from domainbed_icrm.settings import CONTEXT_SIZES, JobSettings
from domainbed_icrm.train import introduction, model_file
from domainbed_icrm.train.devices import Resources, choose_device
from domainbed_icrm.train.distributed import Group
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.loop import Loop
from domainbed_icrm.train.memory_store import MemoryStore
from domainbed_icrm.train.recording import (
    history_line,
    pooled_over_tests,
    score_tests,
    warn_if_in_vain,
    with_unshared,
)
from domainbed_icrm.train.trained_model import TrainedModel
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.validation import (
    Grid,
    check_searched,
    grid_of,
    searched,
    searched_by_default,
)
from domainbed_icrm.train.zero_shot import zero_shot_model

if TYPE_CHECKING:
    from pandas import DataFrame

Location = str | PathLike[str]
#: In place of an environment, for a metric over all test examples.
ALL = "(all)"


def fit(
    algorithm: str,
    data: Domains,
    *,
    seed: int = 0,
    trial_seed: int = 0,
    hparams_seed: int = 0,
    holdout_fraction: float = JobArgs.holdout_fraction,
    checkpoint: str = "selected",
    device: str | torch.device = "auto",
    workers: int | None = None,
    output_dir: Location | None = None,
    progress: bool | None = None,
    **hparams: Any,
) -> TrainedModel:
    """Train, and give the checkpoint that was best on validation data, or the "last".

    Other keywords are hyperparameters. It writes nothing unless given `output_dir`, which is then
    a job's folder: the same call resumes it, and `results` reads it.
    """
    check_checkpoint_name(checkpoint)
    resources = Resources(str(device), progress=progress, **_plain({"workers": workers}))
    with _leaving_the_process_alone(resources.device) as place, torch.enable_grad():
        numbers = {"seed": seed, "trial_seed": trial_seed, "hparams_seed": hparams_seed}
        began = JobFolder(Path(output_dir).expanduser()).last_record() if output_dir else {}
        if began and began.get("hparams", {}).get("job_format", 1) == 1:
            data = _domains(data).as_in_format_1()
        args = _domains(data).job(algorithm, _plain(hparams), **_plain(numbers))
        args = replace(args, holdout_fraction=holdout_fraction).checked()
        if output_dir is not None:
            data.check_has_tests()
            folder = Path(output_dir).expanduser()
            train_in_folder(replace(args, output_dir=str(folder)), resources)
            return load(folder, checkpoint, str(place))
        for tracker in filter(hparams.get, ("tensorboard", "wandb")):
            raise UserError(f"{tracker} writes into a job's folder: give output_dir.")
        training = Training(args, place, Group(alone=True), resources.workers_for(place))
        introduction.warn(training)
        store = MemoryStore()
        Loop(training, store).run(progress)
        history = [history_line(record) for record in store.records]
        return TrainedModel(store.models[checkpoint] | {"history": history}).to(place)


def evaluate(
    model: Any,
    data: Domains,
    context_sizes: Sequence[int] | None = None,
    scenario: str | None = None,
    metrics: Sequence[str] | str | None = None,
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
    Fractions, such as accuracy, are in percent. An adaptation's settings are first chosen on the
    validation data, unless `search` is False, and `attrs["search"]` says how. Examples that the
    model was trained or chosen on are refused, unless `seen` is "skip" or "mark".

    The model may be a torch module or a scikit-learn classifier of one's own. `class_names` then
    name its outputs, and `transform` turns a picture into its input.
    """
    import pandas as pd

    adaptation = model if isinstance(model, Adaptation) else None
    trained = adaptation.model if adaptation else model
    ours = trained if isinstance(trained, TrainedModel) else None
    if ours and (class_names is not None or transform):
        raise UserError("class_names and transform are for your own model; this one has its own.")
    with _leaving_the_process_alone(), notices.collecting() as caveats:
        if ours:
            scored, method = for_scoring(_domains(data), ours), ours.method
        else:
            classifier = (adaptation and adaptation.classifier) or Classifier(trained)
            scored, method = for_own_model(_domains(data), classifier, class_names, transform)
        scored, marked = without_seen(scored, data.entry.name, ours, seen)
        usual_seed = ours.args["trial_seed"] if ours else 0
        seed = usual_seed if trial_seed is None else _plain({"seed": trial_seed})["seed"]
        hparams = ours.hparams if ours else {}
        start, grid, notes = None, _grid(search, adaptation), {}
        if adaptation:
            method = start = adaptation.as_method(method)
            hparams = adaptation.hparams
        sizes = JobSettings(hparams).context_sizes if context_sizes is None else context_sizes
        sizes = _plain({"context_sizes": sizes})["context_sizes"]
        hyperparameters.check_value("context_sizes", sizes, CONTEXT_SIZES)
        names = [metrics] if isinstance(metrics, str) else metrics or registry.names("metric")
        entries = {entry.name: entry for entry in map(registry.metric, names)}
        chosen = parse_scenario(scenario) if scenario else None
        resources = Resources(progress=progress, **_plain({"workers": workers}))
        with evaluator_for(method, hparams, scored, seed, resources) as evaluator:
            chosen = None if chosen and is_usual(chosen, scored) else chosen
            if isinstance(method, OwnMethod) and chosen and chosen.queries_meet:
                method.uses_context = True  # Its batch is a context, even if it takes no other.
            if start and grid:
                evaluator, notes["search"] = searched(
                    evaluator, start, grid, scored, max(sizes), chosen
                )
            elif search is None and (adaptation or chosen):  # Otherwise the job has chosen.
                fixed = (
                    adaptation.chosen
                    if adaptation
                    else hyperparameters.parse(ours.args["hparams"] if ours else None)
                )
                size = max(JobSettings(hparams).context_sizes) if max(sizes) else 0
                evaluator, found = searched_by_default(
                    evaluator, hparams, fixed, scored, size or max(sizes), chosen
                )
                notes |= {"search": found} if found else {}
            functions = {name: entry.load() for name, entry in entries.items()}
            scores = score_tests(evaluator, scored, sizes, chosen, functions)
        if is_its_own(scored, ours) and "accuracy" in entries and not marked:
            scores = with_unshared(scores, scored)
        warn_if_in_vain(adaptation.name if adaptation else "The method", evaluator.outcomes)
        if repeating := [
            scored.environments[i].name for i, s in scores.items() if s.repeated_context
        ]:
            notices.caveat(
                f"Too few examples, so some contexts hold repeats: {listing(repeating)}."
            )
    rows = []
    units = {name: 100 if entry.percent else 1 for name, entry in entries.items()}
    for index, score in scores.items():
        env = scored.environments[index]
        usual = "batch" if evaluator.form == "batch" else "natural" if env.ordered else "iid"
        label = chosen.label if chosen else usual
        for column, size in enumerate(sizes):
            for name, values in score.metrics.items():
                value = values[column] * units.get(name, 100)
                rows.append((env.name, label, size, name, value, index in marked))
    for name, values in pooled_over_tests(scores, scored).items():
        for size, value in zip(sizes, values, strict=True) if name in entries else ():
            rows.append((ALL, label, size, f"pooled_{name}", 100 * value, bool(marked)))
    columns = ["environment", "scenario", "context", "metric", "value", "seen"]
    table = pd.DataFrame(rows, columns=columns)[columns[: 5 + (seen == "mark")]]
    if metrics is None:  # Such as AUROC, with more than two classes.
        table = table[table.groupby("metric").value.transform("count") > 0].reset_index(drop=True)
    table.attrs.update(notes, notes=list(dict.fromkeys([*scored.dataset.notes, *caveats])))
    return table


def _grid(search: object, adaptation: Adaptation | None) -> Grid:
    if search is False or search is None:
        return {}
    if search is not True and not isinstance(search, dict):
        raise UserError("search must be True, or a dict with a list of values for each setting.")
    given = {} if search is True else _plain({"search": search})["search"]
    check_searched(given, [type(adaptation.adapter)] if adaptation else [])
    return grid_of(type(adaptation.adapter), given, adaptation.chosen) if adaptation else {}


def adapt(
    model: Any,
    method: str,
    *,
    source: Any = None,
    transform: Transform | None = None,
    **settings: Any,
) -> Adaptation:
    """A test-time method on a trained model, or on any module from inputs to logits.

    It works on a copy. `source` is a sample of the training inputs, for a method that reads
    those. `transform` turns a picture into a module's input. Other keywords are its settings.
    """
    inner = model.method if isinstance(model, TrainedModel) else None
    with _leaving_the_process_alone():
        return Adaptation(model, inner, method, _plain(settings), source, transform)


def zero_shot(
    name: str,
    class_names: Sequence[str],
    template: str | Sequence[str] = USUAL_TEMPLATE,
    device: str = "auto",
) -> TrainedModel:
    """A CLIP as a model of pictures. Each name takes the place of `{}` in the template."""
    with _leaving_the_process_alone(str(device)) as place:
        return zero_shot_model(str(name), class_names, _plain({"": template})[""]).to(place)


def save(model: TrainedModel, path: Location) -> None:
    """One safetensors file, which `load` opens."""
    if not isinstance(model, TrainedModel):
        raise UserError(f"model must come from `fit` or `load`, not be a {type(model).__name__}.")
    model.save(path)


def load(job_dir: Location, checkpoint: str = "selected", device: str = "cpu") -> TrainedModel:
    """A file that `save` wrote, or a job's "selected" or "last" checkpoint, in eval mode.

    No pickled code is executed.
    """
    path = Path(job_dir).expanduser()
    with _leaving_the_process_alone(str(device)) as place:
        if path.is_file():
            return TrainedModel(model_file.read(path)).to(place)
        if not path.exists():
            raise UserError(f"There is no {path}. Name a saved model, or one job's folder.")
        model = load_model(path, checkpoint, str(place))
    with suppress(OSError):
        for line in JobFolder(path).results.read_bytes().splitlines():
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # `results` warns.
                model.checkpoints.append(history_line(json.loads(line)))
    return model


def results(
    folder: Location,
    selection: Sequence[str] | str = (),
    metrics: Sequence[str] | str = (),
    pool_code: bool = False,
) -> DataFrame:
    """What `collect --format csv` prints for a sweep or a job. `attrs["notes"]` has its notes."""
    import pandas as pd

    rules, names = ([given] if isinstance(given, str) else given for given in (selection, metrics))
    with _leaving_the_process_alone():
        found = load_results(Path(folder).expanduser(), rules, None, pool_code, names)
        table = pd.DataFrame(formats.tidy_rows(found), columns=formats.CSV_COLUMNS)
        table.attrs["notes"] = formats.csv_remarks(found)
        for warning in found.warnings:
            notices.warn(formats.printable(warning))
        for note in table.attrs["notes"]:
            notices.note(formats.printable(note))
    return table


@contextmanager
def _leaving_the_process_alone(device: str = "cpu") -> Iterator[torch.device]:
    with ExitStack() as stack:
        stack.callback(notices.forget)
        before = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        place = choose_device(device)
        if place.type == "cuda":
            stack.callback(torch.cuda.set_device, before)
        stack.enter_context(leaving_no_trace())
        stack.enter_context(torch.inference_mode(False))
        yield place


def _domains(data: object) -> Domains:
    if not isinstance(data, Domains):
        raise UserError(
            f"data must be Domains, such as Domains.from_arrays(x, y, domain), "
            f"not {type(data).__name__}."
        )
    return data


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """As JSON would give them, so that NumPy's numbers, tuples and paths serve too."""

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | torch.Tensor):
            return value.tolist()
        if isinstance(value, list | tuple | range):
            return [convert(name, item) for item in value]
        if isinstance(value, dict):
            return {key: convert(name, item) for key, item in value.items()}
        if not isinstance(value, int | float | str | PathLike | None):
            raise UserError(
                f"{name} must be a number, a text or a list, not {type(value).__name__}."
            )
        return str(value) if isinstance(value, PathLike) else value

    return {name: convert(name, value) for name, value in values.items()}
