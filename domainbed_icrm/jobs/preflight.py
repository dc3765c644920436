"""Building each algorithm on each dataset once before a sweep, to report faults early."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from domainbed_icrm import notices
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Budget
from domainbed_icrm.errors import UnreadableDataError, UserError
from domainbed_icrm.jobs.budget import budget_differences
from domainbed_icrm.jobs.provenance import budget_of
from domainbed_icrm.jobs.same_job import rebuilt, refuse_other_data, warn_of_other_code
from domainbed_icrm.jobs.sweep import Job, Kind, one_of_each
from domainbed_icrm.registry import hparams
from domainbed_icrm.runtime.process import starting_up
from domainbed_icrm.train.experiment import set_up
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.unused import unused_hparams, warn_of_unused


def preflight(to_run: Sequence[Job], done: Sequence[Job], must_build: bool) -> None:
    """With `must_build`, bad data or missing weights are an error: the jobs will run here."""
    finished = defaultdict(list)
    for job in done:
        finished[job.kind].append(job)
    needed = {job.kind for job in to_run} if must_build else set()
    # A finished job comes last, so that it is the one to be built and compared.
    examples = one_of_each([*to_run, *done])
    to_build = [job for job in examples if job.kind in needed or job.kind in finished]
    budgets: dict[tuple[object, ...], dict[str, Budget]] = defaultdict(dict)
    unused = {}
    for job, training, own_data in _built(to_build, needed):
        args = job.args
        # Another draw or test environment has another batch, whatever the algorithm.
        alike = (*job.data, args.hparams_seed, args.trial_seed, *(args.test_envs or ()))
        budgets[alike][args.algorithm] = budget_of(training)
        unused[job.kind] = unused_hparams(training)
        if job.kind in finished:
            _check_finished(job, training, own_data, finished[job.kind])
    for (dataset, *_), by_algorithm in budgets.items():
        for difference in budget_differences(by_algorithm):
            notices.note(f"On {dataset}, the algorithms differ {difference}")
    each = [unused[job.kind] if job.kind in unused else _undeclared(job) for job in examples]
    if each:
        by_all = {name: why for name, why in each[0].items() if all(name in own for own in each)}
        warn_of_unused(by_all, "any job of this sweep")


def _check_finished(built: Job, training: Training, own_data: bool, alike: list[Job]) -> None:
    """Refuses if they were trained on other data than there is now, and warns of other code."""
    # A job of an earlier release may have read the same data in another way.
    by_fingerprint = {training.original.fingerprint: training}
    for job in alike:
        record = job.folder.last_record()
        began = record.get(records.KEY, {}).get("fingerprint", training.original.fingerprint)
        if began not in by_fingerprint:
            by_fingerprint[began] = rebuilt(job.args.experiment(), job.folder) or training
        same_seed = own_data and job is built and by_fingerprint[began] is training
        data = by_fingerprint[began].original
        refuse_other_data(job.folder, record, data, same_seed=same_seed)
    warn_of_other_code(built.folder, built.folder.last_record(), training)


def _built(jobs: Sequence[Job], needed: set[Kind]) -> Iterator[tuple[Job, Training, bool]]:
    """Each job that builds, and whether its dataset was loaded for it rather than reused."""
    loaded, data, cpu = ("", ""), None, torch.device("cpu")
    for job in sorted(jobs, key=lambda job: job.data):
        own_data = job.data != loaded
        try:
            with starting_up():
                experiment = job.args.experiment()
                setup = set_up(experiment, cpu, None if own_data else data)
                training = Training(experiment, cpu, setup=setup)
        except UserError as error:
            if job.kind in needed:
                raise
            if isinstance(error, UnreadableDataError):
                rebuilt(job.args.experiment(), job.folder)  # Its own rules may accept the file.
        except Exception:  # A crash belongs in that job's log, and the other jobs can run.
            continue
        else:
            loaded, data = job.data, training.original
            yield job, training, own_data


def _undeclared(job: Job) -> dict[str, str]:
    """What can be said of a job without building it."""
    args = job.args
    own = hparams.values(args.algorithm, args.dataset)
    plugins = hparams.plugin_specs().keys() & hparams.parse(args.hparams).keys()
    return dict.fromkeys(plugins - own.keys(), "it belongs to another method or dataset")
