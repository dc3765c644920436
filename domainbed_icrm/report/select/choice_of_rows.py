"""`--rows` and `--rename`: which rows the tables and figures show, in what order, by what names."""

from collections.abc import Sequence

from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.report.select.grouping import Row
from domainbed_icrm.report.select.results import Results


def named_by(name: str, rows: Sequence[Row]) -> list[Row]:
    """The row with that label, or else all whose label goes on from it with a bracket."""
    exact = [row for row in rows if row.label == name]
    return exact or [row for row in rows if row.label.startswith((f"{name} (", f"{name} ["))]


def arrange(results: Results, names: Sequence[str], renames: Sequence[Sequence[str]]) -> None:
    rows = [row for experiment in results.experiments for row in experiment.rows]
    for name in [*names, *(old for old, _ in renames)]:
        if not named_by(name, rows):
            raise no_such_row(name, rows)
    for row in rows:
        row.renames = {old: new for old, new in renames}  # noqa: C416
    for experiment in results.experiments:
        if names:
            chosen = (row for name in names for row in named_by(name, experiment.rows))
            experiment.rows = list(dict.fromkeys(chosen))
        shown = [row.shown() for row in experiment.rows]
        if twice := [label for label in shown if shown.count(label) > 1]:
            raise UserError(f"--rename gives two rows of {experiment.label} the name {twice[0]!r}.")
        for scores in results.of(experiment):
            scored = {own.row: own for own in scores.rows}
            scores.rows = [scored[row] for row in experiment.rows if row in scored]
    results.scores = [scores for scores in results.scores if scores.experiment.rows]


def no_such_row(name: str, rows: Sequence[Row]) -> UserError:
    labels = [row.label for row in rows]
    return UserError(
        f"There is no row {name!r}.{nearest(name, labels)} There are {listing(labels, 20)}."
    )
