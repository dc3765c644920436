"""The figures that need a job's weights and data: attention, and the linear probe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from domainbed_icrm import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.attention import draw_attention
from domainbed_icrm.report.drawing import Plot, add_legend, folded, panels, style
from domainbed_icrm.report.runs import Run
from domainbed_icrm.report.scores import RowScores, Scores
from domainbed_icrm.report.setups import ScoredMethod

if TYPE_CHECKING:
    from domainbed_icrm.data.environment import Environment
    from domainbed_icrm.models.trained import TrainedModel

ATTENTION_CONTEXT = 32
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


def _probe_plot(scores: Scores, probes: Mapping[RowScores, Probe]) -> Plot:
    """One line for each model, all probed on the same environments."""
    figure, [axes] = panels(1, 4.6, 3.2)
    for row, found in probes.items():
        percent = [100 * accuracy for accuracy in found.accuracy.values()]
        axes.plot(list(found.accuracy), percent, **style(scores, row))
    chance = {"color": "0.4", "linestyle": ":"}
    axes.axhline(100 / found.n_envs, **chance)
    axes.set(xlabel="Context size", ylabel="Environments named correctly (%)", ylim=(0, 103))
    axes.set_xticks(sorted({size for each in probes.values() for size in each.accuracy}))
    axes.grid()
    entries = [(folded(row.pool.shown()), style(scores, row)) for row in probes]
    add_legend(figure, [*entries, (f"chance: 1 in {found.n_envs}", chance)])
    has_tests = scores.dataset.fixed and len(scores.covered) > 1
    kind = "test environments" if has_tests else "environments, of every role,"
    caption = (
        f"A logistic regression tells {found.n_envs} {kind} apart from the last hidden state "
        f"of each method's first trial. It is scored on {found.n_scored} embeddings whose "
        "queries and contexts share no example with those that it was fitted on."
    )
    return Plot("probe", "Linear probe for the environment", figure, caption)


def model_figures(scores: Scores, data_dir: str | None) -> Iterator[Plot]:
    """Attention and the probe, from the first trial of each method that has them."""
    probes = {}
    for row in _best_attending_rows(scores):
        run, checkpoint, _ = next(iter(row.choices.values()))
        is_last = checkpoint is run.checkpoints[-1] and run.state is State.DONE
        which = "last" if is_last else "selected"
        try:
            model, environments = _open(run, which, data_dir)
        except (UserError, OSError) as error:
            yield Plot("attention", f"Attention and probe: {row.pool.label}", None, str(error))
            continue
        tests = [environments[env] for env in run.test_envs]
        yield _attention_plot(model, tests[0], row, f"the {which} checkpoint of {run.folder.name}")
        try:
            probes[row] = probe(model, tests if len(tests) > 1 else environments, row.largest)
        except UserError as error:
            yield Plot("probe", f"Linear probe: {row.pool.label}", None, str(error))
    if probes:
        yield _probe_plot(scores, probes)


def _best_attending_rows(scores: Scores) -> Iterator[RowScores]:
    """Best by what the rule itself compares, so that test data picks no picture either."""
    for algorithm in dict.fromkeys(row.pool.setup.method.algorithm for row in scores.rows):
        plain = ScoredMethod(algorithm)
        rows = [row for row in scores.rows if row.choices and row.pool.setup.method == plain]
        if rows and _attends(algorithm):
            yield max(rows, key=lambda row: np.mean([c.score or 0 for c in row.choices.values()]))


def _attends(algorithm: str) -> bool:
    try:
        return registry.algorithm(algorithm).attends
    except UserError:  # Its plugin or checkout is not here.
        return False


def _open(run: Run, which: str, data_dir: str | None) -> tuple[TrainedModel, Sequence[Environment]]:
    from domainbed_icrm.jobs.rescoring import load_model, reload_data

    model = load_model(run.folder, which, "auto")
    data = reload_data(model.args, model.hparams, data_dir, model.readers)
    if data.fingerprint != run.data.fingerprint:
        raise UserError(
            f"The data has the fingerprint {data.fingerprint}, but the job was trained on "
            f"{run.data.fingerprint}. Give --data_dir the job's data."
        )
    return model.without_readers(), data.environments


def _attention_plot(model: TrainedModel, env: Environment, row: RowScores, source: str) -> Plot:
    title, size = f"Attention: {row.pool.label}", min(ATTENTION_CONTEXT, row.largest)
    drawn = np.random.default_rng(0).permutation(len(env))[: 1 + size]
    inputs = env.load(drawn)
    try:
        figure = draw_attention(model, inputs[0], inputs[1:])
    except UserError as error:
        return Plot("attention", title, None, str(error))
    [label] = model.task.labels(env.labels[drawn[:1]])
    caption = (
        f"A random query with the label {label} and a random context "
        f"from the test environment {env.name}, under {source}."
    )
    return Plot("attention", title, figure, caption, row.pool.setup.method.algorithm)
