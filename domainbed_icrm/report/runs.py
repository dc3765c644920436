"""A job's records, cut down to what tables and figures read."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from domainbed_icrm.core import records
from domainbed_icrm.core.records import Origin, Record
from domainbed_icrm.jobs.folder import State

#: The metric that every record has. For regression it holds minus the RMSE.
ACCURACY = "accuracy"
#: The sums that figures draw, each with its number of rows.
CURVES = {"calibration": 3, "along_stream": 2}
_OF_A_CHECKPOINT = {"context_acc", "official", "metrics", "pooled", *CURVES}


class Data(NamedTuple):
    """What a run was scored on. Runs share a table only if all of it agrees."""

    #: Empty for a job without records.
    environments: tuple[str, ...] = ()
    #: Empty where `--test_envs` chooses the roles.
    roles: tuple[str, ...] = ()
    variant: str | None = None
    fingerprint: str | None = None
    regresses: bool = False


@dataclass(slots=True)
class Checkpoint:
    step: int
    loss: float | None
    #: Mean accuracy on the data that the default rule reads; None if nothing was held out.
    validation: float | None
    #: What that rule maximises: `validation`, unless the job chose by another metric.
    criterion: float | None
    #: Mean accuracy on the held-out parts of the training environments.
    iid: float | None
    #: Mean accuracy on the test environments' `out` splits; None if one is too small to have it.
    oracle: float | None
    #: [test environment, context size]
    accuracy: np.ndarray
    #: Further arrays, by their place in the record, such as ("metrics", "ece").
    arrays: dict[tuple[str, str], np.ndarray]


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
    data: Data = field(default_factory=Data)
    #: Each environment's role in this run.
    roles: tuple[str, ...] = ()
    #: In order of step, one for each.
    checkpoints: list[Checkpoint] = field(default_factory=list)
    #: For a re-scoring: the training run.
    trained: "Run | None" = None
    #: Re-scorings of the same method, which only add context sizes.
    more_sizes: "list[Run]" = field(default_factory=list)
    #: The fork's own arguments that are needed to tell this run from another.
    fork_args: tuple[str, ...] = ()
    #: What ran. There are several if code or libraries changed before a resume.
    origins: list[Origin] = field(default_factory=list)
    #: The commit and code under which it is pooled, where they replace what it recorded.
    version: dict[str, str] = field(default_factory=dict)

    @property
    def test_envs(self) -> list[int]:
        return self.args["test_envs"]

    @property
    def trial(self) -> int:
        return self.args["trial_seed"]

    @property
    def draw(self) -> int:
        return self.args["hparams_seed"]

    @property
    def sizes(self) -> list[int]:
        return self.details.get("context_sizes", [0])

    @property
    def evaluation(self) -> dict[str, Any]:
        return self.details.get("evaluation", {})

    @property
    def search(self) -> dict[str, Any]:
        """The search of an adapter's settings, by `evaluate` or at the end of the job."""
        return (self.evaluation or self.details).get("search", {})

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
    value = float(number)
    return int(value) if value.is_integer() else value


def run_of(record: Record, folder: Path, state: State, cause: str | None) -> Run:
    """The run that `record` belongs to, as yet without checkpoints.

    Here and in `checkpoint_of`, values that do not fit each other raise a built-in error.
    """
    chosen_hparams(record["args"])
    run = Run(folder, record["args"], state, cause, record["hparams"])
    if records.KEY in record:
        run.details = {k: v for k, v in record[records.KEY].items() if k not in _OF_A_CHECKPOINT}
        run.details.pop("origin", None)
        # A sweep repeats the names in thousands of jobs.
        names = tuple(map(sys.intern, run.details.pop("environments")))
        run.roles = tuple(map(sys.intern, run.details.pop("roles")))
        run.data = Data(
            names,
            run.roles if run.details["fixed_split"] else (),
            run.details["variant"],
            run.details["fingerprint"],
            run.details.get("task") == "regression",
        )
    else:
        run.roles = _host_roles(record)
        names = tuple(f"env{i}" for i in range(len(run.roles)))
        run.data = Data(names, run.roles if "val" in run.roles else ())
    _check(run)
    return run


def _host_roles(record: Record) -> tuple[str, ...]:
    """OoD-Bench's `--val_envs` adds validation environments to DomainBed's test environments."""
    roles: list[str] = []
    while f"env{len(roles)}_out_acc" in record:
        roles.append("train")
    for role in ("test", "val"):
        for env in record["args"].get(f"{role}_envs") or []:
            roles[env] = role
    return tuple(roles)


def _check(run: Run) -> None:
    """What the schema's types cannot say."""
    count = len(run.data.environments)
    tests = [i for i, role in enumerate(run.roles) if role == "test"]
    if not tests or sorted(run.test_envs) != tests or len(run.roles) != count:
        raise ValueError("the roles do not fit the test environments")
    if not 0 < run.details.get("budget", {}).get("examples_per_step", 1) < math.inf:
        raise ValueError("no number of examples")
    for first, second, n_examples in (run.details.get("overlap") or {}).get("pairs", []):
        if min(first, second, n_examples) < 0 or max(first, second) >= count:
            raise ValueError("no such pair of environments")


@lru_cache
def _accuracy_keys(roles: tuple[str, ...], role: str, part: str) -> list[str]:
    return [f"env{i}_{part}_acc" for i, own in enumerate(roles) if own == role]


def checkpoint_of(record: Record, run: Run, kept: Sequence[str]) -> Checkpoint:
    """With the metrics and curves named in `kept`. All would take too much memory."""

    def mean(role: str, part: str) -> float | None:
        return records.mean_accuracy(record, _accuracy_keys(run.roles, role, part))

    def by_env(values: dict[str, list[float]]) -> np.ndarray:
        rows = [values[str(env)] for env in run.test_envs]
        return np.array(rows, float).reshape(len(rows), len(run.sizes))

    details = record.get(records.KEY, {})
    # Under OoD-Bench's `--val_envs` every environment is used whole, and scored as `out`.
    is_whole = not details and "val" in run.roles
    part = "out" if is_whole else "in"
    iid = None if is_whole else mean("train", "out")
    validation = mean("val", part) if "val" in run.roles else iid
    has_oracle = all(key in record for key in _accuracy_keys(run.roles, "test", "out"))
    oracle = mean("test", "out") if has_oracle else None
    if details:
        accuracy = by_env(details["context_acc"])
    else:
        accuracy = by_env({str(env): [record[f"env{env}_{part}_acc"]] for env in run.test_envs})
    low, high = (-sys.float_info.max, 0) if run.data.regresses else (0, 1)
    for value in (accuracy.min(), accuracy.max(), validation, iid, oracle):
        if value is not None and not low <= value <= high:
            raise ValueError("an accuracy is not a fraction")

    arrays = {}
    for name in details.get("metrics", {}).keys() & kept:
        arrays["metrics", name] = by_env(details["metrics"][name])
    for name in details.get("pooled", {}).keys() & kept:
        arrays["pooled", name] = np.array(details["pooled"][name], float).reshape(len(run.sizes))
    for name, values in details.get("official", {}).items():
        arrays["official", name] = np.array(values, float).reshape(len(run.sizes))
    for name in details.keys() & CURVES & set(kept):
        arrays["curves", name] = np.array(details[name], np.float32).reshape(CURVES[name], -1)

    loss = record["loss"] if isinstance(record.get("loss"), float) else None
    criterion = records.signed_value(details["selection"]) if "selection" in details else validation
    return Checkpoint(record["step"], loss, validation, criterion, iid, oracle, accuracy, arrays)
