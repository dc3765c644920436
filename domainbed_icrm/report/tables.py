"""Which tables a dataset gets, and the part of them that a paper has room for."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from domainbed_icrm.errors import UserError, decimals_for, listing
from domainbed_icrm.report.cells import Cell, Table, cell_of, filled
from domainbed_icrm.report.notes import budget_notes, dataset_notes
from domainbed_icrm.report.results import Results
from domainbed_icrm.report.runs import ACCURACY
from domainbed_icrm.report.scores import RowScores, Scores, Statistic, join_marks
from domainbed_icrm.report.selection import RULES
from domainbed_icrm.report.setups import OURS, Setup, labels_of

#: A fixed split with more test environments shows them in the CSV and the report's heat map.
MAX_ENVIRONMENT_COLUMNS = 6
USUAL = "as trained"
_WORDS = {"avg": "average", "worst": "worst-environment", "pooled": "pooled"}

Line = tuple[str, list[Cell]]


@dataclass
class Section:
    title: str
    tables: list[Table]
    notes: list[str]
    #: Its dataset under each rule, if it is about one.
    scored: Sequence[Scores] = ()


def dataset_section(scored: Sequence[Scores]) -> Section:
    tables = [table for scores in scored for table in _tables(scores)]
    return Section(scored[0].dataset.label, tables, dataset_notes(scored), scored)


def sections(results: Results) -> list[Section]:
    """One for each dataset, then the host's averages across its kind of dataset."""
    found = [dataset_section(results.of(dataset)) for dataset in results.datasets]
    # Regressions would mix their units.
    if averaged := [d for d in results.datasets if not (d.fixed or d.regresses)]:
        by_rule = defaultdict(list)
        for scores in results.scores:
            if scores.dataset in averaged:
                by_rule[scores.rule].append(scores)
        notes = [f"{d.label}: {note}" for d in averaged for note in budget_notes(d.pools)]
        found.append(Section("Averages", list(map(_averages, by_rule.values())), notes))
    return found


def validation_sections(results: Results) -> list[Section]:
    """What each rule chose by, and no figure of a test environment."""
    found = []
    for scores in [scores for scores in results.scores if scores.rule != "oracle"]:
        rows = [row for row in scores.rows if not row.pool.runs[0].trained]
        lines = [(row.pool.title(), [_validation_cell(scores, row)]) for row in rows]
        table = _of_lines(scores, "what chose the checkpoint", ["Validation"], lines, decimals=2)
        found.append(Section(scores.dataset.label, [table], []))
    return found


def _validation_cell(scores: Scores, row: RowScores) -> Cell:
    by_trial = defaultdict(list)
    for (trial, _), choice in row.choices.items():
        if choice.score is not None:
            by_trial[trial].append(scores.dataset.factor * choice.score)
    if not by_trial:
        return Cell(marks=row.marks(), why_empty="it has no record with validation data")
    return filled(row, {trial: fmean(values) for trial, values in by_trial.items()})


def _tables(scores: Scores) -> Iterator[Table]:
    dataset = scores.dataset
    if not dataset.fixed:
        yield _by_environment(scores)
    elif not scores.covered:
        yield _table(scores, "", {"Accuracy": Statistic("avg")})
    if not scores.covered:
        return
    kinds = ["avg", "worst"] if len(scores.covered) > 1 else ["avg"]
    if dataset.uses_context:
        yield from (_by_size(scores, kind, ACCURACY) for kind in kinds)
    elif dataset.fixed:
        both = {"Average": Statistic("avg"), "Worst": Statistic("worst")}
        yield _table(scores, f"test {dataset.measure}", both)
    if dataset.fixed and 1 < len(scores.covered) <= MAX_ENVIRONMENT_COLUMNS:
        yield _by_environment(scores)
    if any(row.has("iid") for row in scores.rows):
        yield from _iid_and_ood(scores)
    if any(row.pool.setup.method.scenario and row.choices for row in scores.rows):
        yield by_scenario(scores)
    yield from _other_metrics(scores, kinds)
    yield from _official(scores)


def _table(scores: Scores, what: str, columns: Mapping[str, Statistic]) -> Table:
    lines = [
        (row.pool.title(), [cell_of(scores, row, statistic) for statistic in columns.values()])
        for row in scores.rows
    ]
    return _of_lines(scores, what, list(columns), lines)


def _of_lines(
    scores: Scores, what: str, columns: list[str], lines: list[Line], decimals: int = 1
) -> Table:
    dataset = scores.dataset
    rule = f"model selection method: {RULES[scores.rule]}" if dataset.test_envs else "no records"
    title = ", ".join(filter(None, [f"Dataset: {dataset.label}", what, rule]))
    table = Table(title, scores.rule, columns, lines, decimals=decimals)
    if dataset.regresses:
        table.decimals, table.higher_is_better = decimals_for(table.means), False
    return table


def _size_columns(scores: Scores) -> tuple[str, dict[str, int | None]]:
    """The end of a title, and each heading with its context size."""
    if scores.dataset.uses_context:
        return " by context size", {str(size): size for size in scores.sizes}
    return "", {"Value": None}


def _by_size(scores: Scores, kind: str, metric: str) -> Table:
    ending, sizes = _size_columns(scores)
    name = scores.dataset.measure if metric == ACCURACY else metric
    over = "" if scores.complete else f" on {', '.join(map(scores.name, scores.covered))}"
    columns = {heading: Statistic(kind, size, None, metric) for heading, size in sizes.items()}
    return _table(scores, f"{_WORDS[kind]} {name}{over}{ending}", columns)


def _other_metrics(scores: Scores, kinds: Sequence[str]) -> Iterator[Table]:
    for metric in scores.metrics:
        own = [] if metric.name == scores.dataset.measure.lower() else list(kinds)
        if any(row.has("pooled", metric.name) for row in scores.rows):
            own.append("pooled")
        for kind in own:
            table = _by_size(scores, kind, metric.name)
            if metric.percent or not scores.dataset.regresses:
                table.decimals = 1 if metric.percent else 3
            yield replace(table, higher_is_better=metric.higher_is_better)


def _official(scores: Scores) -> Iterator[Table]:
    ending, sizes = _size_columns(scores)
    keys = [key for row in scores.rows for key in row.values if key.kind == "official"]
    lines = []
    for key in dict.fromkeys(key._replace(size=None) for key in keys):
        name = key.metric if key.env is None else f"{key.metric} on {scores.name(key.env)}"
        for row in scores.rows:
            cells = [cell_of(scores, row, key._replace(size=size)) for size in sizes.values()]
            lines.append((f"{name}: {row.pool.title()}", cells))
    if lines:
        table = _of_lines(scores, f"official metrics{ending}", list(sizes), lines)
        yield replace(table, row_heading="Metric: algorithm", decimals=1, higher_is_better=None)


def _by_environment(scores: Scores) -> Table:
    dataset, lines = scores.dataset, []
    for row in scores.rows:
        cells = [cell_of(scores, row, Statistic("env", env=env)) for env in dataset.test_envs]
        lines.append((row.pool.title(), [*cells, _mean_of(cells, "test environment")]))
    # DomainBed's own table keeps DomainBed's title.
    what = f"{dataset.measure} by test environment" if dataset.fixed or dataset.regresses else ""
    return _of_lines(scores, what, [*map(scores.name, dataset.test_envs), "Avg"], lines)


def _mean_of(cells: list[Cell], needs: str) -> Cell:
    """DomainBed's last column: the mean of the row's means."""
    means = [cell.mean for cell in cells if cell.mean is not None]
    if len(means) < len(cells):
        return Cell(why_empty=f"the average needs every {needs}")
    trials = set.intersection(*(set(cell.samples) for cell in cells))
    samples = {trial: [fmean(cell.samples[trial]) for cell in cells] for trial in trials}
    return Cell(sum(means) / len(means), marks=join_marks(c.marks for c in cells), samples=samples)


def iid_scopes(scores: Scores) -> Sequence[int | None]:
    """Where IID meets OOD: over all test environments, or on each if some are unlike or missing."""
    return [None] if scores.complete and not scores.dataset.separate_tests else scores.covered


def _iid_and_ood(scores: Scores) -> Iterator[Table]:
    if scores.dataset.separate_tests:
        means = {f"HM {scores.name(env)}": Statistic("hm", env=env) for env in scores.covered}
        what = "IID accuracy, and its harmonic mean (HM) with the accuracy at each shift"
        yield _table(scores, what, {"IID": Statistic("iid"), **means})
        return
    what, kinds = "IID, OOD and their harmonic mean", ["iid", "ood", "hm"]
    if scores.dataset.regresses:
        what, kinds = "IID and OOD RMSE", ["iid", "ood"]
    for env in iid_scopes(scores):
        where = "" if env is None else f" with test environment {scores.name(env)}"
        yield _table(scores, what + where, {k.upper(): Statistic(k, env=env) for k in kinds})


def scenario_of(row: RowScores) -> str:
    method = row.pool.setup.method
    return method.scenario or ("other" if method.other_context else USUAL)


def without_scenario(setup: Setup) -> Setup:
    return setup._replace(method=setup.method._replace(scenario=None, other_context=False))


def _titles(lines: Mapping[Setup, Mapping[str, RowScores]]) -> dict[Setup, str]:
    """For lines that each gather rows of one setup from several columns."""
    pools = {setup: [row.pool for row in line.values()] for setup, line in lines.items()}
    runs = {setup: [run for pool in own for run in pool.runs] for setup, own in pools.items()}
    return {setup: pools[setup][0].title(label) for setup, label in labels_of(runs).items()}


def by_scenario(scores: Scores) -> Table:
    special = [row for row in scores.rows if row.pool.setup.method.scenario]
    size = max(key.size or 0 for row in special for key in row.values if key.kind == "env")
    by_setup: dict[Setup, dict[str, RowScores]] = defaultdict(dict)
    for row in scores.rows:
        by_setup[without_scenario(row.pool.setup)][scenario_of(row)] = row
    columns = sorted(set(map(scenario_of, scores.rows)), key=lambda name: (name != USUAL, name))
    lines = [
        (title, [_scenario_cell(scores, by_setup[setup], column, size) for column in columns])
        for setup, title in _titles(by_setup).items()
    ]
    what = f"average {scores.dataset.measure} at context {size} by scenario"
    return _of_lines(scores, what, columns, lines)


def _scenario_cell(scores: Scores, line: dict[str, RowScores], column: str, size: int) -> Cell:
    ignoring = [row for row in line.values() if not row.pool.has("uses_context")]
    if column not in line and not ignoring:
        return Cell(why_empty="not scored in this scenario; `domainbed-icrm evaluate` adds it")
    row = line.get(column) or ignoring[0]
    cell = cell_of(scores, row, Statistic("avg", size))
    # A row that was not scored at size 0 is compared with the jobs that it re-scores.
    trained = {run.trained for run in row.pool.runs}
    bases = [base for base in scores.rows if trained.intersection(base.pool.runs)]
    alone = next(filter(None, (r.get("avg", 0) for r in [row, *line.values(), *bases[:1]])), {})
    adapted = row.get("avg", size)
    if trials := adapted.keys() & alone.keys():
        after = fmean(adapted[trial] for trial in trials)
        before = fmean(alone[trial] for trial in trials)
        if scores.dataset.sign * (after - before) < 0 and not math.isclose(after, before):
            cell.marks += "v"
    return cell


def _averages(group: Sequence[Scores]) -> Table:
    """DomainBed's table across datasets. Rows line up if they asked for the same."""
    by_setup: dict[Setup, dict[str, RowScores]] = defaultdict(dict)
    for scores in group:
        # Without any recorded facet, the setup would pass for one that DomainBed ran.
        asked = [row.pool.setup._replace(recorded=(("run by", OURS),)) for row in scores.rows]
        for row, setup in zip(scores.rows, asked, strict=True):
            by_setup[setup if asked.count(setup) == 1 else row.pool.setup][scores.dataset.label] = (
                row
            )
    lines = []
    for setup, title in _titles(by_setup).items():
        cells = [_dataset_average(s, by_setup[setup].get(s.dataset.label)) for s in group]
        lines.append((title, [*cells, _mean_of(cells, "dataset")]))
    rule, columns = group[0].rule, [scores.dataset.label for scores in group]
    return Table(f"Averages, model selection method: {RULES[rule]}", rule, [*columns, "Avg"], lines)


def _dataset_average(scores: Scores, row: RowScores | None) -> Cell:
    """As in the host, a trial averages whichever test environments it has; a mark says so."""
    if row is None:
        return Cell(why_empty="not run on this dataset")
    by_trial = row.across(scores.covered, "env")
    if not by_trial:
        return cell_of(scores, row, Statistic("avg"))
    cell = filled(row, {trial: fmean(values) for trial, values in by_trial.items()})
    if min(map(len, by_trial.values())) < len(scores.dataset.test_envs):
        cell.marks += "~"
    return cell


def excerpt(
    found: Sequence[Section], words: Sequence[str], columns: Sequence[str]
) -> list[Section]:
    """The tables whose titles hold all of `words`, cut down to `columns`."""

    def is_titled(table: Table) -> bool:
        return all(word.casefold() in table.title.casefold() for word in words)

    every = [table for section in found for table in section.tables]
    if not any(map(is_titled, every)):
        titles = "; ".join(table.title for table in every[:10]) or "none"
        raise UserError(f"No table's title holds {listing(map(repr, words))}. There are: {titles}.")
    kept = []
    for section in found:
        tables = [t for t in section.tables if is_titled(t) and set(columns) <= set(t.columns)]
        if tables:
            kept.append(replace(section, tables=[_narrowed(t, columns) for t in tables]))
    if not kept:
        known = listing((name for table in filter(is_titled, every) for name in table.columns), 20)
        raise UserError(f"No table has the columns {listing(columns)}. There are {known}.")
    return kept


def _narrowed(table: Table, columns: Sequence[str]) -> Table:
    if not columns:
        return table
    places = [table.columns.index(column) for column in columns]
    rows = [(label, [cells[place] for place in places]) for label, cells in table.rows]
    return replace(table, columns=list(columns), rows=rows)
