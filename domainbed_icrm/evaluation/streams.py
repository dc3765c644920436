"""Scenarios in which a method meets batch after batch, and keeps its state between them."""

from collections.abc import Iterator, Sequence

import numpy as np

from domainbed_icrm.evaluation.scenario import MAX_BLOCK, Block, Scenario, Scene, Stage
from domainbed_icrm.evaluation.scenarios import ALPHA
from domainbed_icrm.seeding import seed_hash
from domainbed_icrm.settings import BOOLEAN, Rule, Setting, Settings

MIN_CHUNK, MAX_REDRAWS = 10, 100


class OnlineSettings(Settings):
    alpha = Setting[float | None](
        None,
        Rule(
            f"0, or {ALPHA.expected}",
            lambda v: v is None or (type(v) is not bool and v == 0) or ALPHA.accepts(v),
        ),
    )


class Online(Scenario):
    """Each environment is a stream of its own, in batches of the context size."""

    settings = OnlineSettings()
    queries_meet = True

    def plan(self, stage: Stage, sizes: Sequence[int]) -> Iterator[Block]:
        streams = self.streams(stage)
        for column, size in enumerate(sizes):
            for segments in streams:
                before, total, width = 0, sum(map(len, segments)), size or MAX_BLOCK
                for rows in (s[i : i + width] for s in segments for i in range(0, len(s), width)):
                    context, place = (rows, (before, total)) if size else (rows[:0], None)
                    yield Block(
                        rows, context, [(column, len(context))], together=size > 0, place=place
                    )
                    before += len(rows)

    def streams(self, stage: Stage) -> list[list[np.ndarray]]:
        """Each is a list of segments. No batch spans two."""
        return [[self.segment(scene)] for scene in stage.scenes()]

    def segment(self, scene: Scene) -> np.ndarray:
        if scene.ordered and self.settings.alpha is None:
            return scene.rows
        return self.arranged(scene.rows, scene.labels, scene.rng)

    def arranged(
        self, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        rows, alpha = rng.permutation(rows), self.settings.alpha
        return rows if alpha is None else rows[in_runs(labels[rows], alpha, rng)]


class ContinualSettings(OnlineSettings):
    shuffle = Setting(False, BOOLEAN)


class Continual(Online):
    """One stream through all environments."""

    settings = ContinualSettings()

    def streams(self, stage: Stage) -> list[list[np.ndarray]]:
        if not self.settings.shuffle:
            return [[self.segment(scene) for scene in stage.scenes()]]
        rng = np.random.default_rng(
            seed_hash(stage.trial_seed, *(s.env.name for s in stage.scored))
        )
        return [[self.arranged(np.arange(stage.starts[len(stage.scored)]), stage.labels, rng)]]


def in_runs(labels: np.ndarray, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """An order with runs of one class, which a smaller `alpha` makes longer; 0 sorts by class."""
    if not alpha:
        return np.argsort(labels, kind="stable")
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    # A chunk for each class, unless the chunks could then hardly all get their least.
    count = max(1, min(len(members), len(labels) // (2 * MIN_CHUNK)))
    for _ in range(MAX_REDRAWS):
        chunks: list[list[np.ndarray]] = [[] for _ in range(count)]
        held = np.zeros(count, int)
        for rows in members:
            shares, has_room = np.zeros(count), held < len(labels) / count
            shares[has_room] = rng.dirichlet(np.full(has_room.sum(), alpha))
            cuts = (shares.cumsum() * len(rows) + 1e-9).astype(int)[:-1]
            for number, part in enumerate(np.split(rows, cuts)):
                chunks[number].append(part)
                held[number] += len(part)
        if held.min() >= min(MIN_CHUNK, len(labels)):
            break
    return np.concatenate([chunk[i] for chunk in chunks for i in rng.permutation(len(chunk))])
