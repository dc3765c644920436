"""The figures of one experiment, each with its caption, or the reason why it is left out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from domainbed_icrm.core import registry
from domainbed_icrm.core.backbones import is_frozen_encoder
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report import plots
from domainbed_icrm.report.attention import draw_attention
from domainbed_icrm.report.drawing import add_legend, name, panels, style
from domainbed_icrm.report.scores import RowScores, Scores
from domainbed_icrm.report.setups import Method
from domainbed_icrm.report.tables import iid_scopes

if TYPE_CHECKING:
    from domainbed_icrm.data.environment import Environment
    from domainbed_icrm.models.trained import TrainedModel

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


ATTENTION_CONTEXT = 32


@dataclass
class CaptionedFigure:
    """`figure` is None if it is left out; `caption` then says why."""

    kind: str
    title: str
    figure: Figure | None
    caption: str
    #: Tells apart the files of one kind.
    suffix: str = ""


def record_figures(scores: Scores) -> Iterator[CaptionedFigure]:
    measure = scores.experiment.measure
    title = measure[0].upper() + measure[1:]
    if figure := plots.context_curves(scores):
        caption = (
            "Bands are one standard error over trials. Dashed lines are methods that ignore "
            f"context. The legend is in order of average {measure} at the end of the curve."
        )
        yield CaptionedFigure("context", f"{title} against context size", figure, caption)
    if figure := plots.heat_map(scores):
        caption = (
            f"Numbers are the {measure}, averaged over trials; colour is the change from the first "
            "column, on a scale that compresses large ones. "
            "The hardest environments come first. Methods that ignore context are left "
            f"out, as is anything past {plots.heat_limits()[0]} environments or "
            f"{plots.heat_limits()[1]} methods."
        )
        yield CaptionedFigure("heatmap", "Environments by context size", figure, caption)
    if figure := plots.training_curves(scores):
        caption = (
            f"The mean over the chosen jobs, at the largest context. {title} at step 0 is left "
            "out if two more checkpoints follow. A loss is the mean since the checkpoint before. "
            "Each method has its own objective, so losses compare within a method only."
        )
        yield CaptionedFigure("training", "Training curves", figure, caption)
    if figure := plots.along_the_stream(scores):
        caption = (
            "Each point is a twentieth of the stream, over all trials, at the largest batch size. "
            "Where a stream runs through several environments, some are harder for every method."
        )
        yield CaptionedFigure("stream", "Accuracy along the stream", figure, caption)
    if figure := plots.reliability(scores):
        caption = (
            "All test examples of all trials, at the largest context. Below the diagonal a method "
            "is too sure. Bars are the share of the examples in each bin. This ECE is over all of "
            "them, and so lower than the mean of the environments' own."
        )
        yield CaptionedFigure("reliability", "Reliability", figure, caption)
    if figure := plots.accuracy_against_cost(scores):
        devices = sorted({cost["device"] for row in scores.rows for cost in plots.costs_of(row)})
        caption = (
            f"At the largest context, on {' and '.join(devices)}. A pass is one example through "
            "the backbone, forward or backward. Times compare only on one idle machine."
        )
        runs = (c.run.trained or c.run for row in scores.rows for c in row.choices.values())
        if frozen := listing(
            str(run.hparams["backbone"]) for run in runs if is_frozen_encoder(run.hparams)
        ):
            caption += (
                f" The frozen encoder ({frozen}) ran beforehand, so none of its time, passes or "
                "memory is counted. It adds the same to every method."
            )
        yield CaptionedFigure("cost", f"{title} against cost", figure, caption)
    for env in iid_scopes(scores):
        if figure := plots.iid_against_ood(scores, env):
            where = [] if env is None else scores.names([env])
            title = ", test environment ".join(["IID against OOD accuracy", *where])
            caption = (
                "Both come from one checkpoint; bars are one standard error. Grey lines join "
                "points of equal harmonic mean."
            )
            yield CaptionedFigure(
                "iid_ood", title, figure, caption, "" if env is None else f"env{env}"
            )


def model_figures(scores: Scores, data_dir: str | None) -> Iterator[CaptionedFigure]:
    """Attention and the probe, from the best row of each method that has them."""
    probes: dict[str, Probe] = {}
    styles = {row.row.shown(): style(scores, row) for row in scores.rows}
    for algorithm in filter(
        _attends, dict.fromkeys(r.row.setup.method.algorithm for r in scores.rows)
    ):
        plain = Method(algorithm, None, "protocol", False)
        rows = [row for row in scores.rows if row.choices and row.row.setup.method == plain]
        if not rows:
            continue
        # Best by what the rule itself compares, so that test data picks no picture either.
        row = max(rows, key=lambda r: np.mean([c.score or 0 for c in r.choices.values()]))
        try:
            model, tests, everything, source = _open(row, data_dir)
        except (UserError, OSError) as error:
            yield CaptionedFigure(
                "attention", f"Attention and probe: {row.label}", None, str(error)
            )
            continue
        yield _attention(model, tests[0], row, source)
        try:
            probes[row.row.shown()] = probe(
                model, tests if len(tests) > 1 else everything, row.largest
            )
            kind = "test environments" if len(tests) > 1 else "environments, of every role,"
        except UserError as error:
            yield CaptionedFigure("probe", f"Linear probe: {row.label}", None, str(error))
    if probes:
        first = next(iter(probes.values()))
        caption = (
            f"A logistic regression tells {first.n_envs} {kind} apart from the last hidden state "
            f"of each method's first trial. It is scored on {first.n_scored} embeddings whose "
            "queries and contexts share no example with those that it was fitted on."
        )
        yield CaptionedFigure(
            "probe", "Linear probe for the environment", draw_probes(probes, styles), caption
        )


def _attends(algorithm: str) -> bool:
    try:
        return registry.algorithm(algorithm).attends
    except UserError:  # Its plugin or checkout is not here.
        return False


def _open(
    row: RowScores, data_dir: str | None
) -> tuple[TrainedModel, Sequence[Environment], Sequence[Environment], str]:
    """The first trial's model, its test environments, all environments, and where it is from."""
    from domainbed_icrm.jobs.rescoring import load_model, reload_data

    run, checkpoint, _ = next(iter(row.choices.values()))
    which = "last" if checkpoint is run.checkpoints[-1] and run.state is State.DONE else "selected"
    model = load_model(run.folder, which, "auto")
    data = reload_data(model.args, model.hparams, data_dir, model.readers)
    if run.data and data.fingerprint != run.data.fingerprint:
        raise UserError(
            f"The data has the fingerprint {data.fingerprint}, but the job was trained on "
            f"{run.data.fingerprint}. Give --data_dir the job's data."
        )
    tests = [data.environments[env] for env in run.test_envs]
    return (
        model.without_readers(),
        tests,
        data.environments,
        f"the {which} checkpoint of {run.folder.name}",
    )


def _attention(
    model: TrainedModel, env: Environment, row: RowScores, source: str
) -> CaptionedFigure:
    title, algorithm = f"Attention: {row.label}", row.row.setup.method.algorithm
    drawn = np.random.default_rng(0).permutation(len(env))[
        : 1 + min(ATTENTION_CONTEXT, row.largest)
    ]
    inputs = env.load(drawn)
    try:
        figure = draw_attention(model, inputs[0], inputs[1:])
    except UserError as error:
        return CaptionedFigure("attention", title, None, str(error))
    [label] = model.task.labels(env.labels[drawn[:1]])
    caption = (
        f"A random query with the label {label} and a random context "
        f"from the test environment {env.name}, under {source}."
    )
    return CaptionedFigure("attention", title, figure, caption, algorithm)
