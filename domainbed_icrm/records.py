"""The format of a line of `results.jsonl` or `evaluations.jsonl`.

A record is DomainBed's (`step`, `args`, `hparams`, `env{i}_in_acc`, `env{i}_out_acc`, losses) plus
one key, `icrm`, laid out as `Details`. Accuracies are fractions. The host's own records lack it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from typing_extensions import NotRequired

FORMAT = 1
KEY = "icrm"

Record = dict[str, Any]
Role = Literal["train", "val", "test"]


class Evaluation(TypedDict):
    """How `evaluate` scored a finished job again."""

    #: The algorithm that trained the weights. `args.algorithm` names the one that was scored.
    trained_as: str
    #: The rule that chose the checkpoint: "validation", "training-domain" or "last".
    selection: str
    context_from: Literal["same", "other"]
    #: The user's changes to the adaptation settings, such as `tent_lr`.
    overrides: dict[str, Any]


class Details(TypedDict):
    format: int
    version: str
    #: The DomainBed commit, or None without a host.
    host: str | None
    preset: str
    backbone: str
    precision: str
    fingerprint: str
    #: Names data that differs from the published set, such as "generated".
    variant: str | None
    #: True if the dataset fixes the roles; False if `--test_envs` chose them.
    fixed_split: bool
    #: Name and role of environment i. Names are unique within a role.
    environments: list[str]
    roles: list[Role]
    n_steps: int
    context_sizes: list[int]
    #: For each test environment, by its index as text: the accuracy at each context size.
    context_acc: dict[str, list[float]]
    #: The environments whose contexts held repeats, for want of examples.
    repeated_context: list[int]
    uses_context: bool
    uses_labels: bool
    #: "protocol", or "batch" for the published form, in which queries see each other.
    form: str
    #: The benchmark's own test metrics: name -> the value at each context size.
    official: dict[str, list[float]]
    evaluation: NotRequired[Evaluation]


def to_line(record: Record) -> str:
    return json.dumps(record, sort_keys=True) + "\n"


def default_selection(roles: list[Role]) -> str:
    return "validation" if "val" in roles else "training-domain"


def selection_score(record: Mapping[str, Any]) -> float | None:
    """What `default_selection` maximises; None if nothing was held out. Never reads test data."""
    return mean_accuracy(record, selection_keys(record[KEY]["roles"]))


def selection_keys(roles: Sequence[str]) -> list[str]:
    role, part = ("val", "in") if "val" in roles else ("train", "out")
    return [f"env{i}_{part}_acc" for i, its_role in enumerate(roles) if its_role == role]


def mean_accuracy(record: Mapping[str, Any], keys: Sequence[str]) -> float | None:
    """Over those of `keys` that the record has; None if it has none."""
    import numpy as np  # Another order of addition would break ties unlike the host.

    scores = [record[key] for key in keys if key in record]
    return float(np.add.reduce(scores)) / len(scores) if scores else None
