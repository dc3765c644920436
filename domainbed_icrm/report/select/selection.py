"""The rules that choose a checkpoint and a hyperparameter draw.

Ties go as in DomainBed: to the earliest step, and to the draw with the highest `hparams_seed`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from domainbed_icrm.report.read.runs import Checkpoint, Run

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


def pick_checkpoint(run: Run, rule: str) -> Checkpoint | None:
    """The checkpoint that `rule` takes from one run, if it needs no other run to tell."""
    choice = _within_run(run, rule)
    return choice.checkpoint if choice else None


def _within_run(run: Run, rule: str) -> Choice | None:
    if not run.checkpoints:
        return None
    last = run.checkpoints[-1]
    if rule == "oracle" and last.oracle is None:
        return None
    if rule in ("last", "oracle"):
        return Choice(run, last, last.oracle if rule == "oracle" else _merit(last))
    is_default = rule == "validation" or not (run.data and "val" in run.data.roles)
    scores = [_merit(c) if is_default else c.iid for c in run.checkpoints]
    return _first_best([Choice(run, c, s) for c, s in zip(run.checkpoints, scores, strict=True)])


def _merit(checkpoint: Checkpoint) -> float | None:
    return checkpoint.score if checkpoint.merit is None else checkpoint.merit


def _first_best(choices: Sequence[Choice]) -> Choice | None:
    scored = [choice for choice in choices if choice.score is not None]
    return max(scored, key=lambda choice: choice.score or 0.0, default=None)


def _leave_one_out(run: Run, pairs: Sequence[Run]) -> Choice | None:
    """Score each step by the runs that also left out one training environment, on that one."""
    if not run.data:
        return None
    by_step: dict[int, dict[int, float]] = defaultdict(dict)
    for pair in pairs:
        position = 1 - pair.test_envs.index(run.test_envs[0])
        left_out, size = pair.test_envs[position], pair.sizes.index(pair.largest_size)
        for checkpoint in pair.checkpoints:
            by_step[checkpoint.step][left_out] = checkpoint.accuracy[position, size]
    count = len(run.data.environments) - 1
    return _first_best(
        [
            Choice(run, checkpoint, float(np.sum([scores[i] for i in sorted(scores)])) / count)
            for checkpoint in run.checkpoints
            if count and len(scores := by_step[checkpoint.step]) == count
        ]
    )


def choose(rule: str, runs: Sequence[Run], pairs: Sequence[Run] = ()) -> Choice | None:
    """The winner among the draws of one trial. `pairs` are its leave-one-out runs."""
    pairs_by_draw = defaultdict(list)
    for pair in pairs:
        pairs_by_draw[pair.draw].append(pair)
    found = [
        _leave_one_out(run, pairs_by_draw[run.draw])
        if rule == "leave-one-out"
        else _within_run(run, rule)
        for run in sorted(runs, key=lambda run: -run.draw)
    ]
    choices = [choice for choice in found if choice]
    return choices[0] if len(choices) == 1 else _first_best(choices)
