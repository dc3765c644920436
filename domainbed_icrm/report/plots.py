"""The figures that need only records. Each gives None where there is nothing to draw."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import SymLogNorm
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, MaxNLocator

from domainbed_icrm import registry
from domainbed_icrm.core.records import Cost
from domainbed_icrm.errors import listing
from domainbed_icrm.registry.backbones import is_frozen_encoder
from domainbed_icrm.report.drawing import (
    COLUMN_WIDTH,
    Plot,
    add_legend,
    folded,
    in_a_column,
    legend_name,
    panels,
    style,
    tiles,
)
from domainbed_icrm.report.runs import Checkpoint, Run
from domainbed_icrm.report.scores import RowScores, Scores, estimate
from domainbed_icrm.report.setups import Setup, labels_of
from domainbed_icrm.report.tables import iid_scopes, scenario_of, without_scenario

MAX_TILES = 16
MAX_HEAT_ENVIRONMENTS = 60
#: Up to this many context sizes each get a tick, and a number in the heat map.
FEW_SIZES = 8
#: A bin with a smaller share of the examples is too noisy to draw.
MIN_BIN_SHARE = 0.005


def record_figures(scores: Scores) -> Iterator[Plot]:
    for draw in (context_curves, heat_map, training_curves, along_the_stream, reliability, cost):
        if plot := draw(scores):
            yield plot
    yield from filter(None, (iid_against_ood(scores, env) for env in iid_scopes(scores)))


def _usual_rows(scores: Scores) -> list[RowScores]:
    """Scenarios have a table of their own, and would crowd a figure."""
    return [row for row in scores.rows if not row.pool.setup.method.scenario]


def _measure(scores: Scores) -> str:
    return "RMSE" if scores.dataset.regresses else "Accuracy"


def _axis_label(scores: Scores, which: str = "") -> str:
    label = f"{which} {scores.dataset.measure}" if which else _measure(scores)
    return label if scores.dataset.regresses else f"{label} (%)"


def _plain_ticks(axis: Axis) -> None:
    """A logarithmic axis would label them in mathematics, which is turned off."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _sizes(row: RowScores) -> list[int]:
    return sorted({key.size or 0 for key in row.values if key.kind == "avg"})


def _curve(row: RowScores, kind: str, env: int | None = None) -> np.ndarray:
    """[mean, standard error or count; context size]"""
    return np.array([estimate(row.get(kind, size, env)) for size in _sizes(row)]).T


def context_curves(scores: Scores) -> Plot | None:
    rows = [row for row in _usual_rows(scores) if _sizes(row)]
    if not rows or not scores.dataset.uses_context:
        return None
    titles = {"avg": "Average", "worst": "Worst environment"}
    if len(scores.covered) == 1:
        titles = {"avg": folded(f"Test environment {scores.name(scores.covered[0])}")}
    figure, both = panels(len(titles), 3.7 * len(titles), 3.4 + 0.08 * min(len(rows), 20))
    for axes, (kind, title) in zip(both, titles.items(), strict=True):
        for row in rows:
            sizes, line, (mean, error, _) = _sizes(row), style(scores, row), _curve(row, kind)
            axes.plot(sizes, mean, markevery=max(1, len(sizes) // FEW_SIZES), **line)
            band = {"color": line["color"], "alpha": 0.18 if len(rows) < 8 else 0.08}
            axes.fill_between(sizes, mean - error, mean + error, linewidth=0, **band)
        axes.set(title=title, xlabel="Context size", ylabel=_axis_label(scores))
        axes.grid()
        closest = min(np.diff(scores.sizes), default=math.inf)
        if len(scores.sizes) <= FEW_SIZES and closest > max(scores.sizes) / 16:
            axes.set_xticks(scores.sizes)
    rows.sort(key=lambda row: -scores.dataset.sign * _curve(row, "avg")[0, -1])
    add_legend(figure, [(legend_name(row), style(scores, row)) for row in rows])
    caption = (
        "Bands are one standard error over trials. Dashed lines are methods that ignore context. "
        f"The legend is in order of average {scores.dataset.measure} at the end of the curve."
    )
    return Plot("context", f"{_measure(scores)} against context size", figure, caption)


def heat_map(scores: Scores) -> Plot | None:
    narrow = in_a_column()  # A column must fit its page.
    max_envs, max_rows = (20, 4) if narrow else (MAX_HEAT_ENVIRONMENTS, MAX_TILES)
    rows = [r for r in _usual_rows(scores) if _sizes(r) and r.pool.has("uses_context")][:max_rows]
    if not rows or len(scores.covered) < 2:
        return None
    names, means, changes = _hardest_environments(scores, rows, max_envs)
    scale = _scale(np.concatenate(changes, axis=None))
    figure, grid = tiles(len(rows), sharey=True)
    down, across = grid.shape
    line = (0.125 if narrow else 0.17) * max(len(label.splitlines()) for label in names)
    width = COLUMN_WIDTH if narrow else 2.2 + 2.2 * across
    figure.set_size_inches(width, down * (1.1 + line * max(len(names), 8)))
    max_ticks, title_width = (5, 18) if narrow and across > 1 else (FEW_SIZES, 26)
    for axes, row, mean, change in zip(grid.flat, rows, means, changes, strict=False):
        image = axes.imshow(change, cmap="RdBu", norm=scale, aspect="auto")
        sizes = _sizes(row)
        every = math.ceil(len(sizes) / max_ticks)
        axes.set_xticks(range(0, len(sizes), every), map(str, sizes[::every]), fontsize="small")
        axes.set_yticks(range(len(names)), names, fontsize=7)
        axes.set(title=folded(legend_name(row), title_width), xlabel="Context size")
        if every == 1:
            _write_numbers(scores, axes, mean, scale(change))
    for axes in grid[:, 0]:
        axes.set_ylabel("" if narrow else "Test environment")
    _add_colour_bar(scores, image, scale, grid)
    caption = (
        f"Numbers are the {scores.dataset.measure}, averaged over trials; colour is the change "
        "from the first column, on a scale that compresses large ones. The hardest environments "
        "come first. Methods that ignore context are left out, as is anything past "
        f"{max_envs} environments or {max_rows} methods."
    )
    return Plot("heatmap", "Environments by context size", figure, caption)


def _hardest_environments(
    scores: Scores, rows: Sequence[RowScores], count: int
) -> tuple[list[str], list[np.ndarray], list[np.ndarray]]:
    """Their names; and for each row, its means and their changes as [environment, size]."""
    means = [np.array([_curve(row, "env", env)[0] for env in scores.covered]) for row in rows]
    ease = scores.dataset.sign * np.mean([own[:, 0] for own in means], axis=0)
    hardest = np.argsort(ease, kind="stable")[:count]
    names = [folded(scores.name(scores.covered[i]), 24) for i in hardest]
    means = [own[hardest] for own in means]
    if scores.dataset.regresses:
        return names, means, [100 * (1 - own / own[:, :1].clip(1e-30)) for own in means]
    return names, means, [own - own[:, :1] for own in means]


def _scale(changes: np.ndarray) -> SymLogNorm:
    """Even over the bulk of the cells and logarithmic beyond, so that none is off the scale."""
    bulk, largest = np.percentile(np.abs(changes), [75, 100]).clip(1)
    return SymLogNorm(min(bulk, 0.9 * largest), 0.6, -largest, largest)


def _write_numbers(scores: Scores, axes: Axes, means: np.ndarray, shades: np.ndarray) -> None:
    for (y, x), mean in np.ndenumerate(means):
        colour = "white" if abs(shades[y, x] - 0.5) > 0.3 else "black"
        text = f"{mean:.2g}" if scores.dataset.regresses and mean < 10 else f"{mean:.0f}"
        axes.text(x, y, text, ha="center", va="center", color=colour, fontsize=7, in_layout=False)


def _add_colour_bar(scores: Scores, image: AxesImage, scale: SymLogNorm, grid: np.ndarray) -> None:
    steps = [s for s in (1, 2, 5, 10, 20, 50) if scale.linthresh / 2 <= s <= (scale.vmax or 0)]
    if len(steps) > 3:
        steps = steps[::2]
    beside, side = (grid[-1], "bottom") if in_a_column() else (grid[0], "right")
    bar = beside[0].figure.colorbar(
        image, ax=beside, location=side, shrink=0.8, aspect=30, pad=0.02
    )
    ticks = [0, *steps, *(-step for step in steps)]
    bar.set_ticks(ticks, labels=map(str, ticks))
    bar.minorticks_off()
    bar.set_label("Fall in RMSE (%)" if scores.dataset.regresses else "Change (points)")


def training_curves(scores: Scores) -> Plot | None:
    rows = [row for row in scores.rows if row.choices and not row.pool.runs[0].trained]
    if not rows:
        return None
    figure, (loss, validation, test) = panels(3, 8.4, 3.2, sharex=True)
    for axes, title, read in [
        (loss, "Training loss", lambda c: c.loss),
        (validation, _axis_label(scores, "Validation"), lambda c: c.validation),
        (test, _axis_label(scores, "Test"), lambda c: c.accuracy[:, -1].mean()),
    ]:
        shown: list[float] = []
        for row in rows:
            steps, values = _mean_curve([choice.run for choice in row.choices.values()], read)
            if axes is not loss:
                start = int(len(steps) > 2 and steps[0] == 0)  # Chance would flatten the rest.
                steps, values = steps[start:], 100 * scores.dataset.factor * values[start:]
            axes.plot(steps, values, markevery=max(1, len(steps) // 6), **style(scores, row))
            shown.extend(values)
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid()
        if not shown:
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
        elif axes is loss and 0 < 30 * min(shown) < max(shown):
            axes.set_yscale("log")
            _plain_ticks(axes.yaxis)
    add_legend(figure, [(legend_name(row), style(scores, row)) for row in rows])
    caption = (
        f"The mean over the chosen jobs, at the largest context. {_measure(scores)} at step 0 is "
        "left out if two more checkpoints follow. A loss is the mean since the checkpoint before. "
        "Each method has its own objective, so losses compare within a method only."
    )
    return Plot("training", "Training curves", figure, caption)


def _mean_curve(
    runs: Sequence[Run], read: Callable[[Checkpoint], float | None]
) -> tuple[list[int], np.ndarray]:
    """Only the steps that all runs have, or one that stopped early would bend the curve."""
    by_step = defaultdict(list)
    for checkpoint in (checkpoint for run in runs for checkpoint in run.checkpoints):
        value = read(checkpoint)
        if value is not None and math.isfinite(value):
            by_step[checkpoint.step].append(value)
    steps = sorted(step for step, values in by_step.items() if len(values) == len(runs))
    return steps, np.array([np.mean(by_step[step]) for step in steps])


def _summed(rows: Sequence[RowScores], curve: str) -> dict[RowScores, np.ndarray]:
    """Over the chosen checkpoints, for the rows in which all of those have that curve."""
    found = {}
    for row in rows:
        kept = [choice.checkpoint.arrays for choice in row.choices.values()]
        arrays = [own["curves", curve] for own in kept if ("curves", curve) in own]
        if len(arrays) == len(kept) and len({array.shape for array in arrays}) == 1:
            found[row] = np.sum(arrays, axis=0)
    return found


def along_the_stream(scores: Scores) -> Plot | None:
    if not (sums := _summed(scores.rows, "along_stream")):
        return None
    scenarios = list(dict.fromkeys(map(scenario_of, sums)))
    labels = labels_of({without_scenario(row.pool.setup): row.pool.runs for row in scores.rows})
    figure, every = panels(len(scenarios), 4.4 * len(scenarios), 3.6, sharey=True)
    legend = {}
    for row, (counts, right) in sums.items():
        (parts,) = counts.nonzero()
        axes, line = every[scenarios.index(scenario_of(row))], style(scores, row)
        axes.plot(100 * (parts + 0.5) / len(counts), 100 * right[parts] / counts[parts], **line)
        legend[legend_name(row, labels[without_scenario(row.pool.setup)])] = line
    for axes, scenario in zip(every, scenarios, strict=True):
        axes.set(title=folded(scenario), xlabel="Share of the stream (%)", ylabel="Accuracy (%)")
        axes.grid()
    add_legend(figure, list(legend.items()))
    caption = (
        "Each point is a twentieth of the stream, over all trials, at the largest batch size. "
        "Where a stream runs through several environments, some are harder for every method."
    )
    return Plot("stream", "Accuracy along the stream", figure, caption)


def reliability(scores: Scores) -> Plot | None:
    if not (sums := list(_summed(_usual_rows(scores), "calibration").items())[:MAX_TILES]):
        return None
    figure, grid = tiles(len(sums), sharex=True, sharey=True)
    down, across = grid.shape
    if in_a_column():
        figure.set_size_inches(COLUMN_WIDTH, 0.4 + 2.9 * down / across)
    else:
        figure.set_size_inches(0.5 + 2.1 * across, 0.3 + 2.3 * down)
    for axes, (row, (counts, confidence, right)) in zip(grid.flat, sums, strict=False):
        width, shares = 100 / len(counts), counts / counts.sum()
        axes.bar(width * (np.arange(len(counts)) + 0.5), 100 * shares, 0.9 * width, color="0.88")
        axes.plot([0, 100], [0, 100], color="0.5", linewidth=0.8)
        shown = shares >= MIN_BIN_SHARE
        x, y = 100 * np.array([confidence, right])[:, shown] / counts[shown]
        axes.plot(x, y, **style(scores, row))
        axes.text(4, 88, f"ECE {100 * np.abs(confidence - right).sum() / counts.sum():.1f}")
        axes.set(title=folded(legend_name(row), 24), xlim=(0, 100), ylim=(0, 102))
    figure.supxlabel("Confidence (%)", fontsize="medium")
    figure.supylabel("Accuracy (%)", fontsize="medium")
    caption = (
        "All test examples of all trials, at the largest context. Below the diagonal a method "
        "is too sure. Bars are the share of the examples in each bin. This ECE is over all of "
        "them, and so lower than the mean of the environments' own."
    )
    return Plot("reliability", "Reliability", figure, caption)


_COSTS: dict[str, Callable[[Cost], float]] = {
    "Milliseconds per query": lambda cost: 1e3 * cost["seconds_per_query"],
    "Backbone passes per query": lambda cost: (
        cost["forward_per_query"] + cost["backward_per_query"]
    ),
    "Peak memory (MB)": lambda cost: cost["peak_bytes"] / 2**20,
}


def cost(scores: Scores) -> Plot | None:
    costs = defaultdict(list)
    for row in _usual_rows(scores):
        if row.get("avg") and not row.pool.setup.method.other_context:
            for run, _, _ in row.choices.values():
                for scored in (run, *run.more_sizes):
                    if scored.details.get("cost", {}).get("context") == row.largest:
                        costs[row].append(scored.details["cost"])
    if len(costs) < 2:
        return None
    points = {row: style(scores, row) | {"markersize": 6, "linestyle": ""} for row in costs}
    figure, three = panels(3, 8.4, 3.2, sharey=True)
    for axes, (title, read) in zip(three, _COSTS.items(), strict=True):
        for row, own in costs.items():
            mean, error, _ = estimate(row.get("avg"))
            axes.errorbar(max(median(map(read, own)), 1e-6), mean, error, **points[row])
        axes.set(xlabel=title, xscale="log")
        low, high = axes.get_xlim()
        # At most five labels fit, and a range within one power of ten has no round logarithm.
        ticks = LogLocator(subs=(1, 3) if high < 100 * low else (1,), numticks=5)
        axes.xaxis.set_major_locator(MaxNLocator(3) if high < 10 * low else ticks)
        _plain_ticks(axes.xaxis)
        axes.grid()
    figure.supylabel(_axis_label(scores, "Average"), fontsize="medium")
    add_legend(figure, [(legend_name(row), point) for row, point in points.items()])
    devices = sorted({each["device"] for own in costs.values() for each in own})
    caption = (
        f"At the largest context, on {' and '.join(devices)}. A pass is one example through "
        "the backbone, forward or backward. Times compare only on one idle machine."
    )
    jobs = [run.trained or run for row in costs for run, _, _ in row.choices.values()]
    if frozen := [str(job.hparams["backbone"]) for job in jobs if is_frozen_encoder(job.hparams)]:
        caption += (
            f" The frozen encoder ({listing(frozen)}) ran beforehand, so none of its time, passes "
            "or memory is counted. It adds the same to every method."
        )
    return Plot("cost", f"{_measure(scores)} against cost", figure, caption)


def _rate_curves(rows: Sequence[RowScores]) -> list[tuple[Setup, dict[RowScores, float]]]:
    """The rows in groups that differ only in the adapter rate: what they share, and each rate."""
    curves: dict[object, tuple[Setup, dict[RowScores, float]]] = {}
    for row in rows:
        wrapper = registry.wrapper_of(row.pool.setup.method.algorithm)
        dial = (wrapper and wrapper.dial) or ""
        shared = row.pool.setup.without(dial)
        rate, *others = {choice.run.hparams.get(dial) for choice in row.choices.values()}
        key = row if rate is None or others else shared  # Without one rate, it is a lone point.
        curves.setdefault(key, (shared, {}))[1][row] = rate or 0
    return list(curves.values())


def iid_against_ood(scores: Scores, env: int | None) -> Plot | None:
    if not (curves := _rate_curves([row for row in scores.rows if row.get("hm", env=env)])):
        return None
    labels = labels_of({setup: [] for setup, rates in curves if len(rates) > 1})
    figure, [axes] = panels(1, 5.0, 4.4)
    entries = []
    for setup, rates in curves:
        rows = sorted(rates, key=rates.__getitem__)
        iid, iid_error, _ = np.transpose([estimate(row.get("iid", env=env)) for row in rows])
        ood, ood_error, _ = np.transpose([estimate(row.get("ood", env=env)) for row in rows])
        line = style(scores, rows[0]) | {"markersize": 6, "linestyle": "-" if rows[1:] else ""}
        axes.errorbar(iid, ood, ood_error, iid_error, elinewidth=0.7, **line)
        if len(rows) == 1:
            entries.append((legend_name(rows[0]), line))
            continue
        entries.append((folded(f"{rows[0].pool.shown(labels[setup])}, by adapter rate"), line))
        for row, x, y in zip(rows, iid, ood, strict=True):
            text = f"{rates[row]:g}{row.marks(env)}"
            note = axes.annotate(text, (x, y), (5, 5), textcoords="offset points")
            note.set(color=line["color"], fontsize=7)
    axes.margins(0.12)
    axes.set(xlabel="IID accuracy (%)", ylabel="OOD accuracy (%)")
    _harmonic_contours(axes)
    add_legend(figure, entries)
    caption = (
        "Both come from one checkpoint; bars are one standard error. "
        "Grey lines join points of equal harmonic mean."
    )
    title = "IID against OOD accuracy"
    if env is None:
        return Plot("iid_ood", title, figure, caption)
    title += f", test environment {scores.name(env)}"
    return Plot("iid_ood", title, figure, caption, f"env{env}")


def _harmonic_contours(axes: Axes) -> None:
    limits = axes.get_xlim(), axes.get_ylim()
    iid, ood = np.meshgrid(*(np.linspace(max(low, 1e-6), high, 60) for low, high in limits))
    means = 2 * iid * ood / (iid + ood)
    lines = axes.contour(iid, ood, means, 5, colors="0.75", linewidths=0.6, zorder=0)
    axes.clabel(lines, fmt="HM %g", fontsize=7, colors="0.45", zorder=1)
    axes.set(xlim=limits[0], ylim=limits[1])
