"""Scoring a finished job again, with no training."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from domainbed_icrm import records
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator, form_of
from domainbed_icrm.files import write_text
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.hparam_owners import for_checkout
from domainbed_icrm.job_folder import JobFolder
from domainbed_icrm.records import Evaluation, Record
from domainbed_icrm.run.devices import autocast, choose_device, default_workers
from domainbed_icrm.run.job import Resources
from domainbed_icrm.run.job_data import JobData, reload_data
from domainbed_icrm.run.process import keep_freed_memory
from domainbed_icrm.run.recording import facts_of, score_job
from domainbed_icrm.run.same_job import refuse_other_data
from domainbed_icrm.run.trained_model import load_model


@dataclass(frozen=True)
class Request:
    #: None: the job's own.
    algorithm: str | None = None
    context_sizes: list[int] | None = None
    context_from: Literal["same", "other"] = "same"
    checkpoint: str = "selected"
    overrides: Hparams = field(default_factory=dict)
    data_dir: str | None = None
    export_to: Path | None = None


def rescore(folder: JobFolder, request: Request, resources: Resources) -> Record:
    """Score one job and add the record to its `evaluations.jsonl`."""
    with folder.claim(timeout=60):  # Find out before the work whether it could be kept.
        last = folder.last_record()
    # The host keeps only its last weights.
    checkpoint = request.checkpoint if folder.status() or records.KEY in last else "last"
    model = load_model(
        folder.path, checkpoint, resources.device, request.algorithm, request.overrides
    )
    if not (trained := model.record or last):
        raise UserError(f"Cannot read the last record of {folder.results}.")
    details, hparams = trained.get(records.KEY, {}), model.hparams
    data = reload_data(model.args, hparams, request.data_dir)
    refuse_other_data(folder, trained, data, "Point --data_dir at the same data.")
    name = request.algorithm or model.args["algorithm"]
    unchanged = details and name == model.args["algorithm"] and not request.overrides
    device = choose_device(resources.device)
    if device.type == "cpu":
        keep_freed_memory()
    workers = default_workers(device) if resources.workers is None else resources.workers
    with Loader(data.environments, workers) as loader, autocast(hparams["precision"], device):
        form = form_of(model.method, hparams)
        seed = model.args["trial_seed"]
        evaluator = Evaluator(model.method, seed, loader, resources.eval_batch_size, form)
        sizes = sorted(request.context_sizes or hparams["context_sizes"])
        if request.export_to:
            _export(evaluator, data, sizes, request.export_to)
        n_steps = details.get("n_steps", trained["step"] + 1)
        other, known = request.context_from == "other", trained if unchanged else None
        record = score_job(evaluator, data, hparams, n_steps, sizes, other, known)

    evaluation: Evaluation = {
        "trained_as": model.args["algorithm"],
        "selection": "last" if checkpoint == "last" else records.default_selection(data.roles),
        "context_from": request.context_from,
        "overrides": request.overrides,
    }
    record[records.KEY] |= {"evaluation": evaluation, **facts_of(data)}
    if details:  # The row belongs with the jobs that it was trained beside.
        about_training = ("host", "version", "budget", "origin", "unused_hparams")
        record[records.KEY] |= {key: details[key] for key in about_training if key in details}
    record |= {"step": trained["step"], "hparams": for_checkout(hparams)}
    record["args"] = model.args | {"algorithm": name}
    _store(folder, record)
    return record


def _export(evaluator: Evaluator, data: JobData, sizes: list[int], folder: Path) -> None:
    scored = [*data.indices("val"), *data.indices("test")]
    scores = {i: evaluator.score(data.splits[i]["in"], sizes) for i in scored}
    for column, size in enumerate(sizes):
        predictions = {i: score.predictions[column] for i, score in scores.items()}
        target = folder / f"context_{size}"
        for path in data.dataset.export_predictions(target, evaluator.trial_seed, predictions):
            print(f"Wrote {path}")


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
        return record["args"]["algorithm"], details["evaluation"], details["context_sizes"]
    except (ValueError, KeyError, TypeError):
        return line
