"""Each planned job's memory, without its data or a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tqdm import tqdm

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.encoders import encoder_of, is_frozen_encoder
from domainbed_icrm.jobs.sweep import Job
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.process import starting_up

if TYPE_CHECKING:
    from domainbed_icrm.train.footprint import Footprint


def memory_by_job(jobs: Sequence[Job]) -> list[Footprint | None]:
    """None where the input's shape is unknown, or the algorithm cannot be built without values."""
    alike = defaultdict(list)
    for number, job in enumerate(jobs):
        args = job.train_args
        alike[job.kind, len(args["test_envs"])].append(number)
    found: dict[int, Footprint] = {}
    for numbers in tqdm(alike.values(), "Estimating memory", delay=2, disable=None, leave=False):
        with suppress(Exception), starting_up():  # A fault is for the job to report.
            found |= zip(numbers, _of_draws([jobs[n].args for n in numbers]), strict=True)
    return [found.get(number) for number in range(len(jobs))]


def _of_draws(jobs: Sequence[JobArgs]) -> list[Footprint]:
    """The smallest and the largest batch are run, and the others lie on the line between."""
    from domainbed_icrm.train.budget import size_the_step
    from domainbed_icrm.train.footprint import Footprint, footprint
    from domainbed_icrm.train.trainers import trainer_class

    entry, draws = registry.algorithm(jobs[0].algorithm), {}
    shape, n_train = _outline(jobs[0], jobs[0].resolve_hparams())
    for args in jobs:
        if (seeds := (args.hparams_seed, args.trial_seed)) not in draws:
            draws[seeds] = args.resolve_hparams()
            size_the_step(args, draws[seeds], n_train, trainer_class(entry).n_batches)

    def step_size(hparams: Hparams) -> int:
        return hparams["batch_size"] * min(hparams["envs_per_step"] or n_train, n_train)

    by_size = {step_size(hparams): hparams for hparams in draws.values()}
    low, high = min(by_size), max(by_size)
    ends = {size: footprint(entry, shape, n_train, by_size[size]) for size in {low, high}}
    slope = (ends[high].n_bytes - ends[low].n_bytes) / max(1, high - low)
    sizes = [step_size(draws[args.hparams_seed, args.trial_seed]) for args in jobs]
    return [Footprint(ends[low].n_bytes + slope * (size - low), ends[high].whole) for size in sizes]


def _outline(args: JobArgs, hparams: Hparams) -> tuple[tuple[int, ...], int]:
    """The input's shape, and the number of training environments."""
    entry, n_tests = args.dataset_entry, len(args.test_envs or ())
    shape = entry.input_shape
    if shape is None and "image_size" in hparams:
        shape = (3, hparams["image_size"], hparams["image_size"])
    if encoder_of(hparams):  # It decides the inputs, and only its files know how.
        is_of_texts = "max_tokens" in hparams and not is_frozen_encoder(hparams)
        shape = (hparams["max_tokens"],) if is_of_texts else None
    if shape and entry.n_train_envs:
        return shape, entry.n_train_envs
    if shape and n_tests and (names := getattr(entry.load(), "ENVIRONMENTS", None)):
        return shape, len(names) - n_tests
    if entry.needs_data_dir and entry.fixed_split is not None:  # Loading it might download it.
        raise LookupError(entry.name)
    from domainbed_icrm.train.job_data import reload_data

    data = reload_data(args.to_dict(), hparams)
    return tuple(data.dataset.input_shape), len(data.indices("train"))
