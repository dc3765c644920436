"""What every figure shares: its look, and a line style for each row."""

import math
import textwrap
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.report.formats import printable
from domainbed_icrm.report.scores import RowScores, Scores
from domainbed_icrm.report.setups import Setup

#: Inches. That of the common two-column styles.
COLUMN_WIDTH = 3.25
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
    "figure.figsize": (6.4, 4.8),
}
_IN_A_COLUMN: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7.5,
    "figure.figsize": (COLUMN_WIDTH, 2.4),
}
# The first six are safe for colour-blind readers; the markers tell the rest apart too.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#7b3294"),
    *("#8c510a", "#e7298a", "#7f7f7f", "#9aa11b", "#a50f15", "#1b2a80", "#00a5b5"),
    *("#005a32", "#b39ddb", "#ff8a65"),
)
#: For the methods of other packages.
_MORE_COLOURS = ("#c2185b", "#33691e", "#5e35b1", "#00695c", "#bf8f00", "#546e7a", "#e53935")
_MARKERS = "os^Dv<>PX*h"


@dataclass
class Plot:
    #: The start of its files' names.
    kind: str
    title: str
    #: None if it is left out; `caption` then says why.
    figure: Figure | None
    caption: str
    #: Tells apart the files of one kind.
    suffix: str = ""


def look(*, column: bool = False) -> AbstractContextManager[None]:
    """With `column`, figures are drawn at the width of a column, to be included unscaled."""
    return mpl.rc_context(_LOOK | _IN_A_COLUMN if column else _LOOK)


def in_a_column() -> bool:
    return mpl.rcParams["figure.figsize"][0] == COLUMN_WIDTH


def panels(count: int, width: float, height: float, **shared: Any) -> tuple[Figure, np.ndarray]:
    """Side by side in a figure of that size; in a column, one above the other."""
    if in_a_column():
        figure = Figure(figsize=(COLUMN_WIDTH, 0.7 + 1.65 * count))
        return figure, figure.subplots(count, 1, squeeze=False, **shared)[:, 0]
    figure = Figure(figsize=(width, height))
    return figure, figure.subplots(1, count, squeeze=False, **shared)[0]


def tiles(count: int, **shared: Any) -> tuple[Figure, np.ndarray]:
    """A figure, and its axes [down, across], of which `count` are shown."""
    figure, down = Figure(), math.ceil(count / (2 if in_a_column() else 4))
    grid = figure.subplots(down, math.ceil(count / down), squeeze=False, **shared)
    for axes in grid.flat[count:]:
        axes.set_axis_off()
    return figure, grid


def folded(text: str, width: int = 40) -> str:
    """A user's name, folded so that it cannot squeeze the axes away."""
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")


def legend_name(row: RowScores, label: str | None = None) -> str:
    return folded(row.pool.title(label) + row.marks())


def style(scores: Scores, row: RowScores) -> dict[str, Any]:
    """A method has its colour in every report, and further rows of it have shades of that."""

    def variant_of(setup: Setup) -> Setup:
        return setup._replace(method=setup.method._replace(scenario=None))

    algorithm = row.pool.setup.method.algorithm
    setups = [
        pool.setup for pool in scores.dataset.pools if pool.setup.method.algorithm == algorithm
    ]
    variant = list(dict.fromkeys(map(variant_of, setups))).index(variant_of(row.pool.setup))
    colour, number = _colour_of(algorithm)
    # The shades go toward white and black in turn, but black can only get lighter.
    toward = 1.0 if variant % 2 or colour == "black" else 0.0
    share = 0.65 * (1 - 0.5 ** (variant if colour == "black" else (variant + 1) // 2))
    return {
        "color": to_hex(np.array(to_rgb(colour)) * (1 - share) + share * toward),
        "marker": _MARKERS[(number + variant) % len(_MARKERS)],
        "markersize": 4,
        "linewidth": 1.4,
        "linestyle": "-" if row.pool.has("uses_context") else "--",
    }


def _colour_of(algorithm: str) -> tuple[str, int]:
    """By its name alone, with a number for its marker. The baseline is black."""
    plain = registry.unmarked(algorithm)
    entries = registry.owned_entries("algorithm")
    own = [e.name for owner, e in entries if owner == registry.DISTRIBUTION and e.name != BASELINE]
    if plain == BASELINE:
        return "black", -1
    if plain in own:
        return COLOURS[own.index(plain) % len(COLOURS)], own.index(plain)
    number = zlib.crc32(plain.encode(errors="replace"))
    return _MORE_COLOURS[number % len(_MORE_COLOURS)], number


def add_legend(figure: Figure, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """To the right of the axes, or in a column below them, in a figure that grows to hold it."""
    labels = [label for label, _ in entries]
    lines = "\n".join(labels).splitlines()
    longest, (width, height) = max(map(len, lines)), figure.get_size_inches()
    handles = [Line2D([], [], **its_style) for _, its_style in entries]
    if in_a_column():
        across = max(1, min(len(labels), int(width / (0.5 + 0.062 * longest))))
        figure.set_size_inches(width, height + 0.1 + 0.16 * math.ceil(len(lines) / across))
        figure.legend(handles, labels, loc="outside lower center", ncols=across, columnspacing=1)
        return
    figure.set_size_inches(width + 0.7 + 0.07 * longest, max(height, 0.6 + 0.2 * len(lines)))
    figure.legend(handles, labels, loc="outside right center", handlelength=2.6)
