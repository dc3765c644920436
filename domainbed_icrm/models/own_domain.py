"""Outputs for rows of many domains, where each row's context is drawn from its own."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.core.outliers import LEFT_OUT, OutlierRule
from domainbed_icrm.core.predictor import Predictor, evaluating
from domainbed_icrm.data.contents import row_keys
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.passes import default_width
from domainbed_icrm.evaluation.scenario import Block, Scenario, Scene, Stage, block_size

#: A context holds at most so many labelled rows. They may exceed its usual size.
MAX_LABELS = 500


def predict_by_domain(
    method: Predictor,
    inputs: Tensor,
    labels: np.ndarray,
    domains: Iterable[np.ndarray],
    ranks: np.ndarray | None,
    size: int,
) -> tuple[Tensor, np.ndarray]:
    """The outputs, and for each row the numbers of labels and of rows in its context.

    `labels` has NaN for an unlabeled row, and `domains` each one's rows. Neither the rows' order
    nor the other domains change a domain's outputs.
    """
    rows = (inputs.float() if inputs.is_floating_point() else inputs).cpu().numpy()
    keys = [row_keys(rows.reshape(len(rows), -1)), *([] if ranks is None else [ranks])]
    members = [own[np.lexsort([key[own] for key in keys])] for own in domains]
    places = np.concatenate(members)
    if ranks is not None and method.stateless and method.overrides("answer_among"):
        starts, ends = _windows([ranks[own] for own in members], size)
        found, lengths = _in_windows(method, inputs[places], starts, ends)
        order = places.argsort()
        return found[order], np.stack([np.zeros_like(lengths), lengths], 1)[order]
    environments = [
        ArrayEnvironment("", None, rows[own], labels[own], lambda x: x.to(inputs.dtype))
        for own in members
    ]
    is_known = ~np.isnan(labels[places])
    stage = Stage(list(map(Split.whole, environments)), n_labels=MAX_LABELS * int(is_known.any()))
    scenario = OwnDomain(size, is_known, None if ranks is None else ranks[places])
    queries, outputs, conditions = [], [], []
    for blocks, logits in Evaluator(method).answers(stage, [max(size, stage.n_labels)], scenario):
        for block, padded in zip(blocks, logits[0].float().cpu().numpy(), strict=True):
            context = block.context[: block.columns[0][1]]
            queries.append(block.queries)
            outputs.append(padded[: len(block.queries)])
            conditions += [(is_known[context].sum(), len(context))] * len(block.queries)
    order = places[np.concatenate(queries)].argsort()
    found = torch.from_numpy(np.concatenate(outputs)[order]).to(inputs.device)
    return found, np.array(conditions)[order]


def _windows(ranks_by_domain: list[np.ndarray], size: int) -> tuple[Tensor, Tensor]:
    """Where each row's context starts and ends, with the domains' sorted rows end to end."""
    counts = [len(ranks) for ranks in ranks_by_domain]
    firsts = np.repeat(np.cumsum(counts) - counts, counts)
    n_earlier = np.concatenate([ranks.searchsorted(ranks) for ranks in ranks_by_domain])
    starts = firsts + np.maximum(0, n_earlier - size)
    return torch.from_numpy(starts), torch.from_numpy(firsts + n_earlier)


def _in_windows(
    method: Predictor, inputs: Tensor, starts: Tensor, ends: Tensor
) -> tuple[Tensor, np.ndarray]:
    """The outputs, and the length of each context. Neighbours read their shared rows once."""
    outputs, lengths = [], []
    width = default_width(method.input_shape, torch.device("cpu"))
    with evaluating(method):
        for first in range(0, len(inputs), width):
            own = slice(first, first + width)
            span = torch.arange(int(starts[own][0]), int(ends[own][-1]))
            visible = (starts[own, None] <= span) & (span < ends[own, None])
            rows, visible = inputs[span], visible.to(inputs.device)
            if method.has_outliers and len(rows):
                visible = _without_outliers(method.outlier_rule, rows, visible)
            queries = method.encode(inputs[own])
            outputs.append(method.answer_among(queries, method.encode(rows), visible))
            lengths.append(visible.sum(1))
    return torch.cat(outputs).float(), torch.cat(lengths).cpu().numpy()


def _without_outliers(rule: OutlierRule, rows: Tensor, visible: Tensor) -> Tensor:
    distances = rule.distances(rows)
    if not rule.suspects(distances).any():
        return visible
    limits = rule.limit(distances.where(visible, torch.inf), visible.sum(1))
    is_outlier = visible & (distances > limits)
    if is_outlier.any():
        notices.caveat(LEFT_OUT)
    return visible & ~is_outlier


class OwnDomain(Scenario):
    """Other rows of the query's domain, none twice. With `ranks`, only earlier ones.

    The labelled ones come first. Not even whether a query has a label changes its context.
    """

    def __init__(self, size: int, is_known: np.ndarray, ranks: np.ndarray | None) -> None:
        super().__init__()
        self.size, self.is_known, self.ranks = size, is_known, ranks

    def blocks(self, scene: Scene, sizes: Sequence[int]) -> Iterator[Block]:
        if self.ranks is None:
            return self._at_random(scene)
        return self._in_time(scene.rows, self.ranks[scene.rows])

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        return scene.rng.permutation(outside)

    def _at_random(self, scene: Scene) -> Iterator[Block]:
        shuffled = np.random.default_rng(0).permutation(scene.rows)
        labelled = shuffled[self.is_known[shuffled]][: MAX_LABELS + 1]
        size = min(self.size, len(scene.rows) - block_size(len(scene.rows)))
        for block in super().blocks(scene, [size]):
            lends_its_label = np.isin(block.queries, labelled)
            yield self._block(block.queries[~lends_its_label], labelled[:MAX_LABELS], block.context)
            for query in block.queries[lends_its_label, None]:
                yield self._block(query, labelled[labelled != query][:MAX_LABELS], block.context)

    def _in_time(self, rows: np.ndarray, ranks: np.ndarray) -> Iterator[Block]:
        labelled = rows[self.is_known[rows]]
        for tied in np.split(rows, np.flatnonzero(np.diff(ranks)) + 1):
            earlier = labelled[: labelled.searchsorted(tied[0])][-MAX_LABELS:]
            yield self._block(tied, earlier, np.arange(max(rows[0], tied[0] - self.size), tied[0]))

    def _block(self, queries: np.ndarray, labelled: np.ndarray, usual: np.ndarray) -> Block:
        """The last unlabeled rows of the `usual` context fill what room the labelled ones leave."""
        context = usual
        if len(labelled):
            unlabeled = usual[~self.is_known[usual]]
            surplus = max(0, len(labelled) + len(unlabeled) - self.size)
            context = np.concatenate([labelled, unlabeled[surplus:]])
        return Block(queries, context, [(0, len(context))])
