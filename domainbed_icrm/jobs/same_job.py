"""Whether the work in a folder is that of the job asked for: its arguments, data and code."""

import torch

from domainbed_icrm import __version__, notices
from domainbed_icrm.core import records, registry
from domainbed_icrm.core.records import Origin, Record
from domainbed_icrm.core.registry import for_plugins
from domainbed_icrm.core.state import leaving_no_trace
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import UnreadableDataError, UserError
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.train.experiment import Experiment
from domainbed_icrm.train.trainers import Group
from domainbed_icrm.train.training import Training


def refuse_other_arguments(folder: JobFolder, args: JobArgs) -> None:
    stored = folder.stored_args()
    has_work = folder.results.exists() or folder.resume_point.exists()
    if not stored or not has_work:
        return
    differing = args.differences(stored)
    if args.dataset == records.GIVEN_IN_PYTHON or registry.dataset(args.dataset).fixed_split:
        differing = [name for name in differing if name != "test_envs"]
    if differing == ["steps"]:
        raise UserError(
            f"{folder.path} holds a job with another steps. Choose another --output_dir; with "
            "--continue_from, a longer job starts where a finished one ended."
        )
    if differing:
        raise UserError(
            f"{folder.path} holds a job with another {' and '.join(differing)}. "
            "Choose another --output_dir."
        )


def refuse_other_data(
    folder: JobFolder, record: Record, data: Domains, remedy: str, same_seed: bool = True
) -> None:
    """The host's own records do not say what their data was."""
    details = record.get(records.KEY, {})
    pairs: dict[str, tuple[str | None, str | None]] = {
        "fingerprint": (details.get("fingerprint"), data.fingerprint)
    }
    if same_seed and details.get("content"):
        pairs["content"] = details["content"], data.content
    if details.get("files") and (same_seed or data.dataset.covers_content):
        pairs["files"] = details["files"], data.files
    for what, (then, now) in pairs.items():
        if then not in (None, now):
            raise UserError(
                f"{folder.path} was trained on data with {what} {then}, but the data found now "
                f"has {now}. {remedy}"
            )


def rebuilt(experiment: Experiment, record: Record) -> Training | None:
    """A finished job, as it began. None if its data or code is gone, since it needs neither.

    A user's file that is there and cannot be read is not the one that was trained on: an error.
    """
    earlier = for_plugins(record.get("hparams", {})) if records.KEY in record else None
    with notices.held(), leaving_no_trace():
        try:
            return Training(experiment, torch.device("cpu"), Group(alone=True), earlier=earlier)
        except UnreadableDataError:
            raise
        except Exception:
            return None


def warn_of_other_code(folder: JobFolder, record: Record, now: Origin) -> None:
    details = record.get(records.KEY, {})
    then = details.get("origin", now)
    # Between releases this package's code changes, and a stored job's results do not.
    is_edited = then["own_code"] != now["own_code"] and details["version"] == __version__
    if then["code"] != now["code"] or is_edited:
        notices.warn(
            f"The code of {record['args']['algorithm']} has changed since the job in "
            f"{folder.path} ran. What is there came from the earlier code."
        )
