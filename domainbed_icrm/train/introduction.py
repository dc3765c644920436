"""What a job says before its first step."""

import json

import torch

from domainbed_icrm import notices, records
from domainbed_icrm.catalogue import hparams, registry
from domainbed_icrm.catalogue.hparam_owners import for_checkout
from domainbed_icrm.data import leaks
from domainbed_icrm.train import budget, unused
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.job_data import JobData
from domainbed_icrm.train.training import Training
from domainbed_icrm.version import __version__

#: A method that takes every environment at each step is told how not to, from this many on.
MANY_ENVIRONMENTS = 10


def introduce(training: Training, asked: JobArgs, in_sweep: bool) -> None:
    args, data, host = training.args, training.source, registry.host()
    counts = ", ".join(f"{len(data.indices(role))} {role}" for role in ("train", "val", "test"))
    print(f"{args.algorithm} on {args.dataset} ({counts} environments; data {data.fingerprint})")
    checkout = host.commit + " with uncommitted edits" * host.edited if host else "absent"
    print(
        f"domainbed-icrm {__version__}, DomainBed {checkout}, code {training.origin['code']}, "
        f"torch {torch.__version__} on {training.device} x {training.group.size}, "
        f"{torch.get_num_threads()} threads"
    )
    print("hparams:", json.dumps(for_checkout(training.hparams), sort_keys=True))
    print("budget:", budget.summary(training.budget))
    if data.dataset.fixed_split and asked.test_envs not in (None, args.test_envs):
        print(f"note: {args.dataset} fixes its own test environments, so --test_envs is not used.")
    if not data.parts("train", "out"):
        print("note: the training environments are used whole; nothing of them is held out.")
    warn(training, in_sweep)


def warn(training: Training, in_sweep: bool = False) -> None:
    """Of whatever would make its numbers mean something other than was meant."""
    args, n_train = training.args, len(training.source.indices("train"))
    if not training.entry.any_envs and n_train >= MANY_ENVIRONMENTS:
        print(
            f"note: {args.algorithm} gets {training.settings.batch_size} examples from each of all "
            f"{n_train} environments at each step, since a method may take list position for the "
            f"environment. {hparams.ANY_ENVS}"
        )
    _warn_of_leaks(training.source)
    if not in_sweep:  # A sweep knows whether another of its algorithms uses them.
        for name, reason in training.unused.items():
            notices.warn(unused.sentence(name, reason, f"{args.algorithm} on {args.dataset}"))


def _warn_of_leaks(data: JobData) -> None:
    for caveat in data.caveats:
        notices.caveat(caveat)
    if data.overlap and data.overlap["examples"]:
        sentence = records.overlap_sentence(data.overlap, data.dataset.ENVIRONMENTS, data.roles)
        notices.warn(f"{sentence} {leaks.overlap_example(data.overlap, data.originals)}")
    if data.unseen_classes:
        notices.warn(leaks.unseen_warning(data.unseen_classes))
