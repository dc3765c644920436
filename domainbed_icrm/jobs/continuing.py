"""A finished job as the start of a longer one, in a folder of its own."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.registry import hparams
from domainbed_icrm.runtime.files import make_folder, subfolders, write_text


def earlier_jobs(jobs: Sequence[JobArgs], folder: Path) -> list[JobFolder]:
    """For each, the longest finished job in `folder` that it can continue."""
    finished: dict[object, list[tuple[JobFolder, Record]]] = {}
    for job in map(JobFolder, [folder, *subfolders(folder)]):
        if records.KEY in (record := job.last_record()) and job.is_done():
            finished.setdefault(_seeds(record["args"]), []).append((job, record))
    return [_earlier(args, finished.get(_seeds(args.to_dict()), []), folder) for args in jobs]


def _seeds(args: dict[str, Any]) -> object:
    return tuple(args[k] for k in ("dataset", "algorithm", "hparams_seed", "trial_seed", "seed"))


def _without_steps(args: JobArgs) -> JobArgs:
    chosen = {k: v for k, v in hparams.parse(args.hparams).items() if k != "steps"}
    return replace(args, steps=None, hparams=json.dumps(chosen))


def _differences(args: JobArgs, record: Record) -> str:
    """The flags that the record's job has in place of these, apart from the steps."""
    earlier = JobArgs.from_mapping(record["args"])
    # With other test environments, the longer job would be tested on what it has trained on.
    if record[records.KEY]["fixed_split"]:
        earlier = replace(earlier, test_envs=args.test_envs)
    flags = earlier.to_dict() | {"test_envs": " ".join(map(str, earlier.test_envs or ()))}
    names = _without_steps(args).differences(_without_steps(earlier).to_dict())
    return " ".join(f"--{name} {flags[name]}" for name in names)


def _earlier(args: JobArgs, alike: list[tuple[JobFolder, Record]], folder: Path) -> JobFolder:
    n_steps = _steps_of(args)
    shorter = [(job, r) for job, r in alike if r[records.KEY]["n_steps"] < n_steps]
    if not (fitting := [(job, r) for job, r in shorter if not _differences(args, r)]):
        others = (f" {job.path} has {_differences(args, r)}." for job, r in shorter)
        raise UserError(
            f"{folder} has no finished job of {args.algorithm} on {args.dataset} with fewer than "
            f"{n_steps:,} steps and otherwise the same arguments.{min(others, key=len, default='')}"
        )
    job, record = max(fitting, key=lambda found: found[1][records.KEY]["n_steps"])
    schedule = record["hparams"].get("lr_schedule")
    if schedule not in (None, "constant"):
        raise UserError(
            f"{job.path} cannot be continued: its lr_schedule {schedule} has run out, and a longer "
            "one differs from the first step on."
        )
    if not job.end_point.exists():
        raise UserError(
            f"{job.path} cannot be continued, since it did not keep its optimizer's state. "
            'A job does with "keep_optimizer": true.'
        )
    return job


def _steps_of(args: JobArgs) -> int:
    if not (steps := args.steps or hparams.parse(args.hparams).get("steps")):
        raise UserError("--continue_from needs --steps, which counts the earlier ones too.")
    return int(steps)


def begin_from(earlier: Path, args: JobArgs) -> None:
    """Give a job that has not begun the earlier one's records, best weights and resume point."""
    from domainbed_icrm.storage import checkpoints

    folder = JobFolder(Path(args.output_dir))
    if folder.path.resolve() == earlier.resolve():
        raise UserError("--continue_from leaves the earlier job as it is. Name a new --output_dir.")
    if folder.resume_point.exists() or folder.is_done():
        return
    args.resolve_hparams()
    [source], n_steps = earlier_jobs([args], earlier), _steps_of(args)

    def lengthened(record: Record) -> Record:
        record["args"] = args.to_dict() | {"test_envs": record["args"]["test_envs"]}
        details = record[records.KEY]
        record["hparams"]["steps"] = details["n_steps"] = details["budget"]["steps"] = n_steps
        details.pop("cost", None)
        return record

    point = checkpoints.load(source.end_point)
    point["setting"]["steps"] = n_steps
    lengthened(point["progress"]["record"])
    try:
        lines = source.results.read_bytes().splitlines()
        history = "".join(records.to_line(lengthened(json.loads(line))) for line in lines)
    except (ValueError, LookupError) as error:
        raise UserError(f"{source.results} is damaged, so the job cannot be continued.") from error
    make_folder(folder.path)
    with folder.claim(timeout=60):
        if folder.resume_point.exists() or folder.is_done():  # Another process was first.
            return
        if folder.results.exists() and folder.results.read_text(errors="replace") != history:
            raise UserError(f"{folder.path} holds other records. Name a new --output_dir.")
        if source.selected_model.exists():
            model = checkpoints.load(source.selected_model)
            best = lengthened(model[records.KEY]["record"])
            model |= {"args": best["args"], "model_hparams": best["hparams"]}
            checkpoints.save(folder.selected_model, model)
        write_text(folder.results, history)
        folder.write_status(args.to_dict())
        checkpoints.save(folder.resume_point, point)
