"""Weights & Biases: a plugin on the checkpoint hook, turned on by `"wandb": "PROJECT"`."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from domainbed_icrm import notices, records
from domainbed_icrm.catalogue.hparam_owners import for_plugins
from domainbed_icrm.errors import import_extra
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.settings import TEXT, Hparam, Hparams, optional
from domainbed_icrm.train.scalars import scalars_of

#: By job. None for one whose logging has failed.
_runs: dict[Path, Any] = {}


@hookimpl
def domainbed_hparams() -> Mapping[str, Hparam]:
    return {"wandb": Hparam(None, rule=optional(TEXT))}


@hookimpl
def domainbed_check_hparams(hparams: Hparams) -> None:
    if hparams["wandb"]:
        import_extra("wandb", "wandb")


@hookimpl
def domainbed_checkpoint(job_dir: Path, record: Mapping[str, Any]) -> None:
    if not (project := for_plugins(record["hparams"]).get("wandb")):
        return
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
