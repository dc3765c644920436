"""The figures that need only records. Each gives None where there is nothing to draw."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from domainbed_icrm.core import registry
from domainbed_icrm.report.cells import marks_of
from domainbed_icrm.report.drawing import (
    COLUMN_WIDTH,
    add_legend,
    in_a_column,
    legend_name,
    name,
    panels,
    style,
    tiles,
)
from domainbed_icrm.report.runs import Checkpoint, Run
from domainbed_icrm.report.scores import ByTrial, RowScores, Scores, estimate
from domainbed_icrm.report.tables import scenario_of

MAX_DIAGRAMS = 16
#: A bin with a smaller share of the examples is too noisy to draw.
MIN_BIN_SHARE = 0.005


def usual_rows(scores: Scores) -> list[RowScores]:
    """Scenarios have a table of their own, and would crowd a figure."""
    return [row for row in scores.rows if not row.row.setup.method.scenario]


def axis_of(scores: Scores, which: str = "") -> str:
    title = f"{which} {scores.experiment.measure}".strip()
    return title[0].upper() + title[1:] + " (%)" * (not scores.experiment.regresses)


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
    """The costs at the row's largest context."""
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
        low, high = axes.get_xlim()
        # At most five labels fit, and a range within one power of ten has no round logarithm.
        ticks = LogLocator(subs=(1, 3) if high < 100 * low else (1,), numticks=5)
        axes.xaxis.set_major_locator(MaxNLocator(3) if high < 10 * low else ticks)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid()
    figure.supylabel(axis_of(scores, "Average"), fontsize="medium")
    add_legend(figure, [(legend_name(row), style(scores, row) | {"linestyle": ""}) for row in rows])
    return figure


MAX_HEAT_ENVIRONMENTS = 60
MAX_HEAT_ROWS = 16
#: Up to this many context sizes each get a tick, and a number in the heat map.
FEW_SIZES = 8


def _sizes(row: RowScores) -> list[int]:
    return sorted(key.size for key in row.values if key.metric == "avg")


def _mean(values: ByTrial) -> float:
    return estimate(values.values()).mean if values else math.nan


def context_curves(scores: Scores) -> Figure | None:
    rows = [row for row in usual_rows(scores) if _sizes(row)]
    if not rows or not scores.experiment.uses_context:
        return None
    titles = {"avg": "Average", "worst": "Worst environment"}
    if len(scores.covered) == 1:
        titles = {"avg": name(f"Test environment {scores.names(scores.covered)[0]}")}
    figure, both = panels(len(titles), 3.7 * len(titles), 3.4 + 0.08 * min(len(rows), 20))
    for axes, (metric, title) in zip(both, titles.items(), strict=True):
        for row in rows:
            sizes, its_style = _sizes(row), style(scores, row)
            mean, error, _ = np.array([estimate(row.get(metric, s).values()) for s in sizes]).T
            axes.plot(sizes, mean, markevery=max(1, len(sizes) // FEW_SIZES), **its_style)
            band = {"color": its_style["color"], "alpha": 0.18 if len(rows) < 8 else 0.08}
            axes.fill_between(sizes, mean - error, mean + error, linewidth=0, **band)
        axes.set(title=title, xlabel="Context size", ylabel=axis_of(scores))
        axes.grid()
        closest = min(np.diff(scores.sizes), default=math.inf)
        if len(scores.sizes) <= FEW_SIZES and closest > max(scores.sizes) / 16:
            axes.set_xticks(scores.sizes)
    rows.sort(key=lambda row: -scores.experiment.sign * _mean(row.get("avg", _sizes(row)[-1])))
    add_legend(figure, [(legend_name(row), style(scores, row)) for row in rows])
    return figure


def heat_limits() -> tuple[int, int]:
    """The most environments and methods. A column must fit its page."""
    return (20, 4) if in_a_column() else (MAX_HEAT_ENVIRONMENTS, MAX_HEAT_ROWS)


def heat_map(scores: Scores) -> Figure | None:
    most_environments, most_rows = heat_limits()
    rows = [r for r in usual_rows(scores) if _sizes(r) and r.row.has("uses_context")][:most_rows]
    if not rows or len(scores.covered) < 2:
        return None
    grids = [
        np.array([[_mean(row.get("env", s, env)) for s in _sizes(row)] for env in scores.covered])
        for row in rows
    ]
    regresses, sign = scores.experiment.regresses, scores.experiment.sign
    hardest = np.argsort(sign * np.mean([grid[:, 0] for grid in grids], axis=0), kind="stable")
    hardest = hardest[:most_environments]
    grids = [grid[hardest] for grid in grids]
    names = [name(n, 24) for n in scores.names(scores.covered[i] for i in hardest)]
    changes = [
        100 * (1 - grid / grid[:, :1].clip(1e-30)) if regresses else grid - grid[:, :1]
        for grid in grids
    ]
    scale = _scale(np.concatenate([change.ravel() for change in changes]))
    down, across = tiles(len(rows))
    line = (0.125 if in_a_column() else 0.17) * max(label.count("\n") + 1 for label in names)
    width = COLUMN_WIDTH if in_a_column() else 2.2 + 2.2 * across
    figure = Figure(figsize=(width, down * (1.1 + line * max(len(names), 8))))
    every = figure.subplots(down, across, squeeze=False, sharey=True).ravel()
    room = 5 if in_a_column() and across > 1 else FEW_SIZES
    for axes, row, grid, change in zip(every, rows, grids, changes, strict=False):
        image = axes.imshow(change, cmap="RdBu", norm=scale, aspect="auto")
        sizes = _sizes(row)
        ticks = range(0, len(sizes), math.ceil(len(sizes) / room))
        axes.set_xticks(ticks, [str(sizes[i]) for i in ticks], fontsize="small")
        axes.set(title=name(legend_name(row), 18 if room == 5 else 26), xlabel="Context size")
        for (y, x), accuracy in np.ndenumerate(grid):
            if len(sizes) <= room:
                colour = "white" if abs(float(scale(change[y, x])) - 0.5) > 0.3 else "black"
                shown = f"{accuracy:.2g}" if regresses and accuracy < 10 else f"{accuracy:.0f}"
                text = axes.text(x, y, shown, ha="center", va="center", color=colour)
                text.set(fontsize=7, in_layout=False)
    every[0].set_yticks(range(len(names)), names, fontsize=7)
    for axes in every[::across]:
        axes.tick_params(axis="y", labelsize=7)
        axes.set_ylabel("" if in_a_column() else "Test environment")
    for axes in every[len(rows) :]:
        axes.set_axis_off()
    beside, side = (every[-across:], "bottom") if in_a_column() else (every[:across], "right")
    steps = [step for step in (1, 2, 5, 10, 20, 50) if scale.linthresh / 2 <= step <= scale.vmax]
    ticks_at = [0, *(sign * step for step in steps[:: 1 + (len(steps) > 3)] for sign in (1, -1))]
    bar = figure.colorbar(image, ax=beside, location=side, shrink=0.8, aspect=30, pad=0.02)
    bar.set_ticks(ticks_at, labels=[f"{tick:g}" for tick in ticks_at])
    bar.minorticks_off()
    bar.set_label("Fall in RMSE (%)" if regresses else "Change (points)")
    return figure


def _scale(changes: np.ndarray) -> Any:
    """Even over the bulk of the cells and logarithmic beyond, so that none is off the scale."""
    bulk, largest = (max(1.0, float(np.nanpercentile(np.abs(changes), q))) for q in (75, 100))
    return SymLogNorm(min(bulk, 0.9 * largest), linscale=0.6, vmin=-largest, vmax=largest)


def training_curves(scores: Scores) -> Figure | None:
    chosen = [
        (row, runs)
        for row in scores.rows
        if (runs := [choice.run for choice in row.choices.values() if not choice.run.trained])
    ]
    kept = scores.experiment.kept
    readers: dict[str, Callable[[Checkpoint], float | None]] = {
        "Training loss": lambda c: c.loss,
        axis_of(scores, "Validation"): lambda c: None if c.score is None else 100 * kept(c.score),
        axis_of(scores, "Test"): lambda c: 100 * kept(float(c.accuracy[:, -1].mean())),
    }
    if not chosen:
        return None
    figure, three = panels(3, 8.4, 3.2, sharex=True)
    for axes, (title, read) in zip(three, readers.items(), strict=True):
        shown: list[float] = []
        for row, runs in chosen:
            steps, values = _mean_curve(runs, read)
            if title != "Training loss" and len(steps) > 2 and steps[0] == 0:
                del steps[0], values[0]  # Chance accuracy would flatten the rest.
            axes.plot(steps, values, markevery=max(1, len(steps) // 6), **style(scores, row))
            shown += values
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid()
        if not shown:
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
        elif title == "Training loss" and min(shown) > 0 and max(shown) > 30 * min(shown):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
    add_legend(figure, [(legend_name(row), style(scores, row)) for row, _ in chosen])
    return figure


def _mean_curve(
    runs: Sequence[Run], read: Callable[[Checkpoint], float | None]
) -> tuple[list[int], list[float]]:
    """Only the steps that all runs have, or one that stopped early would bend the curve."""
    by_step = defaultdict(list)
    for checkpoint in (checkpoint for run in runs for checkpoint in run.checkpoints):
        if (value := read(checkpoint)) is not None and math.isfinite(value):
            by_step[checkpoint.step].append(value)
    steps = sorted(step for step, values in by_step.items() if len(values) == len(runs))
    return steps, [float(np.mean(by_step[step])) for step in steps]


def adapter_curves(rows: Sequence[RowScores]) -> list[list[tuple[float | None, RowScores]]]:
    """The rows in groups that differ only in the adapter rate, each in order of that rate."""
    groups: dict[object, list[tuple[float | None, RowScores]]] = defaultdict(list)
    for row in rows:
        setup = row.row.setup
        wrapper = registry.wrapper_of(setup.method.algorithm)
        dial = (wrapper and wrapper.dial) or ""
        rates = {choice.run.hparams.get(dial) for choice in row.choices.values()}
        if len(rates) == 1 and None not in rates:
            rest = tuple(facet for facet in setup.asked if facet[0] != dial)
            groups[setup._replace(asked=rest)].append((rates.pop(), row))
        else:
            groups[row.row].append((None, row))
    return [sorted(group, key=lambda point: point[0] or 0) for group in groups.values()]


def iid_against_ood(scores: Scores, env: int | None) -> Figure | None:
    rows = [row for row in scores.rows if row.get("hm", env=env)]
    if not rows:
        return None
    figure, [axes] = panels(1, 5.0, 4.4)
    entries = []
    for curve in adapter_curves(rows):
        first = curve[0][1]
        iid, ood = (
            np.array([estimate(row.get(metric, env=env).values()) for _, row in curve])
            for metric in ("iid", "ood")
        )
        joined = len(curve) > 1
        its_style = style(scores, first)
        its_style.update(markersize=6, linestyle="-" if joined else "")
        axes.errorbar(iid[:, 0], ood[:, 0], ood[:, 1], iid[:, 1], elinewidth=0.7, **its_style)
        label = legend_name(first)
        if joined:
            label = _curve_name(first)
            for (rate, row), x, y in zip(curve, iid[:, 0], ood[:, 0], strict=True):
                text = f"{rate:g}{marks_of(row.troubled(env))}"
                note = axes.annotate(text, (x, y), (5, 5), textcoords="offset points")
                note.set(color=its_style["color"], fontsize=7)
        entries.append((label, its_style))
    axes.margins(0.12)
    axes.set(xlabel="IID accuracy (%)", ylabel="OOD accuracy (%)")
    _harmonic_contours(axes)
    add_legend(figure, entries)
    return figure


def _curve_name(row: RowScores) -> str:
    method, _, facets = row.row.shown().removesuffix("]").partition(" [")
    rest = [facet for facet in facets.split(", ") if facet and not facet.startswith("map_lr=")]
    return name(method + f" [{', '.join(rest)}]" * bool(rest) + ", by adapter rate")


def _harmonic_contours(axes: Axes) -> None:
    limits = axes.get_xlim(), axes.get_ylim()
    iid, ood = np.meshgrid(*(np.linspace(max(low, 1e-6), high, 60) for low, high in limits))
    means = 2 * iid * ood / (iid + ood)
    lines = axes.contour(iid, ood, means, 5, colors="0.75", linewidths=0.6, zorder=0)
    axes.clabel(lines, fmt="HM %g", fontsize=7, colors="0.45", zorder=1)
    axes.set(xlim=limits[0], ylim=limits[1])
