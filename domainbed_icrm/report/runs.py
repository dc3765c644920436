"""A job's records, cut down to what tables read, and the rules that choose among them."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from domainbed_icrm.core import records
from domainbed_icrm.core.records import Origin, Record
from domainbed_icrm.jobs.folder import State


class Data(NamedTuple):
    """What a run was scored on. Runs share a table only if all of it agrees."""

    variant: str | None
    fingerprint: str | None
    environments: tuple[str, ...]
    #: Empty where `--test_envs` chooses the roles.
    roles: tuple[str, ...]
    regresses: bool = False


@dataclass(slots=True)
class Checkpoint:
    step: int
    #: What the dataset's default rule maximises; None if nothing was held out.
    score: float | None
    #: Mean accuracy on the held-out parts of the training environments.
    iid: float | None
    #: Mean accuracy on the test environments' `out` splits. Only the oracle reads it. None if
    #: one is too small to have that split.
    oracle: float | None
    #: [test environment, context size]
    accuracy: np.ndarray
    official: dict[str, list[float]]
    loss: float | None
    #: The metrics that were asked for: name -> [test environment, context size], or NaN.
    metrics: dict[str, np.ndarray] | None = None
    #: The metrics that are also taken over all test examples at once: name -> at each size.
    pooled: dict[str, np.ndarray] | None = None
    #: What the default rule maximises in place of `score`, if the job chose by another metric.
    selection_value: float | None = None
    #: As in the record; only for the report.
    calibration: np.ndarray | None = None
    along_stream: np.ndarray | None = None


@dataclass(slots=True, eq=False)
class Run:
    """One training run, or one re-scoring of one of its checkpoints."""

    folder: Path
    args: dict[str, Any]
    state: State
    cause: str | None = None
    hparams: dict[str, Any] = field(default_factory=dict)
    #: The record's `icrm` part without its per-environment lists. Empty for the host's records.
    details: dict[str, Any] = field(default_factory=dict)
    #: None for a job without records.
    data: Data | None = None
    sizes: tuple[int, ...] = (0,)
    #: In order of step, one for each.
    checkpoints: list[Checkpoint] = field(default_factory=list)
    #: For a re-scoring: the training run.
    trained: "Run | None" = None
    #: Re-scorings of the same method, which only add context sizes.
    more_sizes: "list[Run]" = field(default_factory=list)
    #: The fork's own arguments that are needed to tell this run from another.
    telling_args: tuple[str, ...] = ()
    #: What ran. There are several if code or libraries changed before a resume.
    origins: list[Origin] = field(default_factory=list)
    #: The commit and code under which it is pooled, where they replace what it recorded.
    version: dict[str, str] = field(default_factory=dict)

    @property
    def test_envs(self) -> list[int]:
        return list(self.args["test_envs"])

    @property
    def trial(self) -> int:
        return int(self.args["trial_seed"])

    @property
    def draw(self) -> int:
        return int(self.args["hparams_seed"])

    @property
    def evaluation(self) -> dict[str, Any]:
        return dict(self.details.get("evaluation", {}))

    @property
    def search(self) -> dict[str, Any]:
        """The search of an adapter's settings, by `evaluate` or at the end of the job."""
        return dict(self.details.get("evaluation", self.details).get("search", {}))

    @property
    def largest_size(self) -> int:
        """The context size of the validation and IID accuracies."""
        if self.trained and not self.trained.details:  # The host's job names no size.
            return int(max(self.hparams.get("context_sizes", self.sizes)))
        return max((self.trained or self).sizes)


def chosen_hparams(args: dict[str, Any]) -> dict[str, Any]:
    """`--hparams`, parsed so that 1 and 1.0 are one value."""
    return dict(json.loads(args.get("hparams") or "{}", parse_float=plain_number))


def plain_number(number: str | float) -> float:
    return int(value) if (value := float(number)).is_integer() else value


def check_args(args: dict[str, Any]) -> None:
    msgspec.convert(args, records.Args)
    chosen_hparams(args)


def run_of(record: Record, folder: Path, state: State, cause: str | None) -> Run:
    """The run that `record` belongs to, as yet without checkpoints."""
    check_args(record["args"])
    run = Run(folder, record["args"], state, cause, dict(record["hparams"]))
    if records.KEY not in record:
        count = 0
        while f"env{count}_out_acc" in record:
            count += 1
        run.data = Data(None, None, tuple(f"env{i}" for i in range(count)), _roles(run, count))
        return run
    details = dict(record[records.KEY])
    names, roles = tuple(details.pop("environments")), tuple(details.pop("roles"))
    fixed_roles = roles if details["fixed_split"] else ()
    regresses = details.get("task") == "regression"
    run.data = Data(details["variant"], details["fingerprint"], names, fixed_roles, regresses)
    if len(names) != len(roles) or sorted(run.test_envs) != _with_role(roles, "test"):
        raise ValueError("the roles do not fit the test environments")
    run.sizes = tuple(details["context_sizes"])
    details["repeated_context"] = bool(details["repeated_context"])
    if not details.get("uses_context"):
        # Early records give the sweep's `eval_form` to every method.
        details["form"] = "protocol"
    details.pop("origin", None)
    _check_ranges(details, len(names))
    del details["context_acc"], details["official"]
    for large in ("metrics", "calibration", "along_stream", "pooled"):
        details.pop(large, None)
    run.details = details
    return run


def _check_ranges(details: dict[str, Any], n_environments: int) -> None:
    """What the schema's types cannot say."""
    if not 0 < details.get("budget", {}).get("examples_per_step", 1) < math.inf:
        raise ValueError("no number of examples")
    pairs = (details.get("overlap") or {}).get("pairs", [])
    if not all(
        len(pair) == 3 and 0 <= min(pair) <= max(pair[:2]) < n_environments for pair in pairs
    ):
        raise ValueError("no such pair of environments")


def _roles(run: Run, count: int) -> tuple[str, ...]:
    """OoD-Bench's `--val_envs` fixes the roles, and uses every environment whole."""
    val = run.args.get("val_envs") or []
    if not set(val) <= set(range(count)).difference(run.test_envs):
        raise ValueError("no such validation environment")
    roles = dict.fromkeys(val, "val") | dict.fromkeys(run.test_envs, "test")
    return tuple(roles.get(i, "train") for i in range(count)) if val else ()


def _with_role(roles: tuple[str, ...], role: str) -> list[int]:
    return [i for i, its_role in enumerate(roles) if its_role == role]


class CheckpointReader:
    """Reads the checkpoints of one run. A record that does not fit it raises a built-in error."""

    def __init__(self, run: Run, metrics: Sequence[str] = (), curves: bool = False) -> None:
        assert run.data
        self.run, self.metrics, self.curves = run, metrics, curves
        self.fixed = bool(run.data.roles)
        self.tests = run.test_envs
        if not self.tests or not all(0 <= i < len(run.data.environments) for i in self.tests):
            raise ValueError("no such test environment")
        others = sorted(set(range(len(run.data.environments))).difference(self.tests))
        training = _with_role(run.data.roles, "train") if self.fixed else others
        self.held_out_keys = [f"env{i}_out_acc" for i in training]
        self.selection_keys = records.selection_keys(run.data.roles)
        self.test_part = "in"
        if self.fixed and not run.details:  # A training environment's `out` is trained on.
            self.selection_keys = [f"env{i}_out_acc" for i in _with_role(run.data.roles, "val")]
            self.held_out_keys, self.test_part = [], "out"
        self.test_keys = [str(i) for i in self.tests]
        self.oracle_keys = [f"env{i}_out_acc" for i in self.tests]

    def __call__(self, record: Record) -> Checkpoint:
        details = record.get(records.KEY)
        if details:
            rows = [details["context_acc"][key] for key in self.test_keys]
        else:
            rows = [[record[f"env{i}_{self.test_part}_acc"]] for i in self.tests]
        accuracy = np.array(rows, dtype=float).reshape(len(self.tests), len(self.run.sizes))
        iid = records.mean_accuracy(record, self.held_out_keys)
        score = records.mean_accuracy(record, self.selection_keys) if self.fixed else iid
        seen = [record[key] for key in self.oracle_keys if not details or key in record]
        oracle = sum(seen) / len(seen) if len(seen) == len(self.tests) else None
        low, high = (
            (-sys.float_info.max, 0) if self.run.data and self.run.data.regresses else (0, 1)
        )
        if not all(
            low <= a <= high
            for a in (accuracy.min(), accuracy.max(), oracle or 0, iid or 0, score or 0)
        ):
            raise ValueError("an accuracy is not a fraction")
        official = {
            name: [float(value) for value, _ in zip(values, self.run.sizes, strict=True)]
            for name, values in (details["official"] if details else {}).items()
        }
        loss = record.get("loss")
        loss = loss if isinstance(loss, float) else None
        held = details.get("metrics", {}) if details else {}
        metrics = {
            name: np.array([held[name][key] for key in self.test_keys], float).reshape(
                accuracy.shape
            )
            for name in self.metrics
            if name in held
        }
        step = int(record["step"])
        found = Checkpoint(step, score, iid, oracle, accuracy, official, loss, metrics or None)
        if details and (names := details.get("pooled", {}).keys() & self.metrics):
            shape = accuracy.shape[1]
            found.pooled = {n: np.array(details["pooled"][n], float).reshape(shape) for n in names}
        if details and "selection" in details:
            found.selection_value = records.signed_value(details["selection"])
        for name, n_rows in (
            (("calibration", 3), ("along_stream", 2)) if self.curves and details else ()
        ):
            if details and name in details:
                setattr(found, name, np.array(details[name], np.float32).reshape(n_rows, -1))
        return found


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
        return Choice(run, last, last.oracle if rule == "oracle" else _selection_value(last))
    is_default = rule == "validation" or not (run.data and "val" in run.data.roles)
    scores = [_selection_value(c) if is_default else c.iid for c in run.checkpoints]
    return _first_best([Choice(run, c, s) for c, s in zip(run.checkpoints, scores, strict=True)])


def _selection_value(checkpoint: Checkpoint) -> float | None:
    return checkpoint.score if checkpoint.selection_value is None else checkpoint.selection_value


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
    """The winner among the draws of one trial. `pairs` are its leave-one-out runs.

    Ties go as in DomainBed: to the earliest step, and to the draw with the highest `hparams_seed`.
    """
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
