"""`compare`: each method on each fold, on all cores, with what has finished kept on disk."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

from domainbed_icrm import __version__, api, notices
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.algorithms import BASELINE, WITH_CONTEXT, WITHOUT_CONTEXT
from domainbed_icrm.comparison.folds import Fold, folds_of
from domainbed_icrm.comparison.verdict import OTHER, PLAIN, SKEWED, Comparison
from domainbed_icrm.core import hparams as hyperparameters
from domainbed_icrm.core import registry
from domainbed_icrm.core.files import cache_root, write_text
from domainbed_icrm.core.task import Classification, Metric
from domainbed_icrm.data.tables.rows import ArrayRows, TableRows, TextRows
from domainbed_icrm.domains import Domains, Holdout, for_training
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.models.adaptation import Adaptation
from domainbed_icrm.saving import leaving_the_process_alone
from domainbed_icrm.settings import MAX_CONTEXT, Hparam, Hparams, integer
from domainbed_icrm.train.provenance import UNUSED

#: Each process holds the data, so more must be asked for.
USUAL_JOBS = 8
#: A method must train on two domains to learn how they differ.
DOMAINS_FOR_CONTEXT = 3
#: Where one of two classes has less than this share, accuracy says little.
RARE = 0.1
#: A score of one domain: its method, domain, scenario, context size and value.
Line = tuple[str, str, str, int, float]


@dataclass(frozen=True)
class Piece:
    """One training on one fold, and the scores of all that use its weights."""

    fold: Fold
    #: name -> a name, a class or an estimator. Any others are adapters of the first.
    methods: dict[str, Any]
    context: int
    metric: dict[str, Any]
    seed: int
    device: str
    hparams: Hparams

    def run(self) -> dict[str, Any]:
        """As JSON: the "scores", any "notes", and what has "failed" and why."""
        scores: list[Line] = []
        failed, model = {}, None
        with notices.held() as said:
            data = Domains.of(self.fold.source)
            for name, method in self.methods.items():
                try:
                    model = model or self._fitted(method, data)
                    own = api.adapt(model, method, source=data) if _adapts(method) else model
                    scores += [(name, *line) for line in self._scores(own, data)]
                except (UserError, DivergedError) as error:
                    failed[name] = str(error)
        notes = [notice.text for notice in said if notice.kind in ("warning", "caveat")]
        return {"scores": scores, "notes": notes, "failed": failed}

    def _fitted(self, method: Any, data: Domains) -> Any:
        if _is_estimator(method):
            return [_fitted_estimator(method, data)]  # A list, as an ensemble may count as false.
        method, seed = BASELINE if _adapts(method) else method, self.seed
        chosen: Hparams = {"context_sizes": [self.context]} | self.hparams
        return api.fit(method, data, trial_seed=seed, device=self.device, progress=False, **chosen)

    def _scores(self, model: Any, data: Domains) -> list[tuple[str, str, int, float]]:
        asked: list[tuple[str, list[int]]] = [(PLAIN, [0])]
        if isinstance(model, list):
            model = model[0]
        elif isinstance(model, Adaptation) or model.method.uses_context:
            asked = [(PLAIN, [0, self.context]), (OTHER, [self.context])]
            asked += [] if data.environments[0].ordered else [(SKEWED, [self.context])]
        found = []
        for scenario, sizes in asked:
            named = None if scenario == PLAIN else scenario
            table = api.evaluate(
                model, data, sizes, named, self.metric, trial_seed=self.seed, progress=False
            )
            is_own = table.metric.isin(self.metric)
            own = table.loc[is_own, ["environment", "context", "value"]].to_numpy().tolist()
            found += [(domain, scenario, size, value) for domain, size, value in own]
        return found


def compare(
    data: Domains,
    methods: Sequence[Any] | None = None,
    folds: int = 4,
    *,
    context: int = 100,
    metric: str | Metric | None = None,
    seed: int = 0,
    device: str = "auto",
    jobs: int | None = None,
    progress: bool | None = None,
    **hparams: Any,
) -> Comparison:
    """Holds out the domains in turn, in so many `folds`, and says whether context helps.

    A method is a name, a class or a scikit-learn estimator. `context` is the number of unlabeled
    examples, and `jobs` that of the processes. Other keywords are hyperparameters. If it is
    interrupted, the same call goes on from the folds that had finished.
    """
    numbers = api.as_plain({"folds": folds, "context": context, "seed": seed, "jobs": jobs or 1})
    for name, low in {"folds": 2, "context": 1, "seed": 0, "jobs": 1}.items():
        high = MAX_CONTEXT if name == "context" else 2**32 - 1
        Hparam(low, rule=integer(low, high)).check(name, numbers[name])
    folds, context, seed, _ = numbers.values()
    with leaving_the_process_alone(str(device)) as place, notices.collecting() as notes:
        parts = folds_of(api.as_domains(data), folds, seed)
        n_domains = sum(len(fold.held_out) for fold in parts)
        named = _named(_usual_methods(data, n_domains) if methods is None else methods)
        [(title, entry)] = api.metric_entries([metric or _usual_metric(data)], data.task).items()
        hparams = _usual_hparams(data, hparams) | hparams
    shared = (context, {title: metric or title}, seed, str(place), hparams)
    pieces = [Piece(fold, group, *shared) for group in _by_training(named) for fold in parts]
    n_jobs = jobs or (min(joblib.cpu_count(), USUAL_JOBS) if place.type == "cpu" else 1)
    results = _run_all(pieces, _folder(data, pieces), min(n_jobs, len(pieces)), progress)

    failed = {name: why for result in results for name, why in result["failed"].items()}
    for name, why in failed.items():
        if methods is not None or name == BASELINE:
            raise UserError(f"{name}: {why}")
        notes.append(f"{name} is left out: {why}")
    lines = [line for result in results for line in result["scores"] if line[0] not in failed]
    lines.sort(key=lambda line: list(named).index(line[0]))
    notes += [*data.dataset.notes, *_notes_of(results, hparams)]
    scores = pd.DataFrame(lines, columns=["method", "domain", "scenario", "context", "value"])
    n_examples = sum(map(len, Domains.of(parts[0].source).environments))
    return Comparison(scores, named, entry, len(parts), n_examples, list(dict.fromkeys(notes)))


def _notes_of(results: Sequence[dict[str, Any]], hparams: Hparams) -> list[str]:
    """Less what each fold or method says only of itself."""
    notes = [note for result in results for note in result["notes"]]
    for name in hparams:
        start = UNUSED.format(name)
        unused = [note for note in notes if note.startswith(start)]
        notes = [note for note in notes if note not in unused]
        notes += [f"{start} any of the methods."] * (len(unused) >= len(results))
    return [f"{api.REPEATS}." if note.startswith(api.REPEATS) else note for note in notes]


def _usual_methods(data: Domains, n_domains: int) -> list[str]:
    if n_domains < DOMAINS_FOR_CONTEXT:
        notices.caveat(f"Methods that read context need {DOMAINS_FOR_CONTEXT} domains to be tried.")
        return list(WITHOUT_CONTEXT)
    has_classes = isinstance(data.task, Classification)
    return [*WITHOUT_CONTEXT, *(name for name in WITH_CONTEXT if has_classes or not _adapts(name))]


def _usual_hparams(data: Domains, chosen: Hparams) -> Hparams:
    chosen = data.source.options | chosen
    if data.source.preset != "tuned" and not chosen.keys() & {"preset", "backbone"}:
        notices.caveat('The preset is "quick", as this takes many fits. Give it to `fit` too.')
        return {"preset": "quick"}
    # Under `tuned`, no held-out part chooses anything for vectors.
    has_vectors = len(data.dataset.input_shape) == 1 and not isinstance(data.dataset, TextRows)
    is_tuned = chosen.get("preset", data.source.preset) == "tuned"
    return {"train_holdout": False} if has_vectors and is_tuned else {}


def _usual_metric(data: Domains) -> str:
    if data.task.n_outputs == 2 and not RARE <= data.all_targets.mean() <= 1 - RARE:
        return "average_precision"
    return data.task.metric


def _named(methods: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for method in methods if isinstance(methods, list | tuple) else [methods]:
        if isinstance(method, str):
            name = method = registry.algorithm(method).name
        elif isinstance(method, type) or _is_estimator(method):
            name = getattr(method, "__name__", type(method).__name__)
        else:
            raise UserError(f"A method is a name, a class or an estimator, not {method!r}.")
        names = (name, *(f"{name} {number}" for number in range(2, len(found) + 2)))
        found[next(name for name in names if name not in found)] = method
    if not found:
        raise UserError("methods is empty.")
    return found


def _adapts(method: Any) -> bool:
    if isinstance(method, str):
        return bool(registry.plugin_entry("adapter", method))
    return isinstance(method, type) and issubclass(method, Adapter)


def _is_estimator(method: Any) -> bool:
    return hasattr(method, "get_params") and not isinstance(method, type)


def _by_training(methods: dict[str, Any]) -> list[dict[str, Any]]:
    """Adapters share the baseline's weights. The slowest are usually last, and so start first."""
    shared = {name: m for name, m in methods.items() if name == BASELINE}
    shared |= {name: method for name, method in methods.items() if _adapts(method)}
    alone = [{name: method} for name, method in methods.items() if name not in shared]
    return [*alone[:-2:-1], *[shared] * bool(shared), *alone[-2::-1]]


def _fitted_estimator(estimator: Any, data: Domains) -> Any:
    """On the rows that our methods train on, as the user has them."""
    from sklearn.base import clone

    hparams = hyperparameters.values(BASELINE, data.source, data.source.options)
    data = for_training(data.source, hparams | {"train_holdout": False}, Holdout())
    if not isinstance(dataset := data.dataset, TableRows | ArrayRows):
        raise UserError("An estimator is compared on tables and arrays only.")
    trained = (i for i in data.indices("train") if "in" in data.splits[i])
    rows = np.concatenate(
        [dataset.groups.members[i][2][data.splits[i]["in"].indices] for i in trained]
    )
    if isinstance(dataset, ArrayRows):
        x = dataset.raw[rows].reshape(len(rows), -1)
    else:
        x = dataset.raw.iloc[rows]
        x = (
            x[dataset.feature_names]
            if dataset.feature_names
            else x[dataset.table.offered].to_numpy()
        )
    return clone(estimator).fit(x, data.task.labels(data.targets("train")))


def _folder(data: Domains, pieces: Sequence[Piece]) -> Path | None:
    """None where a user's function or module is a setting, as it may have changed unseen."""
    first = pieces[0]
    with suppress(TypeError):
        settings = [first.context, first.metric, first.seed, first.hparams, data.source.options]
        contents = [__version__, data.fingerprint, data.content, data.files, data.roles]
        return cache_root() / "compare" / joblib.hash(json.dumps([contents, settings]))
    return None


def _run_all(
    pieces: Sequence[Piece], folder: Path | None, n_jobs: int, progress: bool | None
) -> list[dict[str, Any]]:
    paths, results = {}, {}
    for number, piece in enumerate(pieces):
        methods = piece.methods.values()
        if folder and all(
            isinstance(m, str) and registry.is_built_in("algorithm", m) for m in methods
        ):
            paths[number] = folder / f"{joblib.hash([piece.methods, piece.fold.held_out])}.json"
            with suppress(OSError, ValueError):
                results[number] = json.loads(paths[number].read_text())
    left = [
        joblib.delayed(_numbered)(n, piece) for n, piece in enumerate(pieces) if n not in results
    ]
    with (
        notices.progress_bar("Comparing", len(pieces), len(results), progress, " fits") as bar,
        joblib.parallel_config("loky", inner_max_num_threads=max(1, joblib.cpu_count() // n_jobs)),
    ):
        pool = joblib.Parallel(
            n_jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None
        )
        for number, result in pool(left):
            results[number] = result
            bar.update()
            with suppress(OSError, UserError):  # A full or read-only cache costs only the resuming.
                if number in paths:
                    paths[number].parent.mkdir(0o700, parents=True, exist_ok=True)
                    write_text(paths[number], json.dumps(result))
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return [results[number] for number in range(len(pieces))]


def _numbered(number: int, piece: Piece) -> tuple[int, dict[str, Any]]:
    return number, piece.run()
