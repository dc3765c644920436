"""The format of a line of `results.jsonl` or `evaluations.jsonl`.

A record is DomainBed's (`step`, `args`, `hparams`, `env{i}_in_acc`, `env{i}_out_acc`, losses) plus
one key, `icrm`, laid out as `Details`. The host's own records lack it. Accuracies are
fractions. For regression the same keys hold minus the RMSE, so that higher is better there too.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from typing_extensions import NotRequired

from domainbed_icrm.errors import UserError

FORMAT = 1
KEY = "icrm"
#: Examples per step that differ by more than this make a comparison unfair.
FAIR_RATIO = 1.25
#: In place of a dataset's name, for data that no command can load.
GIVEN_IN_PYTHON = "Domains"
#: An adapter is reported if this share of its steps changed nothing.
IDLE_SHARE = 0.9
#: The accuracy on the test examples that training and validation do not have.
UNSHARED = "unshared_accuracy"

Record = dict[str, Any]
Role = Literal["train", "val", "test"]
ROLES: tuple[Role, ...] = ("train", "val", "test")
ROLE_SPELLINGS: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "crossval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Rescoring(TypedDict):
    """How `evaluate` scored a finished job again."""

    #: The algorithm that trained the weights. `args.algorithm` names the one that was scored.
    trained_as: str
    #: The rule that chose the checkpoint: "validation", "training-domain" or "last".
    selection: str
    context_from: Literal["same", "other"]
    #: The user's changes to the adaptation settings, such as `tent_lr`.
    overrides: dict[str, Any]
    #: Such as "natural". Absent for the job's own, and for that which `context_from` names.
    scenario: NotRequired[str]
    search: NotRequired["Search"]


class Search(TypedDict):
    """An adapter's settings, tried on validation data. `hparams` has the chosen ones too."""

    grid: dict[str, list[Any]]
    chosen: dict[str, Any]
    #: For each combination, in the order of the grid's product over its sorted names.
    scores: list[float | None]
    #: True if nobody asked for it.
    by_default: NotRequired[bool]


class Selection(TypedDict):
    """What chose the checkpoint, if not accuracy: a metric over all validation examples."""

    metric: str
    value: float
    higher_is_better: bool


class Pilot(TypedDict):
    """What `early_stopping` has found on held-out domains."""

    #: The most steps that the amount of data calls for, and those that the job takes itself.
    planned: int
    steps: int
    #: The outputs are divided by it.
    temperature: float
    #: The calibrated loss after each round of the pilot.
    losses: list[float]


class Cost(TypedDict):
    """Measured on a sample of test queries at `context`, the largest size."""

    context: int
    device: str
    seconds_per_query: float
    #: Examples through the backbone, for each query.
    forward_per_query: float
    backward_per_query: float
    #: The most that tensors took at once, the weights included.
    peak_bytes: int


class Overlap(TypedDict):
    """Test examples whose content is also in a training or validation environment."""

    examples: int
    of: int
    n_pairs: int
    #: The 100 largest, as [that environment, the test environment, the count]. An example is
    #: traced to at most 8 environments.
    pairs: list[list[int]]
    #: One example's two places, as [environment, index].
    example: list[list[int]]


class Budget(TypedDict):
    """What training really consumed, as measured on the built algorithm and its data."""

    examples_per_step: float
    steps: int
    backbone: str
    #: None for a backbone without BatchNorm.
    frozen_bn: bool | None
    frozen_backbone: bool
    augmentation: bool
    #: True if it is fitted on all examples at once, in no steps.
    at_once: NotRequired[bool]


class Origin(TypedDict):
    """What ran. The digests cover the files that define the method and the dataset."""

    #: Digests of the checkout's and other plugins' code and defaults, and of this package's.
    code: str
    own_code: str
    #: True if the checkout had uncommitted changes to its Python files.
    host_edited: bool
    libraries: dict[str, str]


class Details(TypedDict):
    format: int
    version: str
    #: The DomainBed commit, or None without a host.
    host: str | None
    preset: str
    backbone: str
    precision: str
    #: For DomainBed's datasets it covers only names and sizes.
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
    #: For regression it is minus the RMSE, as are the `_acc` keys, so higher is still better.
    context_acc: dict[str, list[float]]
    #: The environments whose contexts held repeats, for want of examples.
    repeated_context: list[int]
    uses_context: bool
    uses_labels: bool
    #: The benchmark's own test metrics: name -> the value at each context size.
    official: dict[str, list[float]]
    evaluation: NotRequired[Rescoring]
    # The earliest records have none of the rest.
    #: Release 0.3 wrote "protocol", or "batch" for what is now the scenario of that name.
    form: NotRequired[str]
    #: "classification" or "regression".
    task: NotRequired[str]
    #: In all splits of all environments.
    n_examples: NotRequired[int]
    #: The environments in which some queries had a shorter context than was asked for.
    short_context: NotRequired[list[int]]
    budget: NotRequired[Budget]
    origin: NotRequired[Origin]
    #: The hub's commit of a pretrained backbone.
    backbone_revision: NotRequired[str | None]
    #: A digest of the labels and of 64 examples in each environment, where `fingerprint` has none.
    content: NotRequired[str | None]
    #: None if the examples' content cannot be got at.
    overlap: NotRequired[Overlap | None]
    #: Those that only the test data has.
    unseen_classes: NotRequired[list[str]]
    #: A digest of the bytes of all image files.
    files: NotRequired[str | None]
    #: What the reader of a table must know, in sentences.
    caveats: NotRequired[list[str]]
    #: Metrics over all test examples at once: name -> the value at each size.
    pooled: NotRequired[dict[str, list[float | None]]]
    #: In the last record of a job that trains to adapt.
    search: NotRequired[Search]
    #: Hyperparameters that the user set, and that have no effect on this job.
    unused_hparams: NotRequired[list[str]]
    #: Beside accuracy: name -> test environment, as text -> the value at each size, or None.
    metrics: NotRequired[dict[str, dict[str, list[float | None]]]]
    #: True if the scenario lets queries see each other.
    queries_meet: NotRequired[bool]
    selection: NotRequired[Selection]
    pilot: NotRequired[Pilot]
    #: In the records of `evaluate --cost`.
    cost: NotRequired[Cost]
    #: An adapter's steps on test data: "batches", and of those "idle" and "reset".
    adaptation: NotRequired[dict[str, int]]
    #: Over all test examples at the largest size. For each bin of confidence: the examples, the
    #: sum of their confidences, and the right ones. For each part of a stream: the first and last.
    calibration: NotRequired[list[list[float]]]
    along_stream: NotRequired[list[list[float]]]


class Args(TypedDict):
    """What is read of DomainBed's arguments."""

    dataset: str
    algorithm: str
    trial_seed: int
    hparams_seed: int
    test_envs: list[int]
    hparams: NotRequired[str | None]


class Schema(TypedDict):
    """A record that does not fit this is skipped, with a warning."""

    args: Args
    hparams: dict[str, Any]
    step: int
    icrm: NotRequired[Details]


def to_line(record: Record) -> str:
    return json.dumps(record, sort_keys=True) + "\n"


def is_of_step(line: str, step: int) -> bool:
    """Without parsing the line, which may be long or damaged. Keys are sorted, so it is late."""
    return re.search(rf'"step": {step}[,}}]', line.rpartition(f'"{KEY}": ')[2]) is not None


def overlap_sentence(
    overlap: Overlap, names: Sequence[str], roles: Sequence[str | None], shown: int = 8
) -> str:
    def place(env: int) -> str:
        return f"{roles[env] or ''} {names[env]}".strip()

    pairs = [f"{n:,} of {place(b)} in {place(a)}" for a, b, n in overlap["pairs"][:shown]]
    if more := overlap["n_pairs"] - len(pairs):
        pairs.append(f"{more:,} more pairs")
    what = "test examples" if any(roles) else "examples"
    where = "the training or validation data" if any(roles) else "another environment"
    return (
        f"Train/test overlap: {overlap['examples']:,} of {overlap['of']:,} {what} are identical "
        f"to one in {where} ({'; '.join(pairs)})."
    )


def shown(details: Mapping[str, Any], score: float) -> float:
    """A record's score as people read it: an accuracy in percent, or an RMSE."""
    return -score if details.get("task") == "regression" else 100 * score


def default_selection(roles: list[Role]) -> str:
    return "validation" if "val" in roles else "training-domain"


def selection_score(record: Mapping[str, Any]) -> float | None:
    """What `default_selection` maximises; None if nothing was held out. Never reads test data."""
    if "selection" in record[KEY]:
        return signed_value(record[KEY]["selection"])
    return mean_accuracy(record, selection_keys(record[KEY]["roles"]))


def signed_value(selection: Selection) -> float:
    return float(selection["value"]) * (1 if selection["higher_is_better"] else -1)


def validation_value(record: Mapping[str, Any]) -> float | None:
    """`selection_score`, with its own sign."""
    chosen_by = record[KEY].get("selection")
    return chosen_by["value"] if chosen_by else selection_score(record)


def idle_sentence(outcomes: Mapping[str, int]) -> str | None:
    """The end of a sentence about an adapter, if nearly all of its steps came to nothing."""
    total, idle, reset = (outcomes.get(name, 0) for name in ("batches", "idle", "reset"))
    if not total or idle + reset < IDLE_SHARE * total:
        return None
    counts = {"kept no example in": idle, "reset itself in": reset}
    causes = [f"{cause} {count:,}" for cause, count in counts.items() if count]
    return (
        f"{' and '.join(causes)} of {total:,} steps, so little but BatchNorm's statistics adapted. "
        "Its thresholds may not suit this model; `evaluate --search` tries others."
    )


def selection_keys(roles: Sequence[str]) -> list[str]:
    role, part = ("val", "in") if "val" in roles else ("train", "out")
    return [f"env{i}_{part}_acc" for i, its_role in enumerate(roles) if its_role == role]


def mean_accuracy(record: Mapping[str, Any], keys: Sequence[str]) -> float | None:
    """Over those of `keys` that the record has; None if it has none."""
    import numpy as np  # Another order of addition would break ties unlike the host.

    scores = [record[key] for key in keys if key in record]
    return float(np.add.reduce(scores)) / len(scores) if scores else None


def check_checkpoint_name(checkpoint: str) -> None:
    if checkpoint not in ("selected", "last"):
        raise UserError(f'The checkpoint must be "selected" or "last", not {checkpoint!r}.')
