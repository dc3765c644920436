"""What every figure shares: its look, and a line style for each row."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.report.select.scores import RowScores, Scores
from domainbed_icrm.report.tables.cells import marks_of
from domainbed_icrm.report.tables.formats import printable
from domainbed_icrm.report.tables.sections import row_title

_LOOK: Any = {
    # A name such as "$5_a$" is text, not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    # Publishers refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.92",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
# The first six are safe for colour-blind readers; the markers tell the rest apart too.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294"),
    *("#8c510a", "#e7298a", "#7f7f7f", "#9aa11b", "#a50f15", "#1b2a80"),
)
_MARKERS = "os^Dv<>PX*h"


@contextmanager
def look() -> Iterator[None]:
    with mpl.rc_context(_LOOK):
        yield


def name(text: str, width: int = 40) -> str:
    """A user's name, folded so that it cannot squeeze the axes away."""
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")


def legend_name(row: RowScores) -> str:
    return name(row_title(row) + marks_of(row.troubled()))


def style(scores: Scores, row: RowScores) -> dict[str, Any]:
    """The same in every figure of an experiment. The baseline is black; no context is dashed."""
    rows = scores.experiment.rows
    erm = rows[0].setup.method.algorithm == BASELINE
    position = rows.index(row.row) - erm
    return {
        "color": "black" if position < 0 else COLOURS[position % len(COLOURS)],
        "marker": _MARKERS[position % len(_MARKERS)],
        "markersize": 4,
        "linewidth": 1.4,
        "linestyle": "-" if row.row.has("uses_context") else "--",
    }


def add_legend(figure: Figure, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """To the right of the axes, in a figure that grows to hold it."""
    labels = [label for label, _ in entries]
    lines = "\n".join(labels).splitlines()
    width, height = figure.get_size_inches()
    figure.set_size_inches(
        width + 0.7 + 0.07 * max(map(len, lines)), max(height, 0.6 + 0.2 * len(lines))
    )
    handles = [Line2D([], [], **its_style) for _, its_style in entries]
    figure.legend(handles, labels, loc="outside right center", handlelength=2.6)
