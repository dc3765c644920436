"""What a scenario is: which queries are scored with which context, as tables of row numbers."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from domainbed_icrm import registry
from domainbed_icrm.core.task import classes_of
from domainbed_icrm.data.environment import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.settings import Hparams, Settings, check_values

MAX_BLOCK = 256


@dataclass(frozen=True)
class Block:
    """Queries that share a context. Both are row numbers of a `Stage`."""

    queries: np.ndarray
    context: np.ndarray
    #: For each of the evaluation's sizes that this block serves: (its column, the prefix to use).
    columns: Sequence[tuple[int, int]]
    #: True if the context is shorter than asked for, or holds repeats.
    short: bool = False
    repeats: bool = False
    #: True if the queries are their own context.
    together: bool = False
    #: For a batch of a stream: how many rows came before it, and how many there are in all.
    #: The method's state is carried on from the block before, unless none came before.
    place: tuple[int, int] | None = None


class Stage:
    """The splits that are scored together, with their rows numbered through from the first.

    `spare` ones are not scored. They give other environments' examples to a lone split.
    The first `n_labels` rows of each context show their labels.
    """

    def __init__(
        self,
        scored: Sequence[Split],
        trial_seed: int = 0,
        spare: Sequence[Split] = (),
        n_labels: int = 0,
    ) -> None:
        self.n_labels = n_labels
        self.scored, self.splits, self.trial_seed = scored, [*scored, *spare], trial_seed
        self.starts = np.cumsum([0, *map(len, self.splits)])
        self.n_scored, self.n_rows = self.starts[len(scored)], self.starts[-1]
        self.labels = np.concatenate([split.labels for split in self.splits])
        #: The labels; for regression, their bins within each split.
        self.classes = np.concatenate([classes_of(split.labels) for split in self.splits])
        self.environments = [split.env for split in self.splits]
        #: Each row's index in its environment.
        self.indices = np.concatenate([split.indices for split in self.splits])

    def scenes(self) -> Iterator[Scene]:
        return (Scene(self, number) for number in range(len(self.scored)))

    def rows(self, number: int) -> np.ndarray:
        return np.arange(self.starts[number], self.starts[number + 1])

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """The number of each row's split."""
        return self.starts.searchsorted(rows, "right") - 1


class Scene:
    """One environment of a stage."""

    def __init__(self, stage: Stage, number: int) -> None:
        self.stage, self.number = stage, number
        split = stage.splits[number]
        self.rows = stage.rows(number)
        #: The labels of every row of the stage. A scenario may read them; the method never does.
        self.labels, self.classes = stage.labels, stage.classes
        self.ordered = split.env.ordered
        #: It depends on the trial and the environment alone, so all methods meet the same draws.
        seed = seed_hash(stage.trial_seed, split.env.name, split.env.role, split.part)
        self.rng = np.random.default_rng(seed)

    def others(self) -> list[np.ndarray]:
        """The rows of each other environment, from the next one round the list."""
        return list(map(self.stage.rows, self.other_numbers().tolist()))

    def other_numbers(self) -> np.ndarray:
        count, total = len(self.stage.scored), len(self.stage.splits)
        if total == 1:
            raise UserError("This scenario needs a second environment, and the data has only one.")
        return (self.number + np.arange(1, count)) % count if count > 1 else np.arange(1, total)


class Scenario:
    """A subclass defines `context`; or `blocks` or `plan`, to choose the queries too."""

    #: Its options, as in `NAME:key=value`.
    settings = Settings()
    #: True if a query may be in the context, its own or a neighbour's. Tables then say so.
    queries_meet: ClassVar[bool] = False
    #: For a subclass whose `__init__` does not call this one.
    hparams: Hparams = {}  # noqa: RUF012
    label = ""

    def __init__(self, options: Hparams | None = None, label: str = "") -> None:
        self.hparams = options or {}
        self.label = label

    def plan(self, stage: Stage, sizes: Sequence[int]) -> Iterator[Block]:
        """Blocks that hold each scored row exactly once for each size."""
        for scene in stage.scenes():
            yield from self.blocks(scene, sizes)

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        order = scene.rng.permutation(scene.rows)
        width = block_size(len(order))
        for start in range(0, len(order), width):
            queries = order[start : start + width]
            outside = np.concatenate([order[:start], order[start + width :]])
            found = np.asarray(self.context(scene, queries, outside), np.int64)
            yield block_of(queries, found, sizes)

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Rows, of which size k takes the first k; too few are repeated.

        `outside` is the rest of the queries' environment.
        """
        raise NotImplementedError


def block_of(queries: np.ndarray, found: np.ndarray, sizes: Sequence[int]) -> Block:
    """Size k takes the first k of `found`; too few are repeated."""
    context = np.resize(found, max(sizes)) if len(found) else found
    columns = [(column, min(size, len(context))) for column, size in enumerate(sizes)]
    repeats = len(set(context.tolist())) < len(context)
    return Block(queries, context, columns, repeats or len(context) < max(sizes), repeats)


def block_size(n: int) -> int:
    """At least two blocks, each leaving enough examples outside it for the usual context sizes.

    It ignores the sizes asked for, so that adding one never changes the result at another.
    """
    outside = min(100, (n - 1) // 25 * 25) or n - 1
    return min(MAX_BLOCK, n - outside, math.ceil(n / 2))


def parse_scenario(text: str) -> Scenario:
    """`NAME[:key=value,...]`. Its label spells out the defaults, so equal ones have one label."""
    name, _, listed = (part.strip() for part in registry.unmarked(text).partition(":"))
    entry = registry.find("scenario", registry.built_in(name) if registry.is_marked(text) else name)
    given: Hparams = {}
    for item in filter(str.strip, listed.split(",")):
        key, _, written = (part.strip() for part in item.partition("="))
        if key in given:
            raise UserError(f"The scenario {entry.name} got {key!r} twice.")
        given[key] = written
        with suppress(ValueError, RecursionError):
            given[key] = json.loads(written)
    return entry.load()(*_completed(entry.name, type(entry.load().settings)(given)))


def as_scenario(given: str | Scenario | type[Scenario]) -> Scenario:
    """From a name with any options, an object, or a class."""
    if isinstance(given, str):
        return parse_scenario(given)
    scenario = given() if isinstance(given, type) and issubclass(given, Scenario) else given
    if not isinstance(scenario, Scenario):
        raise UserError(f"scenario must be a name or a Scenario, not {given!r}.")
    _, label = _completed(type(scenario).__name__, scenario.settings)
    scenario = copy.copy(scenario)
    scenario.label = scenario.label or label
    return scenario


def _completed(name: str, settings: Settings) -> tuple[Hparams, str]:
    """All options, once those that were given are checked; and the label."""
    specs = settings.specs()
    check_values(settings.hparams, specs, f"The scenario {name}")
    options = {key: getattr(settings, key) for key in specs}
    shown = [
        f"{key}={_spelt(value)}"
        for key, value in options.items()
        if value != specs[key].default or (value is not None and value is not False)
    ]
    return options, ":".join(filter(None, [name, ",".join(shown)]))


def _spelt(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)
