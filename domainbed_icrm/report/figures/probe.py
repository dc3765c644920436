"""A linear probe that tells the environment from an embedding (the ICRM paper's Figure 7)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from domainbed_icrm.errors import UserError
from domainbed_icrm.report.figures.drawing import add_legend, name, panels

if TYPE_CHECKING:
    from domainbed_icrm.data.environment import Environment
    from domainbed_icrm.train.trained_model import TrainedModel

#: From each half of an environment. With a few dozen, the probe understates what it could read.
EMBEDDINGS = 200
#: The queries that share a context: as many as the smallest environment has room for.
MIN_QUERIES, MAX_QUERIES = 6, 40
MAX_CONTEXT = 50
MAX_ENVIRONMENTS = 40
MIN_EXAMPLES = 32
#: At most this many examples of an environment are loaded.
MAX_EXAMPLES = 400


class Probe(NamedTuple):
    n_envs: int
    #: How many embeddings were scored, at each size.
    n_scored: int
    #: context size -> a fraction
    accuracy: dict[int, float]


def probe(model: TrainedModel, environments: Sequence[Environment], largest: int) -> Probe:
    """Fit on one half of each environment and score on the other.

    Queries and contexts both stay within their half. Every environment gives as many
    embeddings, so chance is one over their number.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    usable = [env for env in environments if len(env) >= MIN_EXAMPLES][:MAX_ENVIRONMENTS]
    if len(usable) < 2:
        raise UserError(f"The probe needs two environments of at least {MIN_EXAMPLES} examples.")
    room = min(map(len, usable)) // 2
    top = min(largest, MAX_CONTEXT, room - MIN_QUERIES)
    sizes, n_queries = sorted({0, top // 5, top}), min(MAX_QUERIES, room - top)
    fit, held_out = (
        np.concatenate([_embed(model, env, half, sizes, n_queries) for env in usable], axis=1)
        for half in (0, 1)
    )
    labels = np.repeat(np.arange(len(usable)), EMBEDDINGS)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    accuracy = {
        size: float(classifier.fit(fit[i], labels).score(held_out[i], labels))
        for i, size in enumerate(sizes)
    }
    return Probe(len(usable), len(labels), accuracy)


def _embed(
    model: TrainedModel, env: Environment, half: int, sizes: Sequence[int], n_queries: int
) -> np.ndarray:
    """[size, query, width]"""
    # One seed for all: environments that show the same examples must split them alike.
    rng = np.random.default_rng(0)
    inputs = env.load(rng.permutation(len(env))[:MAX_EXAMPLES][half::2])
    blocks = []
    for _ in range(0, EMBEDDINGS, n_queries):
        drawn = inputs[rng.permutation(len(inputs))[: n_queries + max(sizes)]]
        queries, context = drawn[:n_queries], drawn[n_queries:]
        embedded = [model.embed(queries, context[:size] if size else None) for size in sizes]
        blocks.append(np.stack([e.detach().float().cpu().numpy() for e in embedded]))
    return np.concatenate(blocks, axis=1)[:, :EMBEDDINGS]


def draw_probes(probes: Mapping[str, Probe], styles: Mapping[str, dict[str, Any]]) -> Figure:
    """One line for each model, all probed on the same environments."""
    figure, [axes] = panels(1, 4.6, 3.2)
    entries = []
    for label, found in probes.items():
        line = styles[label]
        axes.plot(list(found.accuracy), [100 * a for a in found.accuracy.values()], **line)
        entries.append((name(label), line))
    chance: dict[str, Any] = {"color": "0.4", "linestyle": ":"}
    axes.axhline(100 / found.n_envs, **chance)
    axes.set(xlabel="Context size", ylabel="Environments named correctly (%)", ylim=(0, 103))
    axes.set_xticks(sorted({size for each in probes.values() for size in each.accuracy}))
    axes.grid()
    add_legend(figure, [*entries, (f"chance: 1 in {found.n_envs}", chance)])
    return figure
