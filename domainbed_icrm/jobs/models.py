"""The trained model in a job's folder."""

from os import PathLike
from pathlib import Path

from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train import checkpoints
from domainbed_icrm.train.devices import choose_device
from domainbed_icrm.train.trained_model import TrainedModel


def check_checkpoint_name(checkpoint: str) -> None:
    if checkpoint not in ("selected", "last"):
        raise UserError(f'The checkpoint must be "selected" or "last", not {checkpoint!r}.')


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
    job_dir: str | PathLike[str],
    checkpoint: str = "selected",
    device: str = "cpu",
    overrides: Hparams | None = None,
) -> TrainedModel:
    saved = checkpoints.load(model_path(JobFolder(Path(job_dir)), checkpoint))
    return TrainedModel(saved, overrides).to(choose_device(device))
