"""What a reader must know about an experiment's tables before quoting them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from domainbed_icrm.job_folder import State
from domainbed_icrm.report.cells import NO_HOLDOUT, listing
from domainbed_icrm.report.grouping import Experiment, Row
from domainbed_icrm.report.results import rule_to_report
from domainbed_icrm.report.scores import Scores
from domainbed_icrm.report.setups import DEFAULT


def experiment_notes(scored: Sequence[Scores]) -> list[str]:
    """`scored` is one experiment under each rule that is shown."""
    experiment = scored[0].experiment
    notes = [
        *(_reading(scored) if any(scores.covered for scores in scored) else []),
        *_methods(experiment),
        *_rescorings(experiment, [scores.rule for scores in scored]),
        *_differences([row for row in experiment.rows if any(r.checkpoints for r in row.runs)]),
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
    if "oracle" in rules:
        yield "The oracle rule chooses on test data: if you quote it, name it."
    trials = max(len(values) for row in rows for values in row.values.values())
    yield (
        f"Percent; mean and standard error over {trials} trials."
        if trials > 1
        else "Percent; one trial, so the standard error of 0.0 says nothing about the spread."
    )
    if not any(key.metric == "iid" for row in rows for key in row.values):
        yield f"No IID accuracy or harmonic mean: {NO_HOLDOUT}."
    elif experiment.fixed and len(experiment.test_envs) > 1:
        yield f"OOD is the mean over all {len(experiment.test_envs)} test environments."
    if experiment.data.variant:
        yield f"The data is the variant {experiment.data.variant!r}, not the published set."


def _methods(experiment: Experiment) -> Iterator[str]:
    def of_host(row: Row) -> bool:
        return any(run.checkpoints and not run.details for run in row.runs)

    rows = experiment.rows
    statements = {
        "given the labels of the context, which no other row sees": [
            row for row in rows if row.has("uses_labels")
        ],
        "some environments have too few examples, so their contexts hold repeats": [
            row for row in rows if row.has("repeated_context") and row.has("uses_context")
        ],
        "scored in batches whose queries see each other, so not comparable with other rows": [
            row for row in rows if row.setup.method.form == "batch"
        ],
        "run by DomainBed itself, which scores in batches and draws no context; "
        "its number is repeated at each size": [
            row for row in rows if experiment.uses_context and of_host(row)
        ],
    }
    for statement, members in statements.items():
        if members:
            yield f"{listing(row.label for row in members)}: {statement}."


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
        row: dict(row.setup.asked + row.setup.recorded)
        | {"number of hyperparameter draws": str(len({run.draw for run in row.runs}))}
        for row in rows
    }
    for key in dict.fromkeys(key for row in rows for key in facets[row]):
        groups = defaultdict(list)
        for row in rows:
            known = key.removeprefix("evaluated ") in row.runs[0].hparams or key.startswith("--")
            if key in facets[row] or known:
                groups[facets[row].get(key, DEFAULT)].append(row.label)
        if len(groups) > 1:
            values = listing((f"{v} ({listing(labels, 3)})" for v, labels in groups.items()), 8)
            yield f"The rows differ in {key}: {values}."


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
