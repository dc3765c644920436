"""A comparison as one HTML page."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.figure import Figure

from domainbed_icrm.report.drawing import COLOURS, folded, look
from domainbed_icrm.report.page import picture, write_html

if TYPE_CHECKING:
    from domainbed_icrm.comparison.verdict import Comparison
    from domainbed_icrm.comparison.wording import Wording

MAX_NAMED = 40


def write_page(found: Comparison, words: Wording, path: Path) -> Path:
    with look():
        figure = draw_gains(found)
        png = base64.b64encode(picture(figure, "png")).decode() if figure else None
    width = round(100 * figure.get_figwidth()) if figure else 0
    write_html(path, "comparison.html", found=found, words=words, png=png, width=width)
    return path


def draw_gains(found: Comparison) -> Figure | None:
    """A panel for each method, with the domains in the order of their mean gain."""
    others = [method for method in found.names if method != found.baseline]
    if not (methods := found.with_context or others):
        return None
    gains = pd.DataFrame({method: found.gains(method) for method in methods})
    gains = gains.loc[gains.mean(axis=1).sort_values().index]
    places, are_named = range(len(gains)), len(gains) <= MAX_NAMED
    figure = Figure(figsize=(1.5 + 2.7 * len(methods), 1.3 + 0.17 * min(max(len(gains), 8), 40)))
    every = figure.subplots(1, len(methods), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (method, own) in zip(every, gains.items(), strict=True):
        mean, low, high = found.interval(own)
        axes.axvspan(low, high, color="0.88", linewidth=0, zorder=0)
        axes.axvline(mean, color="0.3", linestyle="--", linewidth=1)
        axes.axvline(0, color="black", linewidth=0.8)
        colours = [COLOURS[int(gain < 0)] for gain in own]
        axes.barh(places, own, 0.7 if are_named else 1, color=colours)
        axes.set(title=folded(method, 28), ylim=(-1, len(gains)))
    labels = [folded(domain[:24], 24) for domain in gains.index] if are_named else []
    every[0].set_yticks(places if are_named else [], labels, fontsize=8)
    every[0].set_ylabel("Held-out domain")
    unit = f"points of {found.metric.name}" if found.metric.percent else found.metric.name
    figure.supxlabel(folded(f"Gain over {found.baseline} ({unit})", 80), fontsize="medium")
    return figure
