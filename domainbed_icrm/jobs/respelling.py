"""Finding a sweep's jobs when its command is spelt differently, or its data has moved.

The host names a job's folder after the text of its arguments.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_icrm import notices, records
from domainbed_icrm.catalogue import hparams
from domainbed_icrm.catalogue.hparam_owners import for_plugins
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import subfolders
from domainbed_icrm.jobs import sweep_plan
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.sweep import Job, folder_name

SPELT = ("data_dir", "hparams")


def in_their_earlier_folders(jobs: Sequence[Job], output_dir: Path) -> list[Job]:
    known = {*sweep_plan.planned(output_dir), *(path.name for path in subfolders(output_dir))}
    new = {job.folder.path.name for job in jobs if not job.folder.has_started()}
    strangers = known - {job.folder.path.name for job in jobs} if new else set()
    asked = {(job.kind[0], job.kind[2]): job for job in jobs}
    datasets = {dataset for dataset, _ in asked}
    spellings: dict[tuple[Any, ...], list[JobFolder]] = {}
    for folder in (JobFolder(output_dir / name) for name in sorted(strangers)):
        if (stored := folder.stored_args()).get("dataset") in datasets:
            key = (stored["dataset"], *map(stored.get, SPELT))
            spellings.setdefault(key, []).append(folder)
    same = {
        kind: [
            k[1:] for k, own in spellings.items() if k[0] == kind[0] and _means_the_same(job, own)
        ]
        for kind, job in asked.items()
    }

    def placed(job: Job) -> Job:
        names = [
            folder_name(_respelt(job.train_args, *spelling))
            for spelling in same[job.kind[0], job.kind[2]]
            if job.folder.path.name in new
        ]
        folders = [JobFolder(output_dir / name) for name in names if name in strangers]
        if not folders:
            return job
        notices.note("Some jobs are there under another spelling of --data_dir or --hparams.")
        return replace(job, folder=max(folders, key=lambda f: (f.is_done(), f.has_started())))

    return list(map(placed, jobs))


def _respelt(train_args: dict[str, Any], data_dir: str | None, text: str | None) -> dict[str, Any]:
    rest = {name: value for name, value in train_args.items() if name != "hparams"}
    return rest | {"data_dir": data_dir} | ({} if text is None else {"hparams": text})


def _means_the_same(job: Job, folders: Sequence[JobFolder]) -> bool:
    args, stored = job.args, folders[0].stored_args()
    with suppress(UserError):
        if hparams.parse(args.hparams) != hparams.parse(stored.get("hparams")):
            return False
        places = {
            Path(text or "").expanduser().resolve()
            for text in (args.data_dir, stored.get("data_dir"))
        }
        if len(places) == 1:
            return True
        # One folder may hold sweeps on several sets of the user's data, so only content can tell.
        for folder in folders:
            if records.KEY in (record := folder.last_record()):
                from domainbed_icrm.jobs.same_job import refuse_other_data
                from domainbed_icrm.train.job_data import reload_data

                began = hparams.as_begun(args.algorithm, for_plugins(record["hparams"]))
                data = reload_data(record["args"], args.resolve_hparams() | began, args.data_dir)
                refuse_other_data(folder, record, data, remedy="")
                return True
    return False
