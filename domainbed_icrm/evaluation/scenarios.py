"""The built-in scenarios. docs/protocol.md has their rules in full."""

from collections.abc import Iterator, Sequence

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError
from domainbed_icrm.evaluation.scenario import MAX_BLOCK, Block, Scenario, Scene
from domainbed_icrm.settings import MAX_CONTEXT


def at_random(scene: Scene, rows: np.ndarray) -> np.ndarray:
    """Always the longest draw allowed, so that a smaller context is a prefix of any larger."""
    return rows[scene.rng.choice(len(rows), min(len(rows), MAX_CONTEXT), replace=False)]


class IID(Scenario):
    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        return at_random(scene, outside)


class Other(Scenario):
    """Half-way round the environments, since neighbours in the list are often alike."""

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        others = scene.others()
        return at_random(scene, others[(len(others) - 1) // 2])


class Natural(Scenario):
    """The examples just before the query; the first few have fewer."""

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        rows = scene.rows if scene.ordered else _as_stored(scene)
        for place in range(len(rows)):
            for column, size in enumerate(sizes):
                context = rows[max(0, place - size) : place]
                columns = [(column, len(context))]
                yield Block(rows[place : place + 1], context, columns, len(context) < size)


def _as_stored(scene: Scene) -> np.ndarray:
    split = scene.stage.splits[scene.number]
    rows = scene.rows[np.argsort(split.indices)]
    labels = scene.labels[rows]
    n_classes, n_runs = len(np.unique(labels)), 1 + np.count_nonzero(np.diff(labels))
    if 1 < n_classes == n_runs <= len(rows) / 5:
        raise UserError(
            f"The scenario natural needs data with an order. The environment {split.env.name} has "
            "none, and is stored class by class, so its contexts would give the labels away."
        )
    notices.warn("The data states no order, so the scenario natural follows the stored one.")
    return rows


class Usual(IID):
    """What a job uses: natural where the data has an order, and otherwise iid."""

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        return Natural().blocks(scene, sizes) if scene.ordered else super().blocks(scene, sizes)


class InBatches(Scenario):
    """As test-time methods were published: k queries at a time are their own context."""

    queries_meet = True

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        order = scene.rows if scene.ordered else scene.rng.permutation(scene.rows)
        for column, size in enumerate(sizes):
            width = size or MAX_BLOCK
            for rows in np.split(order, range(width, len(order), width)):
                context = rows if size else rows[:0]
                columns = [(column, len(context))]
                yield Block(rows, context, columns, len(order) < size, together=size > 0)
