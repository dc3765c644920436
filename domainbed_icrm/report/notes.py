"""What a reader must know about a dataset's tables before quoting them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from domainbed_icrm import registry
from domainbed_icrm.core.records import UNSHARED, idle_sentence, overlap_sentence
from domainbed_icrm.errors import listing
from domainbed_icrm.jobs.budget import budget_differences
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.cells import NO_HOLDOUT
from domainbed_icrm.report.grouping import Dataset, Pool
from domainbed_icrm.report.runs import Run
from domainbed_icrm.report.scores import Scores
from domainbed_icrm.report.setups import DEFAULT, OURS, codes_of, fixed_hparams

MAX_CAVEATS = 20
_IN_THE_BUDGET = ("freeze_bn", "steps", "backbone")
_SAID_ELSEWHERE = ("backbone", "n_steps", "code")


def dataset_notes(scored: Sequence[Scores]) -> list[str]:
    """`scored` is one dataset under each rule that is shown."""
    dataset, rules = scored[0].dataset, [scores.rule for scores in scored]
    pools = [pool for pool in dataset.pools if any(run.checkpoints for run in pool.runs)]
    remarks = _labels_by_text(
        (pool, remark)
        for pool in pools
        for remark in [
            *_on_scoring(pool, dataset),
            *_on_rescoring(pool, dataset, rules),
            *_on_code(pool, pools),
        ]
    )
    notes = [
        *_leaks(dataset),
        *_caveats(pools),
        *_how_to_read(scored),
        *(f"{listing(labels)}: {remark}" for remark, labels in remarks.items()),
        *budget_notes(pools),
        *_differences(pools),
        *_unused(pools),
        *_libraries(pools),
        *(f"{pool.label}: {note}" for pool in dataset.pools for note in _troubles(pool, dataset)),
    ]
    return list(dict.fromkeys(notes))


def _labels_by_text(pairs: Iterable[tuple[Pool, str]]) -> dict[str, list[str]]:
    labels = defaultdict(list)
    for pool, text in dict.fromkeys(pairs):
        labels[text].append(pool.label)
    return labels


def _if_they_differ(opening: str, values: Iterable[tuple[Pool, str]]) -> Iterator[str]:
    labels = _labels_by_text(values)
    if len(labels) > 1:
        groups = (f"{value} ({listing(own, 3)})" for value, own in labels.items())
        yield f"{opening}: {listing(groups, 8)}."


def _how_to_read(scored: Sequence[Scores]) -> Iterator[str]:
    dataset = scored[0].dataset
    rows = [row for scores in scored for row in scores.rows if row.choices]
    if not rows:
        return
    rule, largest = dataset.default_rule, {row.largest for row in rows}
    size = f"context {min(largest)}" if len(largest) == 1 else "each row's largest trained context"
    if dataset.uses_context:
        yield f"Report the numbers under --selection {rule}, at {size}."
        yield f"Selection, and every table without context columns, use {size}."
    else:
        yield f"Report the numbers under --selection {rule}."
    hparams = [row.pool.runs[0].hparams for row in rows]
    avoids_holdout = any(h.get("select_last") and not h.get("vector_inputs") for h in hparams)
    if rule == "last" and avoids_holdout and "val" not in dataset.data.roles:
        yield (
            "Held-out training data rewards the shortcut that this dataset tests, so it does not "
            "choose the checkpoint. Among several draws it still has to choose."
        )
    if any(scores.rule == "oracle" for scores in scored):
        yield "The oracle rule chooses on test data: if you quote it, name it."
    unit = "RMSE is in the target's units, and lower is better" if dataset.regresses else "Percent"
    if (trials := max(len(values) for row in rows for values in row.values.values())) > 1:
        yield f"{unit}; mean and standard error over {trials} trials."
    else:
        yield f"{unit}; one trial, so nothing is known of the spread."
    if not any(row.has("iid") for row in rows):
        missing = "RMSE" if dataset.regresses else "accuracy or harmonic mean"
        yield f"No IID {missing}: {NO_HOLDOUT}."
    elif dataset.fixed and len(dataset.test_envs) > 1:
        yield (
            "Each test environment is a shift of its own, and some are as easy as the training "
            "data: compare methods shift by shift, not by their average."
            if dataset.separate_tests
            else f"OOD is the mean over all {len(dataset.test_envs)} test environments."
        )
    if dataset.data.variant:
        yield f"The data is the variant {dataset.data.variant!r}, not the published set."


def _on_scoring(pool: Pool, dataset: Dataset) -> Iterator[str]:
    if pool.has("uses_labels"):
        yield "given labels in the context, which no other row sees."
    if pool.has("uses_context") and pool.has("repeated_context"):
        yield "some environments have too few examples, so their contexts hold repeats."
    if pool.has("uses_context") and pool.has("short_context"):
        yield "the first queries have shorter contexts, as fewer examples come before them."
    if pool.setup.method.form == "batch" or pool.has("queries_meet"):
        yield "scored in batches whose queries see each other, so not comparable with other rows."
    if dataset.uses_context and any(run.checkpoints and not run.details for run in pool.runs):
        yield (
            "run by DomainBed itself, which scores in batches and draws no context; "
            "its number is repeated at each size."
        )
    outcomes: Counter[str] = Counter()
    for run in pool.runs:
        outcomes.update(run.details.get("adaptation", {}))
        if "selection" in run.details:
            yield f"chosen by {run.details['selection']['metric']}, not by {dataset.measure}."
        if run.search and _is_notable(run.search):
            yield "settings searched on validation data."
    if sentence := idle_sentence(outcomes):
        yield sentence


def _is_notable(search: dict[str, Any]) -> bool:
    """A search that nobody asked for is only of interest if it has changed something."""
    changed = any(search["chosen"].get(name) not in own[:1] for name, own in search["grid"].items())
    return changed or "by_default" not in search


def _on_rescoring(pool: Pool, dataset: Dataset, rules: Sequence[str]) -> Iterator[str]:
    for rule in rules:
        done = {run.trained for run in pool.runs if run.evaluation.get("selection") == rule}
        jobs = {
            run
            for source in dataset.pools
            if done and done.intersection(source.runs)
            for run in source.runs
            if run.checkpoints and (dataset.fixed or len(run.test_envs) == 1)
        }
        if jobs - done:
            yield (
                f"only {len(jobs & done)} of {len(jobs)} jobs were re-scored, "
                "so it is chosen among fewer. Run `evaluate` on the whole sweep."
            )
    if pool.setup.method.weights_of:
        yield f"applied to {pool.setup.method.weights_of}'s weights, with no retraining."
    for part in (part for run in pool.runs for part in [run, *run.more_sizes]):
        if part.trained and part.evaluation["selection"] not in rules:
            yield f"further evaluations are shown by --selection {part.evaluation['selection']}."


def _own_jobs(pool: Pool) -> list[Run]:
    return [run for run in pool.runs if run.details and not run.trained]


def _on_code(pool: Pool, pools: Sequence[Pool]) -> Iterator[str]:
    runs = _own_jobs(pool)
    if any(origin["host_edited"] for run in runs for origin in run.origins):
        yield "run with uncommitted edits in the checkout."
    if len({run.details["host"] for run in runs}) > 1:
        yield "pooled across DomainBed commits."
    if len({digest for code in codes_of(runs) for digest in code}) > 1:
        yield "its jobs ran different code, yet are shown as one."
    setups = [other.setup.without("host", "code") for other in pools]
    if runs and setups.count(pool.setup.without("host", "code")) > 1:
        yield "the same method under different code or commits; --pool_code pools them."


def _libraries(pools: Sequence[Pool]) -> Iterator[str]:
    versions = defaultdict(list)
    for pool in pools:
        for run in _own_jobs(pool):
            versions[OURS].append((pool, run.details["version"]))
            for origin in run.origins:
                for library, version in origin["libraries"].items():
                    versions[library].append((pool, version))
    for library, own in sorted(versions.items()):
        own.sort(key=lambda pair: pair[1])
        yield from _if_they_differ(f"The jobs ran with different versions of {library}", own)


def budget_notes(pools: Sequence[Pool]) -> list[str]:
    jobs = {p.label: [run.trained or run for run in p.runs if run.checkpoints] for p in pools}
    all_measured = all("budget" in run.details for runs in jobs.values() for run in runs)
    budgets = {}
    for label in filter(jobs.get, jobs):
        each = [run.details.get("budget") or _implied_budget(run) for run in jobs[label]]
        # Over all draws, since those of two methods are paired, and the choice among them is fair.
        sizes = [budget["examples_per_step"] for budget in each if budget["examples_per_step"]]
        budgets[label] = each[0] | {"examples_per_step": round(fmean(sizes)) if sizes else None}
        if not all_measured:  # A budget names the backbone in other words than the record does.
            budgets[label]["backbone"] = jobs[label][0].details.get("backbone")
    return [f"The rows differ {difference}" for difference in budget_differences(budgets)]


def _implied_budget(run: Run) -> dict[str, Any]:
    """For a record without one, from its hyperparameters."""
    n_batches = run.roles.count("train")
    batch_size, sampled = run.hparams.get("batch_size"), run.hparams.get("envs_per_step")
    if run.details and sampled and type(sampled) is int:
        n_batches = min(sampled, n_batches)
    if run.details and (wrapper := registry.wrapper_of(run.args["algorithm"])):
        n_batches *= wrapper.n_batches
    steps, frozen = (
        run.details.get("n_steps") or run.args.get("steps"),
        run.hparams.get("freeze_bn"),
    )
    return {
        "examples_per_step": batch_size * n_batches if type(batch_size) is int else None,
        "steps": steps if type(steps) is int else None,
        "frozen_bn": frozen if type(frozen) is bool else None,
    }


def _differences(pools: Sequence[Pool]) -> Iterator[str]:
    """Labels only tell one method's rows apart; this compares the methods."""
    facets = {}
    for pool in pools:
        # A value that the user set may have moved others with it, so all fixed ones count.
        own = {k: v for k, v in fixed_hparams(pool.runs).items() if k not in _IN_THE_BUDGET}
        own.update(pool.setup.asked + pool.setup.recorded)
        own["number of hyperparameter draws"] = str(len({run.draw for run in pool.runs}))
        facets[pool] = own
    asked = {key for pool in pools for key, _ in pool.setup.asked}

    def applies(key: str, pool: Pool) -> bool:
        """True if the pool has a value for `key`, or would have if the user had given one."""
        known = key.removeprefix("evaluated ") in pool.runs[0].hparams or key.startswith("--")
        return key in facets[pool] or (known and key in asked)

    for key in dict.fromkeys(key for own in facets.values() for key in own):
        if key not in _SAID_ELSEWHERE and not key.startswith("searched "):
            values = [(p, facets[p].get(key, DEFAULT)) for p in pools if applies(key, p)]
            yield from _if_they_differ(f"The rows differ in {key}", values)


def _unused(pools: Sequence[Pool]) -> Iterator[str]:
    """A label may show a value that changed nothing. One that some row uses is no surprise."""
    for name, value in dict.fromkeys(facet for pool in pools for facet in pool.setup.asked):
        setting = [pool for pool in pools if (name, value) in pool.setup.asked]
        if all(any(name in r.details.get("unused_hparams", []) for r in p.runs) for p in setting):
            labels = listing(pool.label for pool in setting)
            yield f"{labels}: {name}={value} was set, but is not used and had no effect."


def _leaks(dataset: Dataset) -> Iterator[str]:
    """Once for each choice of test environments."""
    runs = {tuple(r.test_envs): r for p in dataset.pools for r in p.runs if "overlap" in r.details}
    names = dataset.data.environments
    for tests, run in sorted(runs.items()):
        if len(tests) > 1 and not dataset.fixed and all((env,) in runs for env in tests):
            continue
        if run.details["overlap"] and run.details["overlap"]["examples"]:
            more = f" {UNSHARED} leaves them out." if "files" in run.details else ""
            yield overlap_sentence(run.details["overlap"], names, run.roles) + more
        if unseen := run.details.get("unseen_classes"):
            where = "the test data" if dataset.fixed else listing(names[env] for env in tests)
            yield f"Training never sees the classes {listing(unseen)}, which {where} has."


def _caveats(pools: Sequence[Pool]) -> Iterator[str]:
    """What the jobs met in their data and their work, and said at the time."""
    labels = _labels_by_text(
        (pool, text) for pool in pools for r in pool.runs for text in r.details.get("caveats", [])
    )
    for caveat, own in list(labels.items())[:MAX_CAVEATS]:
        yield caveat if len(own) == len(pools) else f"{listing(own)}: {caveat}"
    if len(labels) > MAX_CAVEATS:
        yield f"The records hold {len(labels) - MAX_CAVEATS:,} more such notes, in icrm.caveats."
    if len({run.details.get("files") for pool in pools for run in pool.runs} - {None}) > 1:
        yield "The jobs did not all have the same image files: some were changed in between."


def _troubles(pool: Pool, dataset: Dataset) -> Iterator[str]:
    jobs = [run for run in pool.runs if not run.trained]
    draws = Counter((run.trial, *([] if dataset.fixed else run.test_envs)) for run in jobs).values()
    if len(set(draws)) > 1:
        yield (
            f"its trials are chosen among {min(draws)} to {max(draws)} "
            "hyperparameter draws, so some jobs are missing."
        )
    for state in dict.fromkeys(run.state for run in jobs if run.state is not State.DONE):
        runs = [run for run in jobs if run.state is state]
        word = "unfinished" if state is State.INTERRUPTED else state
        first = "; the first is" if len(runs) > 1 else ":"
        cause = f" ({runs[0].cause.strip().rstrip('.')})" if runs[0].cause else ""
        yield f"{len(runs)} of {len(pool.runs)} jobs {word}{first} {runs[0].folder}{cause}."
