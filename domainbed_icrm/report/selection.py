"""The rules that choose a checkpoint and a draw of the hyperparameters."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from domainbed_icrm.report.runs import Checkpoint, Run

#: Each rule's name on the command line, and in a heading.
RULES = {
    "validation": "validation environments",
    "training-domain": "training-domain validation set",
    "leave-one-out": "leave-one-domain-out cross-validation",
    "oracle": "test-domain validation set (oracle)",
    "last": "last checkpoint",
}


class Choice(NamedTuple):
    run: Run
    checkpoint: Checkpoint
    #: What the draws compete on; None if nothing was held out.
    score: float | None


def choose(rule: str, runs: Sequence[Run], pairs: Sequence[Run] = ()) -> Choice | None:
    """The winner among the draws of one trial. `pairs` are its leave-one-out runs.

    Ties go as in DomainBed: to the earliest step, and to the draw with the highest `hparams_seed`.
    """
    choices = []
    for run in sorted(runs, key=lambda run: -run.draw):
        if run.checkpoints and (choice := _choose_checkpoint(rule, run, pairs)):
            choices.append(choice)
    return choices[0] if len(choices) == 1 else _first_best(choices)


def _choose_checkpoint(rule: str, run: Run, pairs: Sequence[Run]) -> Choice | None:
    last = run.checkpoints[-1]
    if rule == "leave-one-out":
        return _leave_one_out(run, [pair for pair in pairs if pair.draw == run.draw])
    if rule == "oracle":
        return None if last.oracle is None else Choice(run, last, last.oracle)
    if rule == "last":
        return Choice(run, last, last.criterion)
    is_default = rule == "validation" or "val" not in run.roles
    return _first_best(
        Choice(run, c, c.criterion if is_default else c.iid) for c in run.checkpoints
    )


def _first_best(choices: Iterable[Choice]) -> Choice | None:
    scored = [choice for choice in choices if choice.score is not None]
    return max(scored, key=lambda choice: choice.score or 0.0, default=None)


def _leave_one_out(run: Run, pairs: Sequence[Run]) -> Choice | None:
    """Score each step by the runs that also left out one training environment, on that one."""
    by_step: dict[int, list[float]] = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: sum(pair.test_envs)):  # DomainBed's order.
        left_out = 1 - pair.test_envs.index(run.test_envs[0])
        size = pair.sizes.index(pair.largest_size)
        for checkpoint in pair.checkpoints:
            by_step[checkpoint.step].append(checkpoint.accuracy[left_out, size])
    count = len(run.roles) - 1
    return _first_best(
        Choice(run, checkpoint, float(np.mean(by_step[checkpoint.step])))
        for checkpoint in run.checkpoints
        if count and len(by_step[checkpoint.step]) == count
    )
