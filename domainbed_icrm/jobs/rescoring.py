"""Loading a finished job's model, and scoring it again with no training."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_icrm import notices, registry
from domainbed_icrm.adapt.episodic import Episodic
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record, Rescoring, Search, check_checkpoint_name
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.features import for_backbone
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.domains import Domains, Holdout, for_training
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator, is_usual, open_evaluator
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.scenarios import Other
from domainbed_icrm.evaluation.scores import Score
from domainbed_icrm.evaluation.search import choose_settings, learn_from_source
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.cost import measure_cost
from domainbed_icrm.jobs.folder import JobFolder, add_record
from domainbed_icrm.jobs.same_job import refuse_other_data
from domainbed_icrm.models.restoring import restore_model
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.reading.source import Registered
from domainbed_icrm.registry import for_checkout
from domainbed_icrm.registry.hparams import parse, with_defaults
from domainbed_icrm.runtime.devices import Resources, choose_device
from domainbed_icrm.runtime.files import atomic_write, make_folder
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.runtime.process import keep_freed_memory
from domainbed_icrm.runtime.state import preserve_state
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.storage import checkpoints, migrate
from domainbed_icrm.train.scoring import facts_of, history_line, score_job, warn_if_idle


def model_path(folder: JobFolder, checkpoint: str) -> Path:
    check_checkpoint_name(checkpoint)
    path = folder.selected_model if checkpoint == "selected" else folder.last_model
    if path.is_file():
        return path
    if folder.last_model.is_file():
        raise UserError(f'{folder.path} has only its last checkpoint; ask for checkpoint "last".')
    raise UserError(
        f"There is no {path}. Name the folder of one finished job, "
        "which must have run without --skip_model_save."
    )


def load_model(
    job_dir: Path, checkpoint: str, device: str, overrides: Hparams | None = None, **classes: Any
) -> TrainedModel:
    folder = JobFolder(job_dir)
    model = restore_model(checkpoints.load(model_path(folder, checkpoint)), overrides, **classes)
    for record in folder.history():
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            model.checkpoints.append(history_line(record))
    return model.to(choose_device(device))


def reload_data(
    args: dict[str, Any],
    hparams: Hparams,
    data_dir: str | None = None,
    readers: Sequence[Reader] | None = None,
) -> Domains:
    """The data of a job that has run, optionally from another folder."""
    if args.get("val_envs"):
        raise UserError("The job has a fork's --val_envs, whose splits only the fork can make.")
    if args["dataset"] == records.GIVEN_IN_PYTHON:
        raise UserError("The job's data was given in Python. Score it there, with `evaluate`.")
    job, entry = JobArgs.from_mapping(args), registry.dataset(args["dataset"])
    source = Registered(entry=entry, data_dir=data_dir or job.data_dir, test_envs=job.test_envs)
    with preserve_state():
        return for_training(source, hparams, Holdout.of(job.to_dict()), job.seed, readers)


#: An evaluation's row belongs with the jobs that it was trained beside, so it repeats these.
OF_TRAINING = (
    "host",
    "version",
    "budget",
    "pilot",
    "origin",
    "unused_hparams",
    "backbone_revision",
)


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
    measures_cost: bool = False


def rescore(folder: JobFolder, request: Request, resources: Resources) -> Record:
    """Score one job and add the record to its `evaluations.jsonl`."""
    model, trained, checkpoint = _open(folder, request, resources.device)
    details, name = trained.get(records.KEY, {}), request.algorithm or model.args["algorithm"]
    is_adapted = name != model.args["algorithm"]
    method = adapted(model, name) if is_adapted else model.method
    hparams = method.hparams if is_adapted else model.hparams
    # A default may have changed since, but the weights were chosen by this.
    hparams["select_by"] = details.get("selection", {}).get("metric", model.task.metric)
    data = reload_data(model.args, hparams, request.data_dir, model.readers)
    refuse_other_data(folder, trained, data, "Point --data_dir at the same data.")
    scenario = None if request.scenario and is_usual(request.scenario, data) else request.scenario
    sizes = sorted(request.context_sizes or JobSettings(hparams).context_sizes)
    request = replace(request, algorithm=name, context_sizes=sizes, scenario=scenario)
    how = _how(model, request, checkpoint, data)

    with (
        open_evaluator(method, hparams, data, model.args["trial_seed"], resources) as evaluator,
        notices.collecting() as caveats,
    ):
        evaluator, search = _search(evaluator, model, hparams, data, request)
        known = trained if details and not (is_adapted or request.overrides or search) else None
        if search:
            how["search"], hparams = search, evaluator.method.hparams
        if request.export_to:
            _export(evaluator, data, model, sizes, request.export_to)
        keep = partial(_save_logits, folder, request, how, data, trained["step"])
        n_steps = details.get("n_steps", trained["step"] + 1)
        with_logits = keep if request.logits_to else None
        record = score_job(evaluator, data, hparams, n_steps, sizes, scenario, known, with_logits)
        if request.measures_cost:
            record[records.KEY]["cost"] = measure_cost(evaluator, data, sizes[-1], scenario)

    warn_if_idle(name, record[records.KEY].get("adaptation", {}))
    record[records.KEY] |= {
        "evaluation": how,
        "host": getattr(registry.host(), "commit", None),
        **facts_of(data, [*caveats, *details.get("caveats", [])]),
        **{key: details[key] for key in OF_TRAINING if key in details},
    }
    record |= {"step": trained["step"], "hparams": for_checkout(hparams)}
    record["args"] = model.args | {"algorithm": name}
    scored = _identity(records.to_line(record))
    with folder.claim(timeout=60):
        add_record(folder.evaluations, record, lambda line: _identity(line) == scored)
    return record


def _open(folder: JobFolder, request: Request, device: str) -> tuple[TrainedModel, Record, str]:
    """The model, the record of its checkpoint, and which checkpoint that is."""
    with folder.claim(timeout=60):  # Find out before the work whether it could be kept.
        last = folder.last_record()
    # The host keeps only its last weights.
    checkpoint = request.checkpoint if folder.status() or records.KEY in last else "last"
    if last and migrate.selects_last(last["args"]["dataset"], last.get("hparams", {})):
        checkpoint = "last"
    model = load_model(folder.path, checkpoint, device, request.overrides)
    if not (model.record or last):
        raise UserError(f"Cannot read the last record of {folder.results}.")
    if choose_device(device).type == "cpu":
        keep_freed_memory()
    return model, model.record or last, checkpoint


def _how(model: TrainedModel, request: Request, checkpoint: str, data: Domains) -> Rescoring:
    is_other = type(request.scenario) is Other
    how: Rescoring = {
        "trained_as": model.args["algorithm"],
        "selection": "last" if checkpoint == "last" else records.default_selection(data.roles),
        "context_from": "other" if is_other else "same",
        "overrides": request.overrides,
    }
    if request.scenario and not is_other:
        how["scenario"] = request.scenario.label
    return how


def _search(
    evaluator: Evaluator, model: TrainedModel, hparams: Hparams, data: Domains, request: Request
) -> tuple[Evaluator, Search | None]:
    """An adapter learns from the training domains, and chooses its settings on validation data."""
    is_adapted, asked = request.algorithm != model.args["algorithm"], request.search
    if asked is None and not (is_adapted or request.scenario):
        return evaluator, None  # Under its own scenario, a job has chosen already.
    learnt = learn_from_source(evaluator, data) if is_adapted else None
    fixed = set(request.overrides)
    if asked is None:
        fixed.update(parse(model.args.get("hparams")))
    sizes = request.context_sizes or []
    evaluator, search = choose_settings(
        evaluator, hparams, data, sizes, request.scenario, fixed, asked
    )
    return evaluator, search or learnt


def adapted(model: TrainedModel, name: str, chosen: Hparams | None = None) -> Episodic:
    """The model under the adapter that the algorithm `name` stands for."""
    adapter = registry.adapter_behind(name)
    if adapter is None:
        raise UserError(f"{name} is no test-time method, so it cannot adapt another's weights.")
    hparams = with_defaults(name, model.args["dataset"], model.hparams | (chosen or {}))
    return Episodic(model.method, adapter.load(), hparams, {})


def _export(
    evaluator: Evaluator, data: Domains, model: TrainedModel, sizes: list[int], folder: Path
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


def _identity(line: str) -> object:
    """What was scored. Scoring the same thing twice leaves one record."""
    try:
        record = json.loads(line)
        how, sizes = record[records.KEY]["evaluation"], record[records.KEY]["context_sizes"]
        grid = how.get("search", {}).get("grid")
        return record["args"]["algorithm"], how | {"search": grid}, sizes
    except (ValueError, KeyError, TypeError, AttributeError):
        return line


LOGITS_FORMAT = 1


def _save_logits(
    job: JobFolder,
    request: Request,
    how: Rescoring,
    data: Domains,
    step: int,
    tests: Mapping[int, Score],
) -> None:
    """The name begins with `about`'s first three values, and differs whenever any of it does."""
    folder, sizes = request.logits_to, request.context_sizes
    assert folder
    assert sizes
    about = {
        "job": job.path.resolve().name,
        "algorithm": request.algorithm,
        "scenario": request.scenario.label if request.scenario else "",
        "folder": str(job.path.resolve()),
        "step": step,
        **how,
    }
    splits = [data.splits[i]["in"] for i in tests]
    arrays = {
        "format": np.array(LOGITS_FORMAT),
        "about": np.array(json.dumps(about)),
        "context_sizes": np.array(sizes),
        "class_names": np.array(data.dataset.class_names),
        "logits": np.concatenate([s.logits for s in tests.values() if s.logits is not None], 1),
        "label": np.concatenate([split.labels for split in splits]),
        "environment": np.repeat([s.env.name for s in splits], [len(s) for s in splits]),
        "index": np.concatenate([split.indices for split in splits]),
    }
    if all(files := [split.env.files() or [] for split in splits]):
        arrays["path"] = np.array(
            [own[i] for own, s in zip(files, splits, strict=True) for i in s.indices]
        )
    words = re.findall(r"[A-Za-z0-9_]+", " ".join(map(str, list(about.values())[:3])))
    path = folder / f"{'-'.join(words)[:150]}-{fingerprint(dict(about), list(sizes))}.npz"
    make_folder(folder)
    with atomic_write(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    print(f"Wrote {path}")
