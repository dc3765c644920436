"""A checkpoint's record: the scores of a job's splits, and what prediction costs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm import __version__, notices
from domainbed_icrm.core import records, registry
from domainbed_icrm.core.devices import PeakMemory
from domainbed_icrm.core.predictor import like_weights
from domainbed_icrm.core.records import Cost, Details, Record
from domainbed_icrm.core.state import unguarded
from domainbed_icrm.data.environment import Split
from domainbed_icrm.domains import Domains
from domainbed_icrm.eval_context import Evaluator, evaluate
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.scores import Score, recorded_metrics
from domainbed_icrm.evaluation.search import pooled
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
    settings = JobSettings(hparams)
    largest, sizes = max(settings.context_sizes), sorted(test_sizes or settings.context_sizes)
    record: Record = {k: v for k, v in (known or {}).items() if k.endswith("_acc")}
    tested = data.parts("test", "in")
    covered = set(tested) if largest in sizes and scenario is None else set()
    rest = [(i, s) for i, s in data.scored_splits() if f"env{i}_{s.part}_acc" not in record]
    rest = [(i, split) for i, split in rest if split not in covered]
    # The device has all of the work before it is waited for.
    metrics, by_metric = recorded_metrics(data), settings.select_by != data.task.metric
    evaluation = evaluate(evaluator, data, sizes, scenario, metrics, bool(with_logits))
    scores = evaluator.score_all([split for _, split in rest], [largest], keep_logits=by_metric)
    tests = evaluation.scores
    if with_logits:
        with_logits(tests)
    if covered:
        column = sizes.index(largest)
        record = {f"env{i}_in_acc": s.values[column] for i, s in tests.items()} | record
    repeated = {i for i, score in tests.items() if score.repeated_context}
    for (i, split), score in zip(rest, scores, strict=True):
        record[f"env{i}_{split.part}_acc"] = score.values[0]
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
        "backbone": str(settings.backbone),
        "precision": settings.precision,
        "fingerprint": data.fingerprint,
        "variant": data.dataset.variant,
        "fixed_split": data.dataset.fixed_split,
        "environments": [env.name for env in data.environments],
        "roles": data.roles,
        "n_steps": n_steps,
        "context_sizes": sizes,
        "context_acc": {str(i): score.values for i, score in tests.items()},
        "repeated_context": sorted(repeated),
        "short_context": [i for i, score in tests.items() if score.short_context],
        "uses_context": evaluator.method.uses_context,
        "uses_labels": evaluator.method.uses_labels,
        "form": evaluator.form,
        "official": _official(data, tests, len(sizes)),
        "task": data.task.name,
        "n_examples": sum(len(split) for parts in data.splits for split in parts.values()),
    }
    details |= _metrics_and_curves(tests)
    if over_all := evaluation.pooled:
        details["pooled"] = {name: list(map(_short, values)) for name, values in over_all.items()}
    if evaluation.outcomes:
        details["adaptation"] = evaluation.outcomes
    if selection := (known or {}).get(records.KEY, {}).get("selection"):
        details["selection"] = selection
    elif by_metric and (splits := data.validation()):
        by_split = {split: score for (_, split), score in zip(rest, scores, strict=True)}
        details["selection"] = pooled(settings.select_by, data, [by_split[s] for s in splits])
    if scenario and scenario.queries_meet and evaluator.method.uses_context:
        details["queries_meet"] = True
    return record | {records.KEY: details}


def _short(value: float) -> float | None:
    """Six digits: all of them would double the size of a record."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _by_metric(tests: Mapping[int, Score]) -> dict[str, dict[str, list[float | None]]]:
    found: dict[str, dict[str, list[float | None]]] = {}
    for i, score in tests.items():
        for name, values in score.metrics.items():
            found.setdefault(name, {})[str(i)] = list(map(_short, values))
    return {k: v for k, v in found.items() if any(x is not None for own in v.values() for x in own)}


def _metrics_and_curves(tests: Mapping[int, Score]) -> Any:
    found: dict[str, Any] = {"metrics": _by_metric(tests)}
    for name in {name for score in tests.values() for name in score.curves}:
        tables = [score.curves[name] for score in tests.values() if name in score.curves]
        found[name] = np.sum(tables, 0).round(3).tolist()
    return {name: value for name, value in found.items() if value}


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
        if (
            score := records.mean_accuracy(record, records.selection_keys(details["roles"]))
        ) is not None:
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


#: Test environments are taken until there are so many queries, and none gives more.
QUERIES = 512


def cost_of(evaluator: Evaluator, data: Domains, size: int, scenario: Scenario | None) -> Record:
    """The part of a record's details. A method that cannot be watched loses only that."""
    try:
        return {"cost": _measure(evaluator, data, size, scenario)}
    except Exception as error:
        notices.warn(f"The cost of prediction could not be measured, so it is left out: {error!r}")
        return {}


def _measure(evaluator: Evaluator, data: Domains, size: int, scenario: Scenario | None) -> Cost:
    """Scores the sample twice: counting slows the first run, which also warms the second up."""
    splits: list[Split] = []
    rest = [split.sample(QUERIES) for split in data.parts("test", "in")]
    while rest and sum(map(len, splits)) < QUERIES:
        splits.append(rest.pop(0))
    own, n_queries = replace(evaluator, heartbeat=lambda: None), sum(map(len, splits))
    device = like_weights(evaluator.method).device
    passes: Counter[str] = Counter()

    def count(_: nn.Module, inputs: tuple[Tensor], output: object) -> None:
        if inputs and isinstance(output, Tensor):
            passes["forward"] += (rows := len(inputs[0]))
            if output.requires_grad:
                output.register_hook(lambda _: passes.update(backward=rows))

    score = partial(own.score_all, splits, [size], scenario, [*rest[:1], *data.spare()])
    with unguarded(evaluator.method):
        with _backbone(evaluator.method).register_forward_hook(count), PeakMemory(device) as memory:
            score()
        forward, backward, started = passes["forward"], passes["backward"], time.perf_counter()
        score()  # It ends by waiting for the device.
        seconds = time.perf_counter() - started
    return {
        "context": size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "seconds_per_query": float(f"{seconds / n_queries:.3g}"),
        "forward_per_query": round(forward / n_queries, 2),
        "backward_per_query": round(backward / n_queries, 2),
        "peak_bytes": memory.peak,
    }


def _backbone(method: nn.Module) -> nn.Module:
    """In a model without one, its last layer with weights."""
    layers = list(method.modules())
    named = [layer for layer in layers if "backbone_name" in vars(layer)]
    return (named or [m for m in reversed(layers) if list(m.parameters(recurse=False))])[0]
