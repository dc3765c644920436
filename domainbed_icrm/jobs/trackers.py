"""TensorBoard and Weights & Biases."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.core import records
from domainbed_icrm.errors import import_extra
from domainbed_icrm.registry import for_plugins
from domainbed_icrm.settings import JobSettings


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    details = record[records.KEY]
    scalars = {
        f"train/{name}": value
        for name, value in record.items()
        if isinstance(value, float) and not name.endswith("_acc")
    }
    if (score := records.validation_value(record)) is not None:
        scalars["validation"] = score if "selection" in details else abs(score)
    by_size = zip(*details["context_acc"].values(), strict=True)
    for size, accuracies in zip(details["context_sizes"], by_size, strict=True):
        scalars[f"test_avg/context_{size}"] = abs(fmean(accuracies))  # An RMSE has a sign.
        scalars[f"test_worst/context_{size}"] = abs(min(accuracies))
    return scalars


#: Weights & Biases' run of each job. None for one whose logging has failed.
_runs: dict[Path, Any] = {}


def log(job_dir: Path, record: Mapping[str, Any]) -> None:
    settings = JobSettings(for_plugins(record["hparams"]))
    if settings.tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(job_dir / "tensorboard")) as writer:
            for name, value in scalars_of(record).items():
                writer.add_scalar(name, value, record["step"])
    if settings.wandb:
        _log_to_wandb(settings.wandb, job_dir, record)


def _log_to_wandb(project: str, job_dir: Path, record: Mapping[str, Any]) -> None:
    is_last = record["step"] == record[records.KEY]["n_steps"] - 1
    try:
        if job_dir not in _runs:
            _runs[job_dir] = _start(project, job_dir, record)
        if run := _runs[job_dir]:
            run.log(scalars_of(record), step=record["step"], commit=True)
            if is_last:
                run.finish()
    except Exception as error:  # A service that is down must not cost the training.
        _runs[job_dir] = None
        notices.warn(f"The job goes on without Weights & Biases: {error}")
    if is_last:
        del _runs[job_dir]


def _start(project: str, job_dir: Path, record: Mapping[str, Any]) -> Any:
    wandb, args = import_extra("wandb", "wandb"), record["args"]
    # A job that resumes goes on in the same run, and one that starts again has a new one.
    run_id = job_dir / "wandb" / "run_id"
    if not (record["step"] and run_id.exists()):
        run_id.parent.mkdir(exist_ok=True)
        run_id.write_text(secrets.token_hex(8))
    return wandb.init(
        project=project,
        dir=job_dir,
        id=run_id.read_text(),
        resume="allow",
        reinit="create_new",
        group=f"{args['algorithm']} on {args['dataset']}",
        name=f"{args['algorithm']} draw {args['hparams_seed']} trial {args['trial_seed']}",
        config={**args, "hparams": record["hparams"]},
        settings=wandb.Settings(console="off", silent=True),
    )
