"""Figures that compare ways of adapting: along a stream, by calibration, and by cost."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from domainbed_icrm.report.figures.drawing import (
    COLUMN_WIDTH,
    add_legend,
    in_a_column,
    legend_name,
    name,
    panels,
    style,
    tiles,
)
from domainbed_icrm.report.select.scores import RowScores, Scores, estimate
from domainbed_icrm.report.tables.scenarios import scenario_of

MAX_DIAGRAMS = 16
#: A bin with a smaller share of the examples is too noisy to draw.
MIN_BIN_SHARE = 0.005


def usual_rows(scores: Scores) -> list[RowScores]:
    """Scenarios have a table of their own, and would crowd a figure."""
    return [row for row in scores.rows if not row.row.setup.method.scenario]


def _summed(row: RowScores, field: str) -> np.ndarray | None:
    tables = [getattr(choice.checkpoint, field) for choice in row.choices.values()]
    whole = tables and all(t is not None and t.shape == tables[0].shape for t in tables)
    return np.sum(tables, 0) if whole else None


def along_the_stream(scores: Scores) -> Figure | None:
    rows = [
        (row, sums) for row in scores.rows if (sums := _summed(row, "along_stream")) is not None
    ]
    if not rows:
        return None
    scenarios = list(dict.fromkeys(scenario_of(row) for row, _ in rows))
    legend = {}
    figure, every = panels(len(scenarios), 4.4 * len(scenarios), 3.6, sharey=True)
    for row, (counts, right) in rows:
        (parts,) = counts.nonzero()
        axes, its_style = every[scenarios.index(scenario_of(row))], style(scores, row)
        axes.plot(
            100 * (parts + 0.5) / len(counts), 100 * right[parts] / counts[parts], **its_style
        )
        legend[legend_name(row).replace(f" ({scenario_of(row)})", "")] = its_style
    for axes, scenario in zip(every, scenarios, strict=True):
        axes.set(title=name(scenario), xlabel="Share of the stream (%)", ylabel="Accuracy (%)")
        axes.grid()
    add_legend(figure, list(legend.items()))
    return figure


def reliability(scores: Scores) -> Figure | None:
    rows = [
        (r, sums) for r in usual_rows(scores) if (sums := _summed(r, "calibration")) is not None
    ]
    if not (rows := rows[:MAX_DIAGRAMS]):
        return None
    down, across = tiles(len(rows))
    size = (0.5 + 2.1 * across, 0.3 + 2.3 * down)
    figure = Figure(figsize=(COLUMN_WIDTH, 0.4 + 2.9 * down / across) if in_a_column() else size)
    every = figure.subplots(down, across, squeeze=False, sharex=True, sharey=True).ravel()
    for axes, (row, (counts, confidence, right)) in zip(every, rows, strict=False):
        shares, shown = counts / counts.sum(), counts >= MIN_BIN_SHARE * counts.sum()
        axes.bar(
            100 * (np.arange(len(counts)) + 0.5) / len(counts),
            100 * shares,
            90 / len(counts),
            color="0.88",
        )
        axes.plot([0, 100], [0, 100], color="0.5", linewidth=0.8)
        axes.plot(
            *(100 * sums[shown] / counts[shown] for sums in (confidence, right)),
            **style(scores, row),
        )
        axes.text(4, 88, f"ECE {100 * np.abs(confidence - right).sum() / counts.sum():.1f}")
        axes.set(title=name(legend_name(row), 24), xlim=(0, 100), ylim=(0, 102))
    for axes in every[len(rows) :]:
        axes.set_axis_off()
    figure.supxlabel("Confidence (%)", fontsize="medium")
    figure.supylabel("Accuracy (%)", fontsize="medium")
    return figure


def costs_of(row: RowScores) -> list[dict[str, Any]]:
    """Those at the row's largest context."""
    found = [choice.run.details.get("cost") for choice in row.choices.values()]
    return [cost for cost in found if cost and cost["context"] == row.largest]


def accuracy_against_cost(scores: Scores) -> Figure | None:
    rows = [row for row in usual_rows(scores) if costs_of(row) and row.get("avg")]
    rows = [row for row in rows if not row.row.setup.method.other_context]
    if len(rows) < 2:
        return None
    readers = {
        "Milliseconds per query": lambda cost: 1e3 * cost["seconds_per_query"],
        "Backbone passes per query": lambda c: c["forward_per_query"] + c["backward_per_query"],
        "Peak memory (MB)": lambda cost: cost["peak_bytes"] / 2**20,
    }
    figure, three = panels(3, 8.4, 3.2, sharey=True)
    for axes, (title, read) in zip(three, readers.items(), strict=True):
        for row in rows:
            mean, error, _ = estimate(row.get("avg").values())
            cost = max(float(np.median([read(cost) for cost in costs_of(row)])), 1e-6)
            axes.errorbar(
                cost, mean, error, **style(scores, row) | {"markersize": 6, "linestyle": ""}
            )
        axes.set(xlabel=title, xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid()
    figure.supylabel("Average accuracy (%)", fontsize="medium")
    add_legend(figure, [(legend_name(row), style(scores, row) | {"linestyle": ""}) for row in rows])
    return figure
