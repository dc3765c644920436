"""The figures of one experiment, each with its caption, or the reason why it is left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.figures import arena, plots
from domainbed_icrm.report.figures.attention import draw_attention
from domainbed_icrm.report.figures.drawing import style
from domainbed_icrm.report.figures.probe import Probe, draw_probes, probe
from domainbed_icrm.report.select.scores import RowScores, Scores
from domainbed_icrm.report.select.setups import Method
from domainbed_icrm.report.tables.sections import iid_scopes

if TYPE_CHECKING:
    from domainbed_icrm.data.environment import Environment
    from domainbed_icrm.train.trained_model import TrainedModel

ATTENTION_CONTEXT = 32


@dataclass
class Plate:
    """`figure` is None if it is left out; `caption` then says why."""

    kind: str
    title: str
    figure: Figure | None
    caption: str
    #: Tells apart the files of one kind.
    suffix: str = ""


def record_plates(scores: Scores) -> Iterator[Plate]:
    if figure := plots.context_curves(scores):
        caption = (
            "Bands are one standard error over trials. Dashed lines are methods that ignore "
            "context. The legend is in order of average accuracy at the end of the curve."
        )
        yield Plate("context", "Accuracy against context size", figure, caption)
    if figure := plots.heat_map(scores):
        caption = (
            "Numbers are accuracies, averaged over trials; colour is the change from the first "
            "column, on a scale that compresses large ones. "
            "The hardest environments come first. Methods that ignore context are left "
            f"out, as is anything past {plots.heat_limits()[0]} environments or "
            f"{plots.heat_limits()[1]} methods."
        )
        yield Plate("heatmap", "Environments by context size", figure, caption)
    if figure := plots.training_curves(scores):
        caption = (
            "The mean over the chosen jobs, at the largest context. Accuracy at step 0 is left "
            "out if two more checkpoints follow. A loss is the mean since the checkpoint before. "
            "Each method has its own objective, so losses compare within a method only."
        )
        yield Plate("training", "Training curves", figure, caption)
    if figure := arena.along_the_stream(scores):
        caption = (
            "Each point is a twentieth of the stream, over all trials, at the largest batch size. "
            "Where a stream runs through several environments, some are harder for every method."
        )
        yield Plate("stream", "Accuracy along the stream", figure, caption)
    if figure := arena.reliability(scores):
        caption = (
            "All test examples of all trials, at the largest context. Below the diagonal a method "
            "is too sure. Bars are the share of the examples in each bin. This ECE is over all of "
            "them, and so lower than the mean of the environments' own."
        )
        yield Plate("reliability", "Reliability", figure, caption)
    if figure := arena.accuracy_against_cost(scores):
        devices = sorted({cost["device"] for row in scores.rows for cost in arena.costs_of(row)})
        caption = (
            f"At the largest context, on {' and '.join(devices)}. A pass is one example through "
            "the backbone, forward or backward. Times compare only on one idle machine."
        )
        yield Plate("cost", "Accuracy against cost", figure, caption)
    for env in iid_scopes(scores):
        if figure := plots.iid_against_ood(scores, env):
            where = [] if env is None else scores.names([env])
            title = ", test environment ".join(["IID against OOD accuracy", *where])
            caption = (
                "Both come from one checkpoint; bars are one standard error. Grey lines join "
                "points of equal harmonic mean."
            )
            yield Plate("iid_ood", title, figure, caption, "" if env is None else f"env{env}")


def model_plates(scores: Scores, data_dir: str | None) -> Iterator[Plate]:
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
            yield Plate("attention", f"Attention and probe: {row.label}", None, str(error))
            continue
        yield _attention(model, tests[0], row, source)
        try:
            probes[row.row.shown()] = probe(
                model, tests if len(tests) > 1 else everything, row.largest
            )
            kind = "test environments" if len(tests) > 1 else "environments, of every role,"
        except UserError as error:
            yield Plate("probe", f"Linear probe: {row.label}", None, str(error))
    if probes:
        first = next(iter(probes.values()))
        caption = (
            f"A logistic regression tells {first.n_envs} {kind} apart from the last hidden state "
            f"of each method's first trial. It is scored on {first.n_scored} embeddings whose "
            "queries and contexts share no example with those that it was fitted on."
        )
        yield Plate(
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
    from domainbed_icrm.jobs.models import load_model
    from domainbed_icrm.train.job_data import reload_data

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


def _attention(model: TrainedModel, env: Environment, row: RowScores, source: str) -> Plate:
    title, algorithm = f"Attention: {row.label}", row.row.setup.method.algorithm
    drawn = np.random.default_rng(0).permutation(len(env))[
        : 1 + min(ATTENTION_CONTEXT, row.largest)
    ]
    inputs = env.load(drawn)
    try:
        figure = draw_attention(model, inputs[0], inputs[1:])
    except UserError as error:
        return Plate("attention", title, None, str(error))
    caption = (
        f"A random query of class {model.class_names[env.labels[drawn[0]]]} and a random context "
        f"from the test environment {env.name}, under {source}."
    )
    return Plate("attention", title, figure, caption, algorithm)
