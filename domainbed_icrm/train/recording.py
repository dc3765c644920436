"""Scoring a job's splits, as the part of a record that holds accuracies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from domainbed_icrm import notices, records
from domainbed_icrm.catalogue import registry
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.metrics import Metric, beside_accuracy, pooled_metrics
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.tally import Score
from domainbed_icrm.records import Details, Record
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.train.job_data import JobData
from domainbed_icrm.train.validation import pooled
from domainbed_icrm.version import __version__


def score_job(
    evaluator: Evaluator,
    data: JobData,
    hparams: Hparams,
    n_steps: int,
    test_sizes: Sequence[int] | None = None,
    scenario: Scenario | None = None,
    known: Record | None = None,
    with_logits: Callable[[dict[int, Score]], None] | None = None,
) -> Record:
    """Test environments under `scenario`, at each of `test_sizes`; every split as in training.

    The latter choose checkpoints and hyperparameters, so they are taken from `known` if given.
    """
    settings = JobSettings(hparams)
    largest, sizes = max(settings.context_sizes), sorted(test_sizes or settings.context_sizes)
    record: Record = {k: v for k, v in (known or {}).items() if k.endswith("_acc")}
    tested = data.parts("test", "in")
    covered = set(tested) if largest in sizes and scenario is None else set()
    rest = [(i, s) for i, s in data.scored_splits() if f"env{i}_{s.part}_acc" not in record]
    rest = [(i, split) for i, split in rest if split not in covered]
    # The device has all of the work before it is waited for.
    test_scores = evaluator.start(
        tested, sizes, scenario, data.spare(), beside_accuracy(), bool(with_logits)
    )
    adaptation, by_metric = dict(evaluator.outcomes), settings.select_by != "accuracy"
    scores = evaluator.score_all([split for _, split in rest], [largest], keep_logits=by_metric)
    tests = dict(zip(data.indices("test"), test_scores(), strict=True))
    tests = with_unshared(tests, data)
    if with_logits:
        with_logits(tests)
    if covered:
        column = sizes.index(largest)
        record = {f"env{i}_in_acc": s.accuracy[column] for i, s in tests.items()} | record
    repeated = {i for i, score in tests.items() if score.repeated_context}
    for (i, split), score in zip(rest, scores, strict=True):
        record[f"env{i}_{split.part}_acc"] = score.accuracy[0]
        repeated |= {i} if score.repeated_context else set()
    for i, role in enumerate(data.roles):
        if data.dataset.fixed_split and role != "train" and data.splits[i]:
            # Scored whole, under both of the keys.
            record[f"env{i}_out_acc"] = record[f"env{i}_in_acc"]

    host = registry.host()
    details: Details = {
        "format": records.FORMAT,
        "version": __version__,
        "host": host.commit if host else None,
        "preset": settings.preset,
        "backbone": settings.backbone,
        "precision": settings.precision,
        "fingerprint": data.fingerprint,
        "variant": data.dataset.variant,
        "fixed_split": data.dataset.fixed_split,
        "environments": [env.name for env in data.environments],
        "roles": data.roles,
        "n_steps": n_steps,
        "context_sizes": sizes,
        "context_acc": {str(i): score.accuracy for i, score in tests.items()},
        "repeated_context": sorted(repeated),
        "short_context": [i for i, score in tests.items() if score.short_context],
        "uses_context": evaluator.method.uses_context,
        "uses_labels": evaluator.method.uses_labels,
        "form": evaluator.form,
        "official": _official(data, tests, len(sizes)),
    }
    details |= _beyond_accuracy(tests)
    if over_all := pooled_over_tests(tests, data):
        details["pooled"] = {name: list(map(_short, values)) for name, values in over_all.items()}
    if adaptation:
        details["adaptation"] = adaptation
    if selection := (known or {}).get(records.KEY, {}).get("selection"):
        details["selection"] = selection
    elif by_metric and (splits := data.validation()):
        by_split = {split: score for (_, split), score in zip(rest, scores, strict=True)}
        details["selection"] = pooled(settings.select_by, data, [by_split[s] for s in splits])
    if scenario and scenario.queries_meet and evaluator.method.uses_context:
        details["queries_meet"] = True
    return record | {records.KEY: details}


def score_tests(
    evaluator: Evaluator,
    data: JobData,
    sizes: Sequence[int],
    scenario: Scenario | None,
    metrics: Mapping[str, Metric],
) -> dict[int, Score]:
    scores = evaluator.score_all(data.parts("test", "in"), sizes, scenario, data.spare(), metrics)
    return dict(zip(data.indices("test"), scores, strict=True))


def pooled_over_tests(tests: Mapping[int, Score], data: JobData) -> dict[str, list[float]]:
    """At each size, the metrics that a small environment with few classes says little about."""
    if len(tests) < 2:
        return {}
    labels = np.concatenate([data.splits[i]["in"].labels for i in tests])
    predictions = np.concatenate([score.predictions for score in tests.values()], 1)
    margins = [score.margins for score in tests.values() if score.margins is not None]
    return pooled_metrics(predictions, np.concatenate(margins, 1) if margins else None, labels)


def with_unshared(tests: dict[int, Score], data: JobData) -> dict[int, Score]:
    """Where training shares examples with the test: also the accuracy on the others."""
    for i, shared in data.shared.items():
        right = (tests[i].predictions == data.splits[i]["in"].labels)[:, ~shared]
        values = right.mean(1).tolist() if right.size else [math.nan] * len(right)
        tests[i] = replace(tests[i], metrics=tests[i].metrics | {records.UNSHARED: values})
    return tests


def _short(value: float) -> float | None:
    """Six digits: all of them would double the size of a record."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _by_metric(tests: Mapping[int, Score]) -> dict[str, dict[str, list[float | None]]]:
    found: dict[str, dict[str, list[float | None]]] = {}
    for i, score in tests.items():
        for name, values in score.metrics.items():
            found.setdefault(name, {})[str(i)] = list(map(_short, values))
    return {k: v for k, v in found.items() if any(x is not None for own in v.values() for x in own)}


def _beyond_accuracy(tests: Mapping[int, Score]) -> Any:
    found: dict[str, Any] = {"metrics": _by_metric(tests)}
    for name in ("calibration", "along_stream"):
        tables = [table for score in tests.values() if (table := getattr(score, name)) is not None]
        found[name] = np.sum(tables, 0).round(3).tolist() if tables else None
    return {name: value for name, value in found.items() if value}


def warn_if_in_vain(name: str, outcomes: Mapping[str, int]) -> None:
    if sentence := records.in_vain(outcomes):
        notices.warn(f"{name} {sentence}", about=f"{name} in vain")


def facts_of(data: JobData, caveats: Sequence[str]) -> Record:
    """The part of a record's details that is about the data's content, and what else was met."""
    facts = {"content": data.content, "files": data.files, "overlap": data.overlap}
    said = sorted({*data.caveats, *caveats})
    return facts | {"unseen_classes": data.unseen_classes, "caveats": said}


def _official(data: JobData, tests: dict[int, Score], n_sizes: int) -> dict[str, list[float]]:
    if any(not np.array_equal(s.indices, np.arange(len(s.env))) for s in data.parts("test", "in")):
        return {}  # A benchmark's own metrics are defined on its whole test set.
    by_size = [
        data.dataset.official_metrics({i: score.predictions[column] for i, score in tests.items()})
        for column in range(n_sizes)
    ]
    return {name: [float(metrics[name]) for metrics in by_size] for name in by_size[0]}


def summary(record: Record) -> str:
    """One line, however many environments there are."""
    details = record[records.KEY]
    words = [f"{name} {record[name]:.4f}" for name in ("loss",) if name in record]
    where = "val" if "val" in details["roles"] else "held-out"
    if chosen_by := details.get("selection"):
        words.append(f"{where} {chosen_by['metric']} {chosen_by['value']:.4f}")
    elif (score := records.selection_score(record)) is not None:
        words.append(f"{where} {100 * score:.1f}")
    if not details["context_acc"]:
        return "  ".join(words)
    by_size = list(zip(*details["context_acc"].values(), strict=True))
    columns = list(zip(details["context_sizes"], by_size, strict=True))
    ends = dict([columns[0], columns[-1]] if details["uses_context"] else columns[:1])
    words += [f"test@{size} {100 * fmean(accuracies):.1f}" for size, accuracies in ends.items()]
    return "  ".join([*words, f"worst {100 * min(by_size[-1]):.1f}"])


def history_line(record: Record) -> dict[str, Any]:
    """A checkpoint's numbers under plain names, with accuracies in percent."""
    line = {"step": record["step"]}
    line |= {k: v for k, v in record.items() if isinstance(v, float) and not k.endswith("_acc")}
    if details := record.get(records.KEY):
        if (
            score := records.mean_accuracy(record, records.selection_keys(details["roles"]))
        ) is not None:
            line["validation"] = 100 * score
        if chosen_by := details.get("selection"):
            line[f"validation_{chosen_by['metric']}"] = chosen_by["value"]
        by_size = zip(*details["context_acc"].values(), strict=True)
        for size, accuracies in zip(details["context_sizes"], by_size, strict=False):
            line |= {
                f"test@{size}": 100 * fmean(accuracies),
                f"worst@{size}": 100 * min(accuracies),
            }
    return line
