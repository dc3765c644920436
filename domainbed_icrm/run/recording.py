"""Scoring a job's splits, as the part of a record that holds accuracies."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from domainbed_icrm import records, registry
from domainbed_icrm.data.splits import Split
from domainbed_icrm.eval_context import Evaluator, Score
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.records import Details, Record
from domainbed_icrm.run.job_data import JobData
from domainbed_icrm.version import __version__


def score_job(
    evaluator: Evaluator,
    data: JobData,
    hparams: Hparams,
    n_steps: int,
    test_sizes: Sequence[int] | None = None,
    other_context: bool = False,
    known: Record | None = None,
) -> Record:
    """Test environments at each of `test_sizes`; every split at the job's own largest size.

    The latter choose checkpoints and hyperparameters, so they are taken from `known` if given.
    """
    largest = max(hparams["context_sizes"])
    sizes = sorted(test_sizes or hparams["context_sizes"])
    record: Record = {k: v for k, v in (known or {}).items() if k.endswith("_acc")}
    tests: dict[int, Score] = {}
    repeated, short = set(), set()
    for i, split in data.scored_splits():
        key = f"env{i}_{split.part}_acc"
        if data.roles[i] == "test" and split.part == "in":
            tests[i] = evaluator.score(split, sizes, _other(data, i) if other_context else None)
            if largest in sizes and not other_context:
                record.setdefault(key, tests[i].accuracy[sizes.index(largest)])
            if tests[i].repeated_context:
                repeated.add(i)
            if tests[i].short_context:
                short.add(i)
        if key not in record:
            score = evaluator.score(split, [largest])
            record[key] = score.accuracy[0]
            if score.repeated_context:
                repeated.add(i)
        if data.dataset.fixed_split and data.roles[i] != "train" and split.part == "in":
            record[f"env{i}_out_acc"] = record[key]  # Scored whole, under both of the host's keys.

    host = registry.host()
    details: Details = {
        "format": records.FORMAT,
        "version": __version__,
        "host": host.commit if host else None,
        "preset": hparams["preset"],
        "backbone": hparams["backbone"],
        "precision": hparams["precision"],
        "fingerprint": data.fingerprint,
        "variant": data.dataset.variant,
        "fixed_split": data.dataset.fixed_split,
        "environments": [env.name for env in data.environments],
        "roles": data.roles,
        "n_steps": n_steps,
        "context_sizes": sizes,
        "context_acc": {str(i): score.accuracy for i, score in tests.items()},
        "repeated_context": sorted(repeated),
        "short_context": sorted(short),
        "uses_context": evaluator.method.uses_context,
        "uses_labels": evaluator.method.uses_labels,
        "form": evaluator.form,
        "official": _official(data, tests, len(sizes)),
    }
    return record | {records.KEY: details}


def facts_of(data: JobData) -> Record:
    """The part of a record's details that is about the data's content."""
    return {"content": data.content, "overlap": data.overlap, "unseen_classes": data.unseen_classes}


def _other(data: JobData, index: int) -> Split:
    """Half-way round the test environments, since neighbours in the list are often alike."""
    tests = data.indices("test")
    if len(tests) > 1:
        return data.splits[tests[(tests.index(index) + len(tests) // 2) % len(tests)]]["in"]
    return (data.parts("val", "in") or data.parts("train", "in"))[0]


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
    if (score := records.selection_score(record)) is not None:
        words.append(f"{'val' if 'val' in details['roles'] else 'held-out'} {100 * score:.1f}")
    by_size = list(zip(*details["context_acc"].values(), strict=True))
    columns = list(zip(details["context_sizes"], by_size, strict=True))
    ends = dict([columns[0], columns[-1]] if details["uses_context"] else columns[:1])
    words += [f"test@{size} {100 * fmean(accuracies):.1f}" for size, accuracies in ends.items()]
    return "  ".join([*words, f"worst {100 * min(by_size[-1]):.1f}"])
