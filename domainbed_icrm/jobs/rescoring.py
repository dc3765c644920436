"""Scoring a finished job again, with no training."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_icrm import notices, records
from domainbed_icrm.adapt.adapted import Adapted
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparam_owners import for_checkout
from domainbed_icrm.catalogue.hparams import parse, selects_last, with_defaults
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator, form_of
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.scenarios import IID, Natural, Other
from domainbed_icrm.evaluation.tally import Score
from domainbed_icrm.files import write_text
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.models import load_model
from domainbed_icrm.jobs.same_job import refuse_other_data
from domainbed_icrm.jobs.saved_logits import save_logits
from domainbed_icrm.methods.inputs import like_weights
from domainbed_icrm.methods.predictor import Predictor
from domainbed_icrm.records import Evaluation, Record
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.train.cost import cost_of
from domainbed_icrm.train.devices import Resources, autocast, choose_device
from domainbed_icrm.train.encoded_data import for_backbone
from domainbed_icrm.train.job_data import JobData, reload_data
from domainbed_icrm.train.process import keep_freed_memory
from domainbed_icrm.train.progress_bar import progress_bar
from domainbed_icrm.train.recording import facts_of, score_job, warn_if_in_vain
from domainbed_icrm.train.trained_model import TrainedModel
from domainbed_icrm.train.validation import grid_of, searched, searched_by_default


@dataclass(frozen=True)
class Request:
    #: None: the job's own.
    algorithm: str | None = None
    context_sizes: list[int] | None = None
    #: None: the job's own.
    scenario: Scenario | None = None
    checkpoint: str = "selected"
    overrides: Hparams = field(default_factory=dict)
    data_dir: str | None = None
    export_to: Path | None = None
    #: Settings with the values to try on validation data. Empty: each adapter's own.
    search: Hparams | None = None
    logits_to: Path | None = None


def rescore(folder: JobFolder, request: Request, resources: Resources) -> Record:
    """Score one job and add the record to its `evaluations.jsonl`."""
    with folder.claim(timeout=60):  # Find out before the work whether it could be kept.
        last = folder.last_record()
    # The host keeps only its last weights.
    checkpoint = request.checkpoint if folder.status() or records.KEY in last else "last"
    if last and selects_last(last["args"]["dataset"], last.get("hparams", {})):
        checkpoint = "last"
    model = load_model(folder.path, checkpoint, resources.device, request.overrides)
    if not (trained := model.record or last):
        raise UserError(f"Cannot read the last record of {folder.results}.")
    details, name = trained.get(records.KEY, {}), request.algorithm or model.args["algorithm"]
    method, hparams = model.method, model.hparams
    if name != model.args["algorithm"]:
        method = adapted(model, name)
        hparams = method.hparams
    # A default may have changed since, but the weights were chosen by this.
    hparams["select_by"] = details.get("selection", {}).get("metric", "accuracy")
    data = reload_data(model.args, hparams, request.data_dir, model.readers)
    refuse_other_data(folder, trained, data, "Point --data_dir at the same data.")
    device = choose_device(resources.device)
    if device.type == "cpu":
        keep_freed_memory()
    scenario = None if request.scenario and is_usual(request.scenario, data) else request.scenario
    sizes = sorted(request.context_sizes or hparams["context_sizes"])
    evaluation: Evaluation = {
        "trained_as": model.args["algorithm"],
        "selection": "last" if checkpoint == "last" else records.default_selection(data.roles),
        "context_from": "other" if type(scenario) is Other else "same",
        "overrides": request.overrides,
    }
    if scenario and type(scenario) is not Other:
        evaluation["scenario"] = scenario.label

    def save(tests: dict[int, Score]) -> None:
        assert request.logits_to
        about = {
            "job": folder.path.resolve().name,
            "algorithm": name,
            "scenario": scenario.label if scenario else "",
            "folder": str(folder.path.resolve()),
            "step": trained["step"],
        }
        path = save_logits(request.logits_to, about | dict(evaluation), data, sizes, tests)
        print(f"Wrote {path}")

    with (
        evaluator_for(method, hparams, data, model.args["trial_seed"], resources) as evaluator,
        notices.collecting() as caveats,
    ):
        adapter = request.search is not None and getattr(method, "adapter_class", None)
        if adapter and (grid := grid_of(adapter, request.search or {}, request.overrides)):
            start = Adapted(model.method, adapter, hparams)
            evaluator, evaluation["search"] = searched(
                evaluator, start, grid, data, sizes[-1], scenario
            )
        elif name != model.args["algorithm"] or scenario:  # Otherwise the job has chosen.
            fixed = {*request.overrides, *parse(model.args.get("hparams"))}
            # At the job's own size, so that asking for other sizes changes no result.
            size = max(hparams["context_sizes"]) or sizes[-1]
            evaluator, search = searched_by_default(evaluator, hparams, fixed, data, size, scenario)
            if search:
                evaluation["search"] = search
        if "search" in evaluation:
            hparams = evaluator.method.hparams
        if request.export_to:
            _export(evaluator, data, model, sizes, request.export_to)
        n_steps = details.get("n_steps", trained["step"] + 1)
        changed = name != model.args["algorithm"] or request.overrides or "search" in evaluation
        known = trained if details and not changed else None
        if scenario and not known:
            known = _scored_as_usual(folder, name, trained["step"], hparams)
        keep = save if request.logits_to else None
        record = score_job(evaluator, data, hparams, n_steps, sizes, scenario, known, keep)
        record[records.KEY] |= cost_of(evaluator, data, sizes[-1], scenario)
    warn_if_in_vain(name, record[records.KEY].get("adaptation", {}))
    caveats += details.get("caveats", [])
    record[records.KEY] |= {"evaluation": evaluation, **facts_of(data, caveats)}
    if details:  # The row belongs with the jobs that it was trained beside.
        about_training = (
            "host",
            "version",
            "budget",
            "origin",
            "unused_hparams",
            "backbone_revision",
        )
        record[records.KEY] |= {key: details[key] for key in about_training if key in details}
    record |= {"step": trained["step"], "hparams": for_checkout(hparams)}
    record["args"] = model.args | {"algorithm": name}
    _store(folder, record)
    return record


def adapted(model: TrainedModel, name: str, chosen: Hparams | None = None) -> Adapted:
    """The model under the adapter that the algorithm `name` stands for."""
    adapter = registry.adapter_behind(name)
    if adapter is None:
        raise UserError(f"{name} is no test-time method, so it cannot adapt another's weights.")
    hparams = with_defaults(name, model.args["dataset"], model.hparams | (chosen or {}))
    return Adapted(model.method, adapter.load(), hparams)


@contextmanager
def evaluator_for(
    method: Predictor, hparams: Hparams, data: JobData, trial_seed: int, resources: Resources
) -> Iterator[Evaluator]:
    device = like_weights(method).device
    loader = Loader(data.environments, resources.workers_for(device), device)
    for env in data.environments:
        env.work_on(device, resources.workers_for(device))
    precision = JobSettings(hparams).precision
    bar = progress_bar("Scoring", None, show=resources.progress, unit=" passes")
    with loader, autocast(precision, device), bar:
        form, width, source = (
            form_of(method, hparams),
            resources.eval_batch_size,
            data.parts("train", "in"),
        )
        yield Evaluator(method, trial_seed, loader, width, form, bar.update, source)


def is_usual(scenario: Scenario, data: JobData) -> bool:
    """True if the job's own records were scored in this way."""
    return all(
        type(scenario) is (Natural if s.env.ordered else IID) for s in data.parts("test", "in")
    )


def _export(
    evaluator: Evaluator, data: JobData, model: TrainedModel, sizes: list[int], folder: Path
) -> None:
    splits = {i: data.splits[i]["in"] for i in [*data.indices("val"), *data.indices("test")]}
    if more := data.dataset.only_exported():
        environments = for_backbone(more, model.hparams, model.readers).datasets
        for index, env in enumerate(environments, len(data.dataset)):
            env.work_on(evaluator.loader.device, 0)
            splits[index] = Split.whole(env)
    scores = {i: evaluator.score(split, sizes) for i, split in splits.items()}
    for column, size in enumerate(sizes):
        predictions = {i: score.predictions[column] for i, score in scores.items()}
        target = folder / f"context_{size}"
        for path in data.dataset.export_predictions(target, evaluator.trial_seed, predictions):
            print(f"Wrote {path}")


def _scored_as_usual(folder: JobFolder, name: str, step: int, hparams: Hparams) -> Record | None:
    """No scenario affects the validation and training accuracies, so these serve for any."""
    wanted = (name, step, for_checkout(hparams), "same", False)
    for line in reversed(
        folder.evaluations.read_bytes().splitlines() if folder.evaluations.exists() else []
    ):
        with suppress(ValueError, LookupError, TypeError):
            record = json.loads(line)
            how = record[records.KEY]["evaluation"]
            found = (record["args"]["algorithm"], record["step"], record["hparams"])
            if (*found, how["context_from"], "scenario" in how) == wanted:
                return record
    return None


def _store(folder: JobFolder, record: Record) -> None:
    """Scoring the same thing twice leaves one record."""
    with folder.claim(timeout=60):
        path, new = folder.evaluations, records.to_line(record)
        lines = path.read_text().splitlines() if path.exists() else []
        kept = [f"{line}\n" for line in lines if _identity(line) != _identity(new)]
        write_text(path, "".join([*kept, new]))


def _identity(line: str) -> object:
    try:
        record = json.loads(line)
        details = record[records.KEY]
        how = details["evaluation"] | {
            "search": details["evaluation"].get("search", {}).get("grid")
        }
        return record["args"]["algorithm"], how, details["context_sizes"]
    except (ValueError, KeyError, TypeError, AttributeError):
        return line
