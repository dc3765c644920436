"""A checkpoint's record: the scores of a training's splits."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from domainbed_icrm import __version__, notices
from domainbed_icrm.core import records
from domainbed_icrm.core.predictor import Predictor
from domainbed_icrm.core.records import Record
from domainbed_icrm.domains import Domains
from domainbed_icrm.eval_context import Evaluation, Evaluator, evaluate
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.scores import Score, recorded_metrics
from domainbed_icrm.settings import Hparams, JobSettings


def score_job(
    evaluator: Evaluator,
    data: Domains,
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
    settings, known = JobSettings(hparams), known or {}
    largest, sizes = max(settings.context_sizes), sorted(test_sizes or settings.context_sizes)
    record: Record = {key: value for key, value in known.items() if key.endswith("_acc")}
    # As in training, the test environments' own scores at the largest size serve as DomainBed's.
    reused = set(data.parts("test", "in") if largest in sizes and scenario is None else ())
    rest = {
        split: i
        for i, split in data.scored_splits()
        if f"env{i}_{split.part}_acc" not in record and split not in reused
    }
    by_metric = settings.select_by != data.task.metric

    # The device has all of the work before it is waited for.
    tests = evaluate(evaluator, data, sizes, scenario, recorded_metrics(data), bool(with_logits))
    found = evaluator.score_all(list(rest), [largest], keep_logits=by_metric)
    scores = dict(zip(rest, found, strict=True))
    if with_logits:
        with_logits(tests.scores)

    if reused:
        column = sizes.index(largest)
        record = {f"env{i}_in_acc": s.values[column] for i, s in tests.scores.items()} | record
    record |= {f"env{i}_{split.part}_acc": scores[split].values[0] for split, i in rest.items()}
    record |= _out_keys_of_whole_environments(record, data)

    details = _about_job(evaluator.method, data, settings, n_steps) | _about_tests(tests)
    repeated = {i for split, i in rest.items() if scores[split].repeated_context}
    details["repeated_context"] = sorted({*details["repeated_context"], *repeated})
    if selection := known.get(records.KEY, {}).get("selection"):
        details["selection"] = selection
    elif by_metric and data.validation():
        from domainbed_icrm.evaluation.search import pooled

        validation = [scores[split] for split in data.validation()]
        details["selection"] = pooled(settings.select_by, data, validation)
    if scenario and scenario.queries_meet and evaluator.method.uses_context:
        details["queries_meet"] = True
    return record | {records.KEY: details}


def _out_keys_of_whole_environments(record: Record, data: Domains) -> Record:
    """A fixed split's validation and test environments are scored whole, under both keys."""
    if not data.dataset.fixed_split:
        return {}
    whole = [i for i, role in enumerate(data.roles) if role != "train" and data.splits[i]]
    return {f"env{i}_out_acc": record[f"env{i}_in_acc"] for i in whole}


def _about_job(method: Predictor, data: Domains, settings: JobSettings, n_steps: int) -> Record:
    return {
        "format": records.FORMAT,
        "version": __version__,
        "preset": settings.preset,
        "backbone": settings.backbone,
        "precision": settings.precision,
        "n_steps": n_steps,
        "uses_context": method.uses_context,
        "uses_labels": method.uses_labels or bool(method.n_labels),
        "task": data.task.name,
        "fingerprint": data.fingerprint,
        "variant": data.dataset.variant,
        "fixed_split": data.dataset.fixed_split,
        "environments": [env.name for env in data.environments],
        "roles": data.roles,
        "n_examples": sum(len(split) for parts in data.splits for split in parts.values()),
    }


def _about_tests(tests: Evaluation) -> Record:
    scores = tests.scores
    optional: Record = {
        "metrics": _by_metric(scores),
        "pooled": {name: list(map(_short, values)) for name, values in tests.pooled.items()},
        "adaptation": tests.outcomes,
    }
    for name in {name for score in scores.values() for name in score.curves}:
        tables = [score.curves[name] for score in scores.values() if name in score.curves]
        optional[name] = np.sum(tables, 0).round(3).tolist()
    return {
        "context_sizes": list(tests.sizes),
        "context_acc": {str(i): score.values for i, score in scores.items()},
        "repeated_context": [i for i, score in scores.items() if score.repeated_context],
        "short_context": [i for i, score in scores.items() if score.short_context],
        "official": _official(tests.data, scores, len(tests.sizes)),
        **{name: value for name, value in optional.items() if value},
    }


def _short(value: float) -> float | None:
    """Six digits: all of them would double the size of a record."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _by_metric(tests: Mapping[int, Score]) -> dict[str, dict[str, list[float | None]]]:
    found: dict[str, dict[str, list[float | None]]] = {}
    for i, score in tests.items():
        for name, values in score.metrics.items():
            found.setdefault(name, {})[str(i)] = list(map(_short, values))
    return {k: v for k, v in found.items() if any(x is not None for own in v.values() for x in own)}


def warn_if_idle(name: str, outcomes: Mapping[str, int]) -> None:
    if sentence := records.idle_sentence(outcomes):
        notices.warn(f"{name} {sentence}", about=f"{name} idle")


def facts_of(data: Domains, caveats: Sequence[str]) -> Record:
    """The part of a record's details that is about the data's content, and what else was met."""
    facts = {"content": data.content, "files": data.files, "overlap": data.overlap}
    said = sorted({*data.caveats, *caveats})
    return facts | {"unseen_classes": data.unseen_classes, "caveats": said}


def _official(data: Domains, tests: dict[int, Score], n_sizes: int) -> dict[str, list[float]]:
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

    def spelt(score: float) -> str:
        return format(records.shown(details, score), ".4g" if score < 0 else ".1f")

    words = [f"{name} {record[name]:.4f}" for name in ("loss",) if name in record]
    where = "val" if "val" in details["roles"] else "held-out"
    if chosen_by := details.get("selection"):
        words.append(f"{where} {chosen_by['metric']} {chosen_by['value']:.4g}")
    elif (score := records.selection_score(record)) is not None:
        words.append(f"{where} {spelt(score)}")
    if not details["context_acc"]:
        return "  ".join(words)
    by_size = list(zip(*details["context_acc"].values(), strict=True))
    columns = list(zip(details["context_sizes"], by_size, strict=True))
    ends = dict([columns[0], columns[-1]] if details["uses_context"] else columns[:1])
    words += [f"test@{size} {spelt(fmean(scores))}" for size, scores in ends.items()]
    return "  ".join([*words, f"worst {spelt(min(by_size[-1]))}"])


def history_line(record: Record) -> dict[str, Any]:
    """A checkpoint's numbers under plain names, with accuracies in percent, or RMSEs."""
    line = {"step": record["step"]}
    line |= {k: v for k, v in record.items() if isinstance(v, float) and not k.endswith("_acc")}
    if details := record.get(records.KEY):
        score = records.mean_accuracy(record, records.selection_keys(details["roles"]))
        if score is not None:
            line["validation"] = records.shown(details, score)
        if chosen_by := details.get("selection"):
            line[f"validation_{chosen_by['metric']}"] = chosen_by["value"]
        by_size = zip(*details["context_acc"].values(), strict=True)
        for size, accuracies in zip(details["context_sizes"], by_size, strict=False):
            line |= {
                f"test@{size}": records.shown(details, fmean(accuracies)),
                f"worst@{size}": records.shown(details, min(accuracies)),
            }
    return line
