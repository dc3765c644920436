"""`--bold`: in each column, the best cell and those that cannot be told from it."""

from dataclasses import replace

import numpy as np

from domainbed_icrm.report.tables.cells import Cell, Table
from domainbed_icrm.report.tables.gains import LEVEL, MIN_TRIALS, paired_interval


def embolden(table: Table) -> None:
    if table.higher_is_better is None:
        return
    sign, untested = 1 if table.higher_is_better else -1, False
    for column in range(len(table.columns) - 1):
        rivals = [cells for _, cells in table.rows if cells[column].samples]
        if len(rivals) < 2:
            continue
        best = max((cells[column] for cells in rivals), key=lambda c: sign * (c.mean or 0))
        for cells in rivals:
            interval = (0, 0) if cells[column].mean == best.mean else _gap(best, cells[column])
            untested |= interval is None
            if interval and interval[0] <= 0 <= interval[1]:
                cells[column] = replace(cells[column], bold=True)
        table.bold_means = (
            f"Bold: the best of its column, and those whose paired {LEVEL:.0%} interval against it "
            "holds zero."
        )
    if untested:
        table.bold_means += (
            f" Cells that share fewer than {MIN_TRIALS} trials with it are untested."
        )


def _gap(best: Cell, other: Cell) -> tuple[float, float] | None:
    trials = sorted(best.samples.keys() & other.samples.keys())
    if len({len(cell.samples[trial]) for cell in (best, other) for trial in trials}) > 1:
        return None  # A metric is defined in other environments for the one than for the other.
    return paired_interval(
        np.array([np.subtract(best.samples[t], other.samples[t]) for t in trials])
    )
