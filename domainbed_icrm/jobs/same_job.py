"""Whether the work in a folder is that of the job asked for: its arguments, data and code."""

from contextlib import suppress
from typing import Any

import torch

from domainbed_icrm import __version__, notices, registry
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.domains import Domains, for_training
from domainbed_icrm.errors import UnreadableDataError, UserError
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.provenance import origin_of
from domainbed_icrm.registry import for_plugins
from domainbed_icrm.registry.hparams import kind_of_defaults
from domainbed_icrm.runtime.state import preserve_state
from domainbed_icrm.settings import Hparams
from domainbed_icrm.storage import checkpoints, migrate, model_file
from domainbed_icrm.train.experiment import SETTLED, Experiment, Setup
from domainbed_icrm.train.trainers import Group
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.unused import Watched

MOVE = "Choose another --output_dir."


def refuse_other_arguments(folder: JobFolder, args: JobArgs) -> None:
    stored = folder.stored_args()
    has_work = folder.results.exists() or folder.resume_point.exists()
    if not stored or not has_work:
        return
    differing = args.differences(stored)
    if args.dataset == records.GIVEN_IN_PYTHON or registry.dataset(args.dataset).fixed_split:
        differing = [name for name in differing if name != "test_envs"]
    if differing:
        longer = " With --continue_from, a longer job starts where a finished one ended."
        raise UserError(
            f"{folder.path} holds a job with another {' and '.join(differing)}. "
            f"{MOVE}{longer if differing == ['steps'] else ''}"
        )


def refuse_other_data(
    folder: JobFolder, record: Record, data: Domains, remedy: str = MOVE, same_seed: bool = True
) -> None:
    """The host's own records do not say what their data was."""
    details, digests = record.get(records.KEY, {}), ["fingerprint"]
    if same_seed:
        digests.append("content")
    if same_seed or data.dataset.covers_content:
        digests.append("files")
    for name in filter(details.get, digests):
        if details[name] != getattr(data, name):
            raise UserError(
                f"{folder.path} was trained on data with {name} {details[name]}, but the data "
                f"found now has {getattr(data, name)}. {remedy}"
            )


def setup_to_resume(experiment: Experiment, folder: JobFolder) -> Setup | None:
    """None for a job that has not begun."""
    if not folder.resume_point.exists():
        return None
    point = checkpoints.load(folder.resume_point)
    if cause := migrate.why_it_cannot_go_on(point):
        raise UserError(
            f"Cannot resume {folder.path}: {cause}. `icrm.load` still opens its best checkpoint. "
            "To train again, choose another --output_dir."
        )
    seeds = (experiment.seed, experiment.trial_seed, experiment.training_seed)
    # The setting also describes the data, under keys such as "the test environments".
    hparams = {key: value for key, value in point["setting"].items() if not key.startswith("the ")}
    return _stored_setup(
        experiment, hparams, _table_reader(folder, point), migrate.training_seed(point, *seeds)
    )


def _stored_setup(
    experiment: Experiment, stored: Hparams, readers: list[Reader] | None, seed: int
) -> Setup:
    """The values that a job began with outlast a change of the defaults."""
    stored = migrate.hparams(experiment.method, stored)
    defaults = experiment.hparams(kind_of_defaults(stored))
    for name in sorted((stored.keys() & defaults.keys()) - SETTLED):
        if stored[name] != defaults[name]:
            notices.note(f"{name} stays {stored[name]!r}, the default when this job began.")
    hparams = Watched(defaults | stored)
    data = for_training(experiment.source, hparams, experiment.holdout, experiment.seed, readers)
    return Setup(hparams, data, seed)


def _table_reader(folder: JobFolder, resume_point: dict[str, Any]) -> list[Reader] | None:
    """The columns that a job on a table began with, whatever the reader would choose today."""
    stored = resume_point.get(records.KEY, {})
    for path in (folder.selected_model, folder.last_model):
        if "readers" not in stored and path.exists():
            with suppress(UserError):  # The resume point can write a damaged one again.
                stored = checkpoints.load(path).get(records.KEY, {})
    steps = (stored.get("readers") or {}).get("steps", [])
    is_table = [step["kind"] for step in steps] == ["Columns"]
    return model_file.restored(stored["readers"]) if is_table else None


def rebuilt(experiment: Experiment, folder: JobFolder) -> Training | None:
    """A finished job, as it began. None if its data or code is gone, since it needs neither.

    A user's file that is there and cannot be read is not the one that was trained on: an error.
    """
    record, readers, setup = folder.last_record(), _table_reader(folder, {}), None
    with notices.held(), preserve_state():
        try:
            if records.KEY in record:
                setup = _stored_setup(experiment, for_plugins(record["hparams"]), readers, 0)
            return Training(experiment, torch.device("cpu"), Group(alone=True), setup=setup)
        except UnreadableDataError:
            raise
        except Exception:
            return None


def warn_of_other_code(folder: JobFolder, record: Record, training: Training) -> None:
    details, now = record.get(records.KEY, {}), origin_of(training)
    then = details.get("origin", now)
    # Between releases this package's code and its digests change, and a job's results do not.
    is_edited = (then["code"], then["own_code"]) != (now["code"], now["own_code"])
    if is_edited and details["version"] == __version__:
        notices.warn(
            f"The code of {record['args']['algorithm']} has changed since the job in "
            f"{folder.path} ran. What is there came from the earlier code."
        )
