"""Which tables an experiment gets, and the part of them that a paper has room for."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.report.cells import Cell, Table, cell, decimals_for, filled, marks_of, why_empty
from domainbed_icrm.report.notes import budget_notes, experiment_notes
from domainbed_icrm.report.results import Results
from domainbed_icrm.report.runs import RULES
from domainbed_icrm.report.scores import RowScores, Scores
from domainbed_icrm.report.setups import Facets, Setup, distinct_labels, method_name

USUAL = "as trained"


def scenario_of(row: RowScores) -> str:
    method = row.row.setup.method
    return method.scenario or ("other" if method.other_context else USUAL)


def by_scenario(
    scores: Scores,
) -> tuple[int, list[str], list[tuple[str, RowScores, list[Cell]]]] | None:
    """The context size, the columns, and each line's label, a row of it and its cells."""
    special = [row for row in scores.rows if row.row.setup.method.scenario and row.choices]
    if not special:
        return None
    size = max(key.size for row in special for key in row.values if key.metric == "env")
    lines: dict[Setup, dict[str, RowScores]] = defaultdict(dict)
    for row in scores.rows:
        setup = row.row.setup
        plain = setup.method._replace(scenario=None, other_context=False)
        lines[setup._replace(method=plain)][scenario_of(row)] = row
    columns = sorted(
        {scenario_of(row) for row in scores.rows}, key=lambda name: (name != USUAL, name)
    )
    methods = {setup.method for setup in lines}
    labels = distinct_labels(
        [method_name(s.method, methods) for s in lines],
        [s.facets for s in lines],
        [[run for row in line.values() for run in row.row.runs] for line in lines.values()],
    )
    found = [
        (
            label,
            next(iter(line.values())),
            [_cell(scores, line, column, size) for column in columns],
        )
        for label, line in zip(labels, lines.values(), strict=True)
    ]
    return size, columns, found


def _cell(scores: Scores, line: dict[str, RowScores], column: str, size: int) -> Cell:
    row = line.get(column) or next(
        (r for r in line.values() if not r.row.has("uses_context")), None
    )
    if row is None:
        return Cell(why_empty="not scored in this scenario; `domainbed-icrm evaluate` adds it")
    found = cell(scores, row, "avg", size)
    alone = next(
        filter(None, (r.get("avg", 0) for r in [row, *line.values()])), _of_base(scores, row)
    )
    adapted = row.get("avg", size)
    if not (trials := adapted.keys() & alone.keys()):
        return found
    after = fmean(adapted[trial] for trial in trials)
    before = fmean(alone[trial] for trial in trials)
    if scores.experiment.sign * (after - before) < 0 and not math.isclose(after, before):
        return replace(found, marks=found.marks + "v")
    return found


def _of_base(scores: Scores, row: RowScores) -> dict[int, float]:
    """For a row that was not scored at size 0: the row of the jobs that it re-scores."""
    trained = {run.trained for run in row.row.runs}
    base = next((r for r in scores.rows if trained.intersection(r.row.runs)), None)
    return base.get("avg", 0) if base else {}


#: A fixed split with more test environments shows them in the CSV and the report's heat map.
MAX_ENVIRONMENT_COLUMNS = 6
_SUMMARIES = [("avg", "average"), ("worst", "worst-environment")]


@dataclass
class Section:
    title: str
    tables: list[Table]
    notes: list[str]


def sections(results: Results) -> list[Section]:
    """One for each experiment, then the host's averages across its kind of dataset."""
    found = []
    for experiment in results.experiments:
        scored = results.of(experiment)
        tables = [table for scores in scored for table in tables_of(scores)]
        found.append(Section(experiment.label, tables, experiment_notes(scored)))
    by_rule = defaultdict(list)
    for scores in results.scores:
        if not (scores.experiment.fixed or scores.experiment.regresses):  # Units would be mixed.
            by_rule[scores.rule].append(scores)
    if by_rule:
        averaged = dict.fromkeys(s.experiment for group in by_rule.values() for s in group)
        notes = [f"{e.label}: {note}" for e in averaged for note in budget_notes(e.rows)]
        found.append(Section("Averages", [_averages(group) for group in by_rule.values()], notes))
    return found


def validation_sections(results: Results) -> list[Section]:
    """What each rule chose by, and no figure of a test environment."""
    found = []
    for scores in results.scores:
        if scores.rule == "oracle":
            continue
        rows, kept = [], scores.experiment.kept
        for row in [row for row in scores.rows if not any(run.trained for run in row.row.runs)]:
            by_trial: dict[int, list[float]] = defaultdict(list)
            for (trial, _), choice in row.choices.items():
                by_trial[trial] += [] if choice.score is None else [kept(choice.score)]
            means = {trial: fmean(own) for trial, own in by_trial.items() if own}
            marks = marks_of(row.troubled())
            empty = Cell(marks=marks, why_empty="it has no record with validation data")
            rows.append((row_title(row), [filled(means, marks) if means else empty]))
        table = _of_scores(scores, "what chose the checkpoint", ["Validation"], rows, 2)
        found.append(Section(scores.experiment.label, [table], []))
    return found


def tables_of(scores: Scores) -> list[Table]:
    experiment, measure = scores.experiment, scores.experiment.measure
    if experiment.fixed and not scores.covered:
        return [_table(scores, "", {"Accuracy": ("avg", None, None)})]
    tables = [] if experiment.fixed else [_by_environment(scores)]
    if not scores.covered:
        return tables
    several = len(scores.covered) > 1
    if experiment.uses_context:
        over = "" if scores.complete else f" on {', '.join(scores.names(scores.covered))}"
        for metric, word in _SUMMARIES[: 1 + several]:
            columns = {str(size): (metric, size, None) for size in scores.sizes}
            tables.append(_table(scores, f"{word} {measure}{over} by context size", columns))
    elif experiment.fixed:
        both = {"Average": ("avg", None, None), "Worst": ("worst", None, None)}
        tables.append(_table(scores, f"test {measure}", both))
    if experiment.fixed and several and len(scores.covered) <= MAX_ENVIRONMENT_COLUMNS:
        tables.append(_by_environment(scores))
    if any(key.metric == "iid" for row in scores.rows for key in row.values):
        if experiment.separate_tests:
            means = {f"HM {scores.names([env])[0]}": ("hm", None, env) for env in scores.covered}
            what = "IID accuracy, and its harmonic mean (HM) with the accuracy at each shift"
            tables.append(_table(scores, what, {"IID": ("iid", None, None), **means}))
        else:
            tables += [_iid_and_ood(scores, env) for env in iid_scopes(scores)]
    return tables + _scenarios(scores) + _other_metrics(scores) + _official(scores)


def _scenarios(scores: Scores) -> list[Table]:
    if not (found := by_scenario(scores)):
        return []
    size, columns, lines = found
    rows = [(row_title(row, label), cells) for label, row, cells in lines]
    what = f"average {scores.experiment.measure} at context {size} by scenario"
    return [_of_scores(scores, what, columns, rows)]


def _other_metrics(scores: Scores) -> list[Table]:
    tables = []
    over = "" if scores.complete else f" on {', '.join(scores.names(scores.covered))}"
    by_size = " by context size" * scores.experiment.uses_context
    for metric in scores.metrics:
        pooled = any(k.metric == f"pooled_{metric.name}" for r in scores.rows for k in r.values)
        is_shown = metric.name == scores.experiment.measure.lower()
        summaries = [] if is_shown else _SUMMARIES[: 1 + (len(scores.covered) > 1)]
        for summary, word in summaries + [("pooled", "pooled")] * pooled:
            key = f"{summary}_{metric.name}"
            sizes = {str(size): size for size in scores.sizes} if by_size else {"Value": None}
            columns = {title: (key, size, None) for title, size in sizes.items()}
            tables.append(_table(scores, f"{word} {metric.name}{over}{by_size}", columns))
            if metric.percent or not scores.experiment.regresses:
                tables[-1].decimals = 1 if metric.percent else 3
            tables[-1].higher_is_better = metric.higher_is_better
    return tables


def iid_scopes(scores: Scores) -> Sequence[int | None]:
    """Where IID meets OOD: over all test environments, or on each one if they are unlike
    or some are missing."""
    return [None] if scores.complete and not scores.experiment.separate_tests else scores.covered


def row_title(row: RowScores, label: str | None = None) -> str:
    return row.row.shown(label) + " (uses labels)" * row.row.has("uses_labels")


def _title(scores: Scores, what: str) -> str:
    rule = _rule_title(scores.rule) if scores.experiment.test_envs else "no records"
    parts = [f"Dataset: {scores.experiment.label}", what, rule]
    return ", ".join(filter(None, parts))


def _rule_title(rule: str) -> str:
    return f"model selection method: {RULES[rule]}"


def _table(
    scores: Scores, what: str, columns: Mapping[str, tuple[str, int | None, int | None]]
) -> Table:
    rows = [
        (row_title(row), [cell(scores, row, *key) for key in columns.values()])
        for row in scores.rows
    ]
    return _of_scores(scores, what, list(columns), rows)


def _of_scores(
    scores: Scores,
    what: str,
    columns: Sequence[str],
    rows: list[tuple[str, list[Cell]]],
    decimals: int = 1,
) -> Table:
    table = Table(_title(scores, what), ["Algorithm", *columns], rows, decimals)
    if scores.experiment.regresses:
        table.decimals, table.higher_is_better = decimals_for(table.means), False
    return table


def _with_mean(cells: list[Cell], needs: str) -> list[Cell]:
    """DomainBed's last column: the mean of the row's means."""
    means = [c.mean for c in cells if c.mean is not None]
    if len(means) < len(cells):
        return [*cells, Cell(why_empty=f"the average needs every {needs}")]
    marks = "".join(dict.fromkeys("".join(c.marks for c in cells)))
    trials = set.intersection(*(set(c.samples) for c in cells))
    samples = {trial: [fmean(c.samples[trial]) for c in cells] for trial in trials}
    return [*cells, Cell(sum(means) / len(means), marks=marks, samples=samples)]


def _by_environment(scores: Scores) -> Table:
    envs = scores.experiment.test_envs
    rows = []
    for row in scores.rows:
        cells = [cell(scores, row, "env", env=env) for env in envs]
        rows.append((row_title(row), _with_mean(cells, "test environment")))
    experiment = scores.experiment
    what = f"{experiment.measure} by test environment" * (experiment.fixed or experiment.regresses)
    return _of_scores(scores, what, [*scores.names(envs), "Avg"], rows)


def _iid_and_ood(scores: Scores, env: int | None) -> Table:
    where = "" if env is None else f" with test environment {scores.names([env])[0]}"
    columns = {name: (name.lower(), None, env) for name in ("IID", "OOD", "HM")}
    if scores.experiment.regresses:
        del columns["HM"]
        return _table(scores, f"IID and OOD RMSE{where}", columns)
    return _table(scores, f"IID, OOD and their harmonic mean{where}", columns)


def _official(scores: Scores) -> list[Table]:
    keys = [key for row in scores.rows for key in row.values if key.metric.startswith("official:")]
    if not keys:
        return []
    sizes = scores.sizes if scores.experiment.uses_context else [None]
    rows = []
    for metric, env in dict.fromkeys((key.metric, key.env) for key in keys):
        name = " on ".join([metric.partition(":")[2], *scores.names([] if env is None else [env])])
        for row in scores.rows:
            cells = [cell(scores, row, metric, size, env) for size in sizes]
            rows.append((f"{name}: {row_title(row)}", cells))
    what = "official metrics" + " by context size" * scores.experiment.uses_context
    columns = ["Value" if size is None else str(size) for size in sizes]
    return [
        Table(_title(scores, what), ["Metric: algorithm", *columns], rows, higher_is_better=None)
    ]


def _averages(group: Sequence[Scores]) -> Table:
    """DomainBed's table across datasets. Rows line up if they asked for the same."""
    methods = {row.row.setup.method for scores in group for row in scores.rows}
    lines: dict[tuple[str, Facets], dict[int, RowScores]] = defaultdict(dict)
    for column, scores in enumerate(group):
        asked = [row.row.setup[:2] for row in scores.rows]
        for row in scores.rows:
            setup = row.row.setup
            facets = setup.asked if asked.count(setup[:2]) == 1 else tuple(setup.facets.items())
            lines[method_name(setup.method, methods), facets][column] = row
    runs = [[run for row in line.values() for run in row.row.runs] for line in lines.values()]
    labels = distinct_labels([name for name, _ in lines], [dict(f) for _, f in lines], runs)
    rows = []
    for label, line in zip(labels, lines.values(), strict=True):
        cells = [_dataset_average(scores, line.get(i)) for i, scores in enumerate(group)]
        rows.append((row_title(next(iter(line.values())), label), _with_mean(cells, "dataset")))
    columns = ["Algorithm", *(scores.experiment.label for scores in group), "Avg"]
    return Table(f"Averages, {_rule_title(group[0].rule)}", columns, rows)


def _dataset_average(scores: Scores, row: RowScores | None) -> Cell:
    """As in the host, a trial averages whichever test environments it has; a mark says so."""
    if row is None:
        return Cell(why_empty="not run on this dataset")
    by_trial = defaultdict(list)
    for env in scores.covered:
        for trial, accuracy in row.get("env", env=env).items():
            by_trial[trial].append(accuracy)
    marks = marks_of(row.troubled())
    if not by_trial:
        return Cell(marks=marks, why_empty=why_empty(scores, row, "env", None))
    partial = any(len(values) < len(scores.experiment.test_envs) for values in by_trial.values())
    means = filled({t: fmean(values) for t, values in by_trial.items()}, marks + "~" * partial)
    return means if row.competes else replace(means, samples={})


def excerpt(
    found: Sequence[Section], words: Sequence[str], columns: Sequence[str]
) -> list[Section]:
    """The tables whose titles hold all of `words`, cut down to `columns`."""
    every = [table for section in found for table in section.tables]

    def is_titled(table: Table) -> bool:
        return all(word.casefold() in table.title.casefold() for word in words)

    if not (titled := list(filter(is_titled, every))):
        titles = "; ".join(table.title for table in every[:10]) or "none"
        raise UserError(f"No table's title holds {listing(map(repr, words))}. There are: {titles}.")
    if not any(set(columns) <= set(table.columns[1:]) for table in titled):
        known = listing((column for table in titled for column in table.columns[1:]), 20)
        raise UserError(f"No table has the columns {listing(columns)}. There are {known}.")
    sections = []
    for section in found:
        tables = [t for t in section.tables if is_titled(t) and set(columns) <= set(t.columns[1:])]
        if tables:
            sections.append(replace(section, tables=[_narrowed(t, columns) for t in tables]))
    return sections


def _narrowed(table: Table, columns: Sequence[str]) -> Table:
    if not columns:
        return table
    places = [table.columns[1:].index(column) for column in columns]
    rows = [(label, [cells[place] for place in places]) for label, cells in table.rows]
    return replace(table, columns=[table.columns[0], *columns], rows=rows)
