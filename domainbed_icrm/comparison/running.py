"""`compare`: each method on each fold, on all cores, with what has finished kept on disk."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

from domainbed_icrm import __version__, api, fitting, notices, registry
from domainbed_icrm.adapt.fine_tune import LabelsAlone
from domainbed_icrm.algorithms import (
    AT_ONCE,
    BASELINE,
    CENTRED,
    CONSTANT,
    FINE_TUNE,
    WITH_CONTEXT,
    WITH_LABELS,
    WITHOUT_CONTEXT,
)
from domainbed_icrm.comparison.calibrating import nonconformities
from domainbed_icrm.comparison.folds import Fold, folds_of, for_final_fit
from domainbed_icrm.comparison.pieces import Outcome, Piece, Recipe, adapts, is_estimator
from domainbed_icrm.comparison.summary import Column, summarise
from domainbed_icrm.comparison.verdict import Comparison
from domainbed_icrm.comparison.wording import early_rows
from domainbed_icrm.core.calibration import Calibration
from domainbed_icrm.core.task import Classification, Metric
from domainbed_icrm.domains import Domains
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.models.sites import Deployed
from domainbed_icrm.reading.rows import TextRows
from domainbed_icrm.runtime.files import cache_root
from domainbed_icrm.runtime.process import import_for_good
from domainbed_icrm.runtime.state import preserve_process
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.unused import UNUSED

#: Each process holds the data, so more must be asked for.
USUAL_JOBS = 8
#: Any optimizer imports the second.
NEEDED_BY_WORKERS = (__name__, "torch._dynamo", "sklearn.ensemble")
#: A network must train on two domains to learn how they differ.
DOMAINS_FOR_CONTEXT = 3
#: Where one of two classes has less than this share, accuracy says little.
RARE = 0.1
WAYS_WITH_LABELS = {WITH_LABELS: WITH_LABELS, FINE_TUNE: FINE_TUNE, "LabelsAlone": LabelsAlone}
#: From the results so far to what is shown above the progress bar.
Lines = Callable[[list[Any]], list[str]]


def compare(
    data: Domains,
    methods: Sequence[Any] | None = None,
    folds: int = 4,
    *,
    context: int = 100,
    labels: int = 0,
    metric: str | Metric | None = None,
    seed: int = 0,
    device: str = "auto",
    jobs: int | None = None,
    progress: bool | None = None,
    **hparams: Any,
) -> Comparison:
    """Holds out the domains in turn, in so many `folds`, and says whether context helps.

    A method is a name, a class or a scikit-learn estimator. `context` is the number of unlabeled
    examples, and `jobs` that of the processes. With `labels`, it also says what it buys to label so
    many of those examples. Other keywords are hyperparameters. If it is interrupted, the same call
    goes on from the folds that had finished.
    """
    folds = api.checked_count("folds", folds, 2, math.inf)
    context = api.checked_count("context", context, 1)
    jobs = jobs and api.checked_count("jobs", jobs, 1, math.inf)
    seed = fitting.checked_seeds(seed=seed)["seed"]
    labels = api.checked_count("labels", labels, 0, context)
    with preserve_process(str(device)) as place, notices.collecting() as notes:
        parts = folds_of(fitting.as_domains(data), folds, seed)
        with notices.held():  # The data has said it all.
            used = Domains.of(parts[0].source)
        summary = summarise(data, used)
        named = _named(_usual_methods(data, len(summary.sizes)) if methods is None else methods)
        asked = [] if methods is None else list(named)
        named |= WAYS_WITH_LABELS if labels else {}
        metric = metric or _usual_metric(used)
        [entry] = api.metric_entries([metric], data.task).values()
        recipe = Recipe(context, labels, seed, str(place), _usual_hparams(data, hparams) | hparams)
    pieces = [Piece(fold, own, metric, recipe) for own in _by_training(named) for fold in parts]
    n_jobs = jobs or (min(joblib.cpu_count(), USUAL_JOBS) if place.type == "cpu" else 1)

    def rows_of(finished: list[Outcome]) -> list[str]:
        latest = finished[-len(parts) :]
        if len(finished) % len(parts) or any(outcome.failed for outcome in latest):
            return []
        return early_rows(_scores(latest, list(named)), summary, entry, labels)

    outcomes = _run_all(pieces, _cache_folder(data, pieces[0]), n_jobs, progress, rows_of)

    for name, why in {name: why for own in outcomes for name, why in own.failed.items()}.items():
        if name in asked or name == BASELINE:
            raise UserError(f"{name}: {why}")
        notes.append(f"{name} is left out: {why}")
        del named[name]
    scores = _scores(outcomes, list(named))
    notes += [*data.dataset.notes, *_notes(outcomes, hparams)]
    pooled: dict[Column, float] = {}
    if unscored := list(dict.fromkeys(scores.domain[scores.value.isna()])):
        pooled = _pooled(outcomes, used, entry)
        counted = ' They count in "Pooled", which is over all examples at once.' if pooled else ""
        which = f"{len(unscored):,} domains: {listing(sorted(unscored))}"
        notes.insert(0, f"{entry.name} is undefined in {which}.{counted}")
    train, notes = partial(_fit_on_all, recipe, data, parts, n_jobs), list(dict.fromkeys(notes))
    return Comparison(scores, named, entry, len(parts), labels, summary, notes, pooled, train)


def _fit_on_all(
    recipe: Recipe,
    data: Domains,
    folds: list[Fold],
    n_jobs: int,
    method: Any,
    progress: bool | None,
) -> Any:
    """The folds' models are trained again to calibrate it, so that no comparison need keep any."""
    model = recipe.fit(method, for_final_fit(data), progress)
    if isinstance(model, Deployed):
        calls = [joblib.delayed(nonconformities)(fold, method, recipe) for fold in folds]
        found = _in_parallel("Calibrating", calls, n_jobs, progress)
        model.calibration = Calibration.of(
            {
                condition: [own for fold in found for own in fold[condition]]
                for condition in found[0]
            }
        )
    return model


def _scores(outcomes: Sequence[Outcome], names: list[str]) -> pd.DataFrame:
    lines = [
        (name, domain, scenario, size, value)
        for outcome in outcomes
        for (name, scenario, size), values in outcome.scores.items()
        for domain, value in values.items()
        if name in names
    ]
    lines.sort(key=lambda line: names.index(line[0]))
    scores = pd.DataFrame(lines, columns=["method", "domain", "scenario", "context", "value"])
    is_constant = scores.method == CONSTANT
    if scores.value[is_constant].isna().all():  # A constant has no correlation with anything.
        return scores[~is_constant].reset_index(drop=True)
    return scores


def _pooled(outcomes: Sequence[Outcome], data: Domains, entry: MetricEntry) -> dict[Column, float]:
    """The metric over all held-out examples at once."""
    with notices.held():
        metric, found = data.metric(entry), {}
    for column in dict.fromkeys(column for outcome in outcomes for column in outcome.outputs):
        pairs = [outcome.outputs[column] for outcome in outcomes if column in outcome.outputs]
        outputs, targets = map(np.concatenate, zip(*pairs, strict=True))
        found[column] = metric(outputs, targets) * (100 if entry.percent else 1)
    return found


def _notes(outcomes: Sequence[Outcome], hparams: Hparams) -> list[str]:
    """Less what each fold or method says only of itself."""
    said = [notice for outcome in outcomes for notice in outcome.said]
    subjects = {UNUSED.format(name): name for name in hparams}
    notes = [n.text for n in said if n.kind in ("warning", "caveat") and n.subject not in subjects]
    for subject, name in subjects.items():
        if all(any(notice.subject == subject for notice in own.said) for own in outcomes):
            notes.append(f"The hyperparameter {name} is not used by any of the methods.")
    return notes


def _usual_methods(data: Domains, n_domains: int) -> list[str]:
    if n_domains < DOMAINS_FOR_CONTEXT:
        notices.caveat(
            f"Networks that read context need {DOMAINS_FOR_CONTEXT} domains to be tried."
        )
        return [*WITHOUT_CONTEXT, CENTRED]
    has_classes = isinstance(data.task, Classification)
    return [*WITHOUT_CONTEXT, *(name for name in WITH_CONTEXT if has_classes or not adapts(name))]


def _usual_hparams(data: Domains, chosen: Hparams) -> Hparams:
    chosen = data.source.options | chosen
    if data.source.preset != "tuned" and not chosen.keys() & {"preset", "backbone"}:
        notices.caveat('The preset is "quick", as this takes many fits.')
        return {"preset": "quick"}
    # Under `tuned`, no held-out part chooses anything for vectors.
    has_vectors = len(data.dataset.input_shape) == 1 and not isinstance(data.dataset, TextRows)
    is_tuned = chosen.get("preset", data.source.preset) == "tuned"
    return {"train_holdout": False} if has_vectors and is_tuned else {}


def _usual_metric(data: Domains) -> str:
    """Average precision needs both classes in a domain."""
    if data.task.n_outputs != 2 or RARE <= data.all_targets.mean() <= 1 - RARE:
        return data.task.metric
    with_both = {env.name for env in data.environments if np.ptp(env.labels)}
    return "average_precision" if len(with_both) > 1 else data.task.metric


def _named(methods: Any) -> dict[str, Any]:
    """The constant is always among them, since it takes no time."""
    found: dict[str, Any] = {}
    for method in methods if isinstance(methods, list | tuple) else [methods]:
        if isinstance(method, str):
            name = method = registry.algorithm(method).name
        elif isinstance(method, type) or is_estimator(method):
            name = getattr(method, "__name__", type(method).__name__)
        else:
            raise UserError(f"A method is a name, a class or an estimator, not {method!r}.")
        names = (name, *(f"{name} {number}" for number in range(2, len(found) + 2)))
        found[next(name for name in names if name not in found)] = method
    if not found:
        raise UserError("methods is empty.")
    return {CONSTANT: CONSTANT} | found


def _by_training(methods: dict[str, Any]) -> list[dict[str, Any]]:
    """Adapters share the baseline's weights.

    Those that take no steps come first, to show their rows. Of the rest, the slowest are usually
    named last, and so start next.
    """
    groups: dict[str, dict[str, Any]] = {}
    for name, method in methods.items():
        groups.setdefault(BASELINE if adapts(method) else name, {})[name] = method
    quick = [groups.pop(name) for name in AT_ONCE if name in groups]
    return [*quick, *reversed(groups.values())]


def _cache_folder(data: Domains, piece: Piece) -> Path | None:
    """None where a user's function or module is a setting, as it may have changed unseen."""
    contents = [__version__, data.fingerprint, data.content, data.files, data.roles]
    try:
        text = json.dumps([contents, piece.metric, vars(piece.recipe), data.source.options])
        folder = cache_root() / "compare" / joblib.hash(text)
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (TypeError, OSError):  # A read-only cache costs only the resuming.
        return None
    return folder


def _run_all(
    pieces: Sequence[Piece], folder: Path | None, n_jobs: int, progress: bool | None, lines: Lines
) -> list[Outcome]:
    remembered = joblib.Memory(folder, verbose=0).cache(_run, ignore=["piece"])
    calls = [
        joblib.delayed(remembered if _is_built_in(piece) else _run)(
            piece, [list(piece.methods), piece.fold.held_out]
        )
        for piece in pieces
    ]
    outcomes = _in_parallel("Comparing", calls, n_jobs, progress, lines)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return outcomes


def _in_parallel(
    title: str, calls: list[Any], n_jobs: int, progress: bool | None, lines: Lines | None = None
) -> list[Any]:
    results, n_jobs = [], min(n_jobs, len(calls))
    threads = max(1, joblib.cpu_count() // n_jobs)
    start = {"initializer": import_for_good, "initargs": NEEDED_BY_WORKERS}
    with (
        notices.progress_bar(title, len(calls), show=progress, unit=" fits") as bar,
        joblib.parallel_config("loky", inner_max_num_threads=threads, **start),
    ):
        pool = joblib.Parallel(n_jobs, return_as="generator", batch_size=1, max_nbytes=None)
        for result in pool(calls):
            results.append(result)
            bar.update()
            if lines and not bar.disable:
                for line in lines(results):
                    bar.write(line, bar.fp)
    return results


def _is_built_in(piece: Piece) -> bool:
    methods = piece.methods.values()
    return all(
        m is LabelsAlone or (isinstance(m, str) and registry.is_built_in("algorithm", m))
        for m in methods
    )


def _run(piece: Piece, key: object) -> Outcome:
    """The cache knows a piece by its `key`."""
    return piece.run()
