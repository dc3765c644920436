"""The built-in scenarios. docs/protocol.md has their rules in full."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.data.loading import in_batches
from domainbed_icrm.errors import UserError
from domainbed_icrm.evaluation.scenario import MAX_BLOCK, Block, Scenario, Scene, Stage, block_of
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.settings import (
    BOOLEAN,
    MAX_CONTEXT,
    SHARE,
    Rule,
    Setting,
    Settings,
    number,
    optional,
)

ALPHA = Rule("a number from 0.001 to 1,000,000", lambda v: number(1e-3).accepts(v) and v <= 1e6)
ALPHA_OR_ZERO = Rule(
    f"0, or {ALPHA.expected}", lambda v: number(0).accepts(v) and (v == 0 or ALPHA.accepts(v))
)


def at_random(scene: Scene, rows: np.ndarray) -> np.ndarray:
    """Always the longest draw allowed, so that a smaller context is a prefix of any larger."""
    return rows[scene.rng.choice(len(rows), min(len(rows), MAX_CONTEXT), replace=False)]


class IID(Scenario):
    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        return at_random(scene, outside)


class Other(Scenario):
    """Half-way round the environments, since neighbours in the list are often alike."""

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        others = scene.other_numbers()
        return at_random(scene, scene.stage.rows(others[(len(others) - 1) // 2]))


class SkewSettings(Settings):
    alpha = Setting(0.1, ALPHA)


class Skewed(Scenario):
    """The context's class shares are drawn from a Dirichlet, anew for each block."""

    settings = SkewSettings()

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        classes = np.unique(scene.classes[outside])
        if not len(classes):
            return outside
        shares = scene.rng.dirichlet(np.full(len(classes), self.settings.alpha))
        return _of_classes(scene, outside, scene.rng.choice(classes, MAX_CONTEXT, p=shares))


class LabelShift(Scenario):
    """Each block of queries is skewed by a Dirichlet, and its context has the block's shares."""

    settings = SkewSettings()

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        rng, order = scene.rng, scene.rng.permutation(scene.rows)
        labels = scene.classes[order]
        members = [order[labels == label] for label in np.unique(labels)]
        totals = np.array([len(rows) for rows in members])
        left = totals.copy()
        width = min(MAX_BLOCK, math.ceil(len(order) / 4))
        while len(present := np.flatnonzero(left)):
            shares = rng.dirichlet(np.full(len(present), self.settings.alpha))
            wanted = rng.multinomial(width, shares)
            # At most half of a class, so that the rest can be its context.
            counts = np.minimum(wanted, np.minimum(left, (totals + 1) // 2)[present])
            taken = zip(present, left[present], counts, strict=True)
            queries = np.concatenate([members[c][end - count : end] for c, end, count in taken])
            left[present] -= counts
            outside = order[~np.isin(order, queries)]
            alike = scene.classes[queries][np.isin(scene.classes[queries], scene.classes[outside])]
            if len(alike):
                found = _of_classes(scene, outside, rng.choice(alike, MAX_CONTEXT))
            else:
                found = at_random(scene, outside)
            yield block_of(queries, found, sizes)


def _of_classes(scene: Scene, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A row of each class in turn. None comes twice before all of its class have come."""
    found, labels = np.empty(len(classes), np.int64), scene.classes[rows]
    for label in np.unique(classes):
        places = np.flatnonzero(classes == label)
        own = at_random(scene, rows[labels == label])
        found[places] = own[np.arange(len(places)) % len(own)]
    return found


class MixSettings(Settings):
    share = Setting(0.5, SHARE)


class Mixed(Scenario):
    """Every prefix of the context has `share` of its rows from the other environments."""

    settings = MixSettings()

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        foreign = np.diff(np.floor(np.arange(MAX_CONTEXT + 1) * self.settings.share + 0.5)) > 0
        own, others = at_random(scene, outside), at_random(scene, np.concatenate(scene.others()))
        if not len(own):
            return others if self.settings.share else own
        return np.where(
            foreign,
            others[(foreign.cumsum() - 1) % len(others)],
            own[((~foreign).cumsum() - 1) % len(own)],
        )


class Natural(Scenario):
    """The examples just before the query; the first few have fewer.

    A domain has its labels only once, for its first rows, which then stay in every context.
    """

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        rows = scene.rows if scene.ordered else _as_stored(scene)
        for place in range(len(rows)):
            for column, size in enumerate(sizes):
                context = rows[max(0, place - size) : place]
                if count := min(scene.stage.n_labels, len(context)):
                    context = np.concatenate([rows[:count], context[count:]])
                columns = [(column, len(context))]
                yield Block(rows[place : place + 1], context, columns, len(context) < size)


def _as_stored(scene: Scene) -> np.ndarray:
    split = scene.stage.splits[scene.number]
    rows = scene.rows[np.argsort(split.indices)]
    labels = scene.classes[rows]
    n_classes, n_runs = len(np.unique(labels)), 1 + np.count_nonzero(np.diff(labels))
    if 1 < n_classes == n_runs <= len(rows) / 5:
        raise UserError(
            f"The scenario natural needs data with an order. The environment {split.env.name} has "
            "none, and is stored class by class, so its contexts would give the labels away."
        )
    notices.caveat("The data states no order, so the scenario natural follows the stored one.")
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
            for rows in in_batches(order, size or MAX_BLOCK):
                context = rows if size else rows[:0]
                columns = [(column, len(context))]
                yield Block(rows, context, columns, len(order) < size, together=size > 0)


MIN_CHUNK, MAX_REDRAWS = 10, 100


class OnlineSettings(Settings):
    alpha = Setting[float | None](None, optional(ALPHA_OR_ZERO))


class Online(Scenario):
    """Each environment is a stream of its own, in batches of the context size."""

    settings = OnlineSettings()
    queries_meet = True

    def plan(self, stage: Stage, sizes: Sequence[int]) -> Iterator[Block]:
        streams = self.streams(stage)
        for column, size in enumerate(sizes):
            for segments in streams:
                before, total = 0, sum(map(len, segments))
                for rows in chain(*(in_batches(own, size or MAX_BLOCK) for own in segments)):
                    if size:
                        columns = [(column, len(rows))]
                        yield Block(rows, rows, columns, together=True, place=(before, total))
                    else:
                        yield Block(rows, rows[:0], [(column, 0)])
                    before += len(rows)

    def streams(self, stage: Stage) -> list[list[np.ndarray]]:
        """Each is a list of segments. No batch spans two."""
        return [[self.segment(scene)] for scene in stage.scenes()]

    def segment(self, scene: Scene) -> np.ndarray:
        if scene.ordered and self.settings.alpha is None:
            return scene.rows
        return self.arranged(scene.rows, scene.classes, scene.rng)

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
        seed = seed_hash(stage.trial_seed, *(split.env.name for split in stage.scored))
        rng = np.random.default_rng(seed)
        return [[self.arranged(np.arange(stage.n_scored), stage.classes, rng)]]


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
            for chunk, part in enumerate(np.split(rows, cuts)):
                chunks[chunk].append(part)
                held[chunk] += len(part)
        if held.min() >= min(MIN_CHUNK, len(labels)):
            break
    return np.concatenate([chunk[i] for chunk in chunks for i in rng.permutation(len(chunk))])
