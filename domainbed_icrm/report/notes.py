"""What a reader must know about an experiment's tables before quoting them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from domainbed_icrm.core import registry
from domainbed_icrm.core.records import UNSHARED, idle_sentence, overlap_sentence
from domainbed_icrm.errors import listing
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.jobs.preflight import budget_differences
from domainbed_icrm.report.cells import NO_HOLDOUT
from domainbed_icrm.report.grouping import Experiment, Row, version_notes
from domainbed_icrm.report.results import rule_to_report
from domainbed_icrm.report.runs import Run
from domainbed_icrm.report.scores import Scores
from domainbed_icrm.report.setups import DEFAULT, fixed_hparams


def budget_notes(rows: Sequence[Row]) -> Iterator[str]:
    # Older records name the backbone in other words, so one kind is compared at a time.
    all_measured = all("budget" in run.details for row in rows for run in _recorded(row))
    budgets = {row.label: _of_row(row, all_measured) for row in rows if _recorded(row)}
    return (f"The rows differ {difference}" for difference in budget_differences(budgets))


def _recorded(row: Row) -> list[Run]:
    return [run.trained or run for run in row.runs if run.checkpoints]


def _of_row(row: Row, all_measured: bool) -> dict[str, Any]:
    """Over all draws, since those of two methods are paired, and the choice among them is fair."""
    runs = _recorded(row)
    budgets = [run.details.get("budget") or _implied(run) for run in runs]
    sizes = [budget["examples_per_step"] for budget in budgets if budget.get("examples_per_step")]
    found = budgets[0] | {"examples_per_step": round(fmean(sizes)) if sizes else None}
    return found if all_measured else found | {"backbone": runs[0].details.get("backbone")}


def _implied(run: Run) -> dict[str, Any]:
    """For the host's records and those of version 0.1, from their hyperparameters."""
    assert run.data
    hparams, roles = run.hparams, run.data.roles
    n_train = roles.count("train") if roles else len(run.data.environments) - len(run.test_envs)
    batch_size, sampled = hparams.get("batch_size"), hparams.get("envs_per_step")
    n_envs = min(sampled, n_train) if run.details and sampled and type(sampled) is int else n_train
    wrapper = registry.wrapper_of(run.args["algorithm"]) if run.details else None
    n_batches = wrapper.n_batches if wrapper else 1
    steps, frozen = run.details.get("n_steps") or run.args.get("steps"), hparams.get("freeze_bn")
    return {
        "examples_per_step": batch_size * n_envs * n_batches if type(batch_size) is int else None,
        "steps": steps if type(steps) is int else None,
        "frozen_bn": frozen if type(frozen) is bool else None,
    }


_IN_THE_BUDGET = ("freeze_bn", "steps", "backbone")
_SAID_ELSEWHERE = ("backbone", "n_steps", "code")
MAX_CAVEATS = 20


def experiment_notes(scored: Sequence[Scores]) -> list[str]:
    """`scored` is one experiment under each rule that is shown."""
    experiment = scored[0].experiment
    rows = [row for row in experiment.rows if any(run.checkpoints for run in row.runs)]
    notes = [
        *_leaks(experiment),
        *_caveats(rows),
        *(_reading(scored) if any(scores.covered for scores in scored) else []),
        *_methods(experiment),
        *_adapting(experiment),
        *_rescorings(experiment, [scores.rule for scores in scored]),
        *budget_notes(rows),
        *_differences(rows),
        *_unused(rows),
        *version_notes(rows),
        *_troubles(experiment),
    ]
    return list(dict.fromkeys(notes))


def _reading(scored: Sequence[Scores]) -> Iterator[str]:
    experiment, rules = scored[0].experiment, [scores.rule for scores in scored]
    rows = [row for scores in scored for row in scores.rows if row.choices]
    rule = rule_to_report(experiment)
    largest = {row.largest for row in rows}
    size = f"context {min(largest)}" if len(largest) == 1 else "each row's largest trained context"
    at = f", at {size}" * experiment.uses_context
    yield f"Report the numbers under --selection {rule}{at}."
    if experiment.uses_context:
        yield f"Selection, and every table without context columns, use {size}."
    runs = [row.row.runs[0] for row in rows]
    if rule == "last" and any(
        r.hparams.get("select_last") and not r.hparams.get("vector_inputs") for r in runs
    ):
        yield (
            "Held-out training data rewards the shortcut that this dataset tests, so it does not "
            "choose the checkpoint. Among several draws it still has to choose."
        )
    if "oracle" in rules:
        yield "The oracle rule chooses on test data: if you quote it, name it."
    trials = max(len(values) for row in rows for values in row.values.values())
    unit = (
        "RMSE is in the target's units, and lower is better" if experiment.regresses else "Percent"
    )
    yield (
        f"{unit}; mean and standard error over {trials} trials."
        if trials > 1
        else f"{unit}; one trial, so nothing is known of the spread."
    )
    if not any(key.metric == "iid" for row in rows for key in row.values):
        missing = "RMSE" if experiment.regresses else "accuracy or harmonic mean"
        yield f"No IID {missing}: {NO_HOLDOUT}."
    elif experiment.fixed and len(experiment.test_envs) > 1:
        yield (
            "Each test environment is a shift of its own, and some are as easy as the training "
            "data: compare methods shift by shift, not by their average."
            if experiment.separate_tests
            else f"OOD is the mean over all {len(experiment.test_envs)} test environments."
        )
    if experiment.data.variant:
        yield f"The data is the variant {experiment.data.variant!r}, not the published set."


def _methods(experiment: Experiment) -> Iterator[str]:
    def of_host(row: Row) -> bool:
        return any(run.checkpoints and not run.details for run in row.runs)

    rows = experiment.rows
    repeating = [row for row in rows if row.has("repeated_context") and row.has("uses_context")]
    repeats = "some environments have too few examples, so their contexts hold repeats"
    if any(
        "short_context" not in run.details for row in repeating for run in row.runs if run.details
    ):
        repeats += " (or, in ordered data, the first queries have shorter contexts)"  # Version 0.1
    statements = {
        "given the labels of the context, which no other row sees": [
            row for row in rows if row.has("uses_labels")
        ],
        repeats: repeating,
        "the first queries have shorter contexts, as fewer examples come before them": [
            row for row in rows if row.has("short_context") and row.has("uses_context")
        ],
        "scored in batches whose queries see each other, so not comparable with other rows": [
            row for row in rows if row.setup.method.form == "batch" or row.has("queries_meet")
        ],
        "run by DomainBed itself, which scores in batches and draws no context; "
        "its number is repeated at each size": [
            row for row in rows if experiment.uses_context and of_host(row)
        ],
    }
    for statement, members in statements.items():
        if members:
            yield f"{listing(row.label for row in members)}: {statement}."


def _adapting(experiment: Experiment) -> Iterator[str]:
    by_metric, searched = defaultdict(list), []
    for row in experiment.rows:
        outcomes: Counter[str] = Counter()
        for run in row.runs:
            outcomes.update(run.details.get("adaptation", {}))
            if "selection" in run.details:
                by_metric[run.details["selection"]["metric"]].append(row.label)
            # A search that nobody asked for is only of interest if it has changed something.
            if run.search and (
                "by_default" not in run.search
                or any(
                    run.search["chosen"].get(name) not in own[:1]
                    for name, own in run.search["grid"].items()
                )
            ):
                searched.append(row.label)
        if sentence := idle_sentence(outcomes):
            yield f"{row.label}: {sentence}"
    for metric, labels in by_metric.items():
        yield f"{listing(dict.fromkeys(labels))}: chosen by {metric}, not by {experiment.measure}."
    if searched:
        yield f"{listing(dict.fromkeys(searched))}: settings searched on validation data."


def _rescorings(experiment: Experiment, rules: Sequence[str]) -> Iterator[str]:
    pool_of = {run: row for row in experiment.rows for run in row.runs}
    borrowed, hidden = defaultdict(list), defaultdict(list)
    for row in experiment.rows:
        if row.setup.method.weights_of:
            borrowed[row.setup.method.weights_of].append(row.label)
        for part in (part for run in row.runs for part in [run, *run.more_sizes]):
            if part.trained and part.evaluation["selection"] not in rules:
                hidden[part.evaluation["selection"]].append(row.label)
        for rule in rules:
            done = {r.trained for r in row.runs if r.evaluation.get("selection") == rule}
            sources = {pool_of[run] for run in done if run in pool_of}
            jobs = {
                run
                for source in sources
                for run in source.runs
                if run.checkpoints and (experiment.fixed or len(run.test_envs) == 1)
            }
            if jobs - done:
                yield (
                    f"{row.label}: only {len(jobs & done)} of {len(jobs)} jobs were re-scored, "
                    "so it is chosen among fewer. Run `evaluate` on the whole sweep."
                )
    for trainer, labels in borrowed.items():
        yield f"{listing(labels)}: applied to {trainer}'s weights, with no retraining."
    for rule, labels in hidden.items():
        yield f"{listing(labels)}: further evaluations are shown by --selection {rule}."


def _differences(rows: Sequence[Row]) -> Iterator[str]:
    """Labels only tell one method's rows apart; this compares the methods."""
    facets = {
        row: _fixed_hparams(row)
        | dict(row.setup.asked + row.setup.recorded)
        | {"number of hyperparameter draws": str(len({run.draw for run in row.runs}))}
        for row in rows
    }
    asked = {key for row in rows for key, _ in row.setup.asked}
    keys = dict.fromkeys(
        key
        for row in rows
        for key in facets[row]
        if key not in _SAID_ELSEWHERE and not key.startswith("searched ")
    )
    for key in keys:
        groups = defaultdict(list)
        for row in rows:
            known = key.removeprefix("evaluated ") in row.runs[0].hparams or key.startswith("--")
            if key in facets[row] or (known and (key in asked or key not in row.runs[0].hparams)):
                groups[facets[row].get(key, DEFAULT)].append(row.label)
        if len(groups) > 1:
            values = listing((f"{v} ({listing(labels, 3)})" for v, labels in groups.items()), 8)
            yield f"The rows differ in {key}: {values}."


def _fixed_hparams(row: Row) -> dict[str, str]:
    """The values that no search varied. One that the user set may have moved others with it."""
    return {k: v for k, v in fixed_hparams(row.runs).items() if k not in _IN_THE_BUDGET}


def _unused(rows: Sequence[Row]) -> Iterator[str]:
    """A label may show a value that changed nothing. One that some row uses is no surprise."""
    ignored_by: dict[tuple[str, str], dict[str, bool]] = defaultdict(dict)
    for row in rows:
        unused = {name for run in row.runs for name in run.details.get("unused_hparams", [])}
        for facet in row.setup.asked:
            ignored_by[facet][row.label] = facet[0] in unused
    for (name, value), by_row in ignored_by.items():
        if all(by_row.values()):
            yield f"{listing(by_row)}: {name}={value} was set, but is not used and had no effect."


def _leaks(experiment: Experiment) -> Iterator[str]:
    """Once for each choice of test environments."""
    runs = {
        tuple(r.test_envs): r for row in experiment.rows for r in row.runs if "overlap" in r.details
    }
    for tests, run in sorted(runs.items()):
        if len(tests) > 1 and not experiment.fixed and all((env,) in runs for env in tests):
            continue
        names = experiment.data.environments
        roles = experiment.data.roles or [
            "test" if i in tests else "train" for i in range(len(names))
        ]
        if run.details["overlap"] and run.details["overlap"]["examples"]:
            more = f" {UNSHARED} leaves them out." * ("files" in run.details)
            yield overlap_sentence(run.details["overlap"], names, roles) + more
        if unseen := run.details.get("unseen_classes"):
            where = "the test data" if experiment.fixed else listing(names[env] for env in tests)
            yield f"Training never sees the classes {listing(unseen)}, which {where} has."


def _caveats(rows: Sequence[Row]) -> Iterator[str]:
    """What the jobs met in their data and their work, and said at the time."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for caveat in (caveat for run in row.runs for caveat in run.details.get("caveats", [])):
            labels[caveat][row.label] = None
    for caveat, own in list(labels.items())[:MAX_CAVEATS]:
        yield caveat if len(own) == len(rows) else f"{listing(own)}: {caveat}"
    if len(labels) > MAX_CAVEATS:
        yield f"The records hold {len(labels) - MAX_CAVEATS:,} more such notes, in icrm.caveats."
    if len({run.details.get("files") for row in rows for run in row.runs} - {None}) > 1:
        yield "The jobs did not all have the same image files: some were changed in between."


def _troubles(experiment: Experiment) -> Iterator[str]:
    for row in experiment.rows:
        draws = Counter(
            (run.trial, *([] if experiment.fixed else run.test_envs))
            for run in row.runs
            if not run.trained
        ).values()
        if len(set(draws)) > 1:
            yield (
                f"{row.label}: its trials are chosen among {min(draws)} to {max(draws)} "
                "hyperparameter draws, so some jobs are missing."
            )
        by_state = defaultdict(list)
        for run in row.runs:
            if run.state is not State.DONE and not run.trained:
                by_state[run.state].append(run)
        for state, runs in by_state.items():
            word = "unfinished" if state is State.INTERRUPTED else state
            cause = (runs[0].cause or "").strip().rstrip(".")
            first = "; the first is" if len(runs) > 1 else ":"
            yield (
                f"{row.label}: {len(runs)} of {len(row.runs)} jobs {word}{first} {runs[0].folder}"
                + f" ({cause})" * bool(cause)
                + "."
            )
