"""Methods by scenarios, with a mark where adapting does harm."""

from collections import defaultdict
from dataclasses import replace

from domainbed_icrm.report.select.scores import RowScores, Scores, estimate
from domainbed_icrm.report.select.setups import Setup, distinct_labels, method_name
from domainbed_icrm.report.tables.cells import Cell, cell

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
    worse = estimate([adapted[trial] - alone[trial] for trial in trials]).mean < -1e-9
    return replace(found, marks=found.marks + "v" * worse)


def _of_base(scores: Scores, row: RowScores) -> dict[int, float]:
    """For a row that was not scored at size 0: the row of the jobs that it re-scores."""
    trained = {run.trained for run in row.row.runs}
    base = next((r for r in scores.rows if trained.intersection(r.row.runs)), None)
    return base.get("avg", 0) if base else {}
