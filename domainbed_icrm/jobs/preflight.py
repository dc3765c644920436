"""Building each algorithm on each dataset once before a sweep, to report faults early."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from domainbed_icrm import notices
from domainbed_icrm.core import records
from domainbed_icrm.core.records import FAIR_RATIO, Budget
from domainbed_icrm.errors import UnreadableDataError, UserError, listing
from domainbed_icrm.jobs.sweep import Job, one_of_each
from domainbed_icrm.registry import hparams
from domainbed_icrm.registry.hparams import plugin_specs
from domainbed_icrm.runtime.process import starting_up

if TYPE_CHECKING:
    from domainbed_icrm.train.training import Training


def preflight(to_run: Sequence[Job], done: Sequence[Job], must_build: bool) -> None:
    """With `must_build`, bad data or missing weights are an error: the jobs will run here."""
    with starting_up():
        from domainbed_icrm.jobs.budget import budget_of
        from domainbed_icrm.train.unused import unused_hparams, warn_of_unused

    finished = defaultdict(list)
    for job in done:
        finished[job.kind].append(job)
    needed: set[tuple[str, ...]] = {job.kind for job in to_run} if must_build else set()
    # A finished job comes last, so that it is the one to be built and compared.
    examples = list(one_of_each([*to_run, *done]))
    to_build = [job for job in examples if job.kind in needed or job.kind in finished]
    budgets: dict[tuple[object, ...], dict[str, Budget]] = defaultdict(dict)
    unused = {}
    for job, training, own_data in _built(to_build, needed):
        args = job.args
        # Another draw or test environment has another batch, whatever the algorithm.
        alike = (*_data_of(job), args.hparams_seed, args.trial_seed, *(args.test_envs or ()))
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


def _check_finished(built: Job, training: "Training", own_data: bool, alike: list[Job]) -> None:
    """Refuses if they were trained on other data than there is now, and warns of other code."""
    from domainbed_icrm.jobs.provenance import origin_of
    from domainbed_icrm.jobs.same_job import rebuilt, refuse_other_data, warn_of_other_code

    # A job of an earlier release may have read the same data in another way.
    by_fingerprint = {training.original.fingerprint: training}
    for job in alike:
        record = job.folder.last_record()
        began = record.get(records.KEY, {}).get("fingerprint", training.original.fingerprint)
        if began not in by_fingerprint:
            by_fingerprint[began] = rebuilt(job.args.experiment(), job.folder) or training
        same_seed = own_data and job is built and by_fingerprint[began] is training
        data = by_fingerprint[began].original
        refuse_other_data(job.folder, record, data, "Choose another --output_dir.", same_seed)
    warn_of_other_code(built.folder, built.folder.last_record(), origin_of(training))


def _built(
    jobs: Sequence[Job], needed: set[tuple[str, ...]]
) -> Iterator[tuple[Job, "Training", bool]]:
    """Each job that builds, and whether its dataset was loaded for it rather than reused."""
    import torch

    from domainbed_icrm.jobs.same_job import rebuilt
    from domainbed_icrm.train.experiment import set_up
    from domainbed_icrm.train.training import Training

    loaded, data, cpu = ("", ""), None, torch.device("cpu")
    for job in sorted(jobs, key=_data_of):
        own_data = _data_of(job) != loaded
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
            loaded, data = _data_of(job), training.original
            yield job, training, own_data


def _data_of(job: Job) -> tuple[str, str]:
    return job.kind[0], job.kind[2]


def _undeclared(job: Job) -> dict[str, str]:
    """What can be said of a job without building it."""
    args = job.args
    own = hparams.values(args.algorithm, args.dataset)
    plugins = plugin_specs().keys() & hparams.parse(args.hparams).keys()
    return dict.fromkeys(plugins - own.keys(), "it belongs to another method or dataset")


EQUALISE = """--hparams '{"examples_per_step": N}' gives all the same"""
_TITLES = {
    "steps": "steps",
    "backbone": "backbone",
    "frozen_bn": "frozen BatchNorm",
    "frozen_backbone": "frozen backbone",
    "augmentation": "augmentation",
}
MAX_LABELS = 3


def budget_differences(budgets: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Each as the end of "The rows differ ...". A key that a budget lacks is not known."""
    # A method that is fitted at once has no budget to compare.
    budgets = {label: own for label, own in budgets.items() if not own.get("at_once")}
    sizes = _by_value(budgets, "examples_per_step")
    if len(sizes) > 1:
        ratio, found = max(sizes) / min(sizes), _listed(dict(sorted(sizes.items())))
        if ratio > FAIR_RATIO:
            yield f"in examples per step, by a factor of {ratio:.3g}: {found}. {EQUALISE}."
        else:
            yield f"slightly in the total size of a batch: {found}."
    for key, title in _TITLES.items():
        if len(groups := _by_value(budgets, key)) > 1:
            yield f"in {title}: {_listed(groups)}."


def _by_value(budgets: Mapping[str, Mapping[str, Any]], key: str) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for label, budget in budgets.items():
        if budget.get(key) is not None:
            groups[budget[key]].append(label)
    return groups


def _listed(groups: Mapping[Any, list[str]]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return value if isinstance(value, str) else f"{value:.10g}"

    return ", ".join(f"{shown(v)} ({listing(labels, MAX_LABELS)})" for v, labels in groups.items())
