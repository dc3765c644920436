"""What a query attends to in its context (the ICRM paper's Figure 2)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from domainbed_icrm.errors import UserError
from domainbed_icrm.report.drawing import COLOURS, COLUMN_WIDTH, folded, in_a_column, look

if TYPE_CHECKING:
    from torch import Tensor

    from domainbed_icrm.models.trained import TrainedModel

MAX_SHOWN = 48


def draw_attention(
    model: TrainedModel, query: Tensor, context: Tensor, layer: int = -1, head: int | None = None
) -> Figure:
    """The `query` [channels, height, width] beside its `context` [k, channels, height, width].

    Each image shows its weight in `layer`, for one `head` or averaged over all. The heaviest
    come first, up to 48. Inputs are as `model.predict` takes them.
    """
    if query.ndim != 3 or len(query) > 3:
        raise UserError(f"Attention is drawn over images, not inputs of shape {list(query.shape)}.")
    if not len(context):
        raise UserError("Attention needs at least one context example.")
    every = model.attention(query, context).detach().float().cpu().numpy()
    for axis, (what, index) in enumerate([("layer", layer), ("head", head or 0)]):
        if not -every.shape[axis] <= index < every.shape[axis]:
            raise UserError(f"No {what} {index}: the model has {every.shape[axis]}, from 0.")
    weights = every[layer].mean(axis=0) if head is None else every[layer, head]
    heads = "mean over heads" if head is None else f"head {head % every.shape[1]}"
    inputs = np.concatenate([x.detach().float().cpu().numpy() for x in (context, query[None])])
    predicted = model.predict_labels(query[None], context)[0]
    with look(column=in_a_column()):
        source = f"layer {layer % len(every)}, {heads}"
        return _draw(_pictures(inputs, model), weights, str(predicted), source)


def _draw(pictures: np.ndarray, weights: np.ndarray, predicted: str, source: str) -> Figure:
    """The query is the last of `pictures` and of `weights`."""
    narrow, n_context = in_a_column(), len(weights) - 1
    across, most = (4, 12) if narrow else (8, MAX_SHOWN)
    order = np.argsort(-weights[:-1], kind="stable")[:most]
    shades = weights / (weights[:-1].max() or 1)
    down = math.ceil(len(order) / across)
    size = (COLUMN_WIDTH, 0.6 + 0.65 * down) if narrow else (9, 0.6 + 0.95 * max(down, 2))
    figure = Figure(figsize=size)
    grid = figure.add_gridspec(down, across + 1, width_ratios=[2.2] + [1] * across)
    axes = figure.add_subplot(grid[:, 0])
    _show(axes, pictures[-1], f"{weights[-1]:.1%} on itself", COLOURS[0])
    axes.set_title(folded(f"Query, predicted: {predicted}", 14 if narrow else 22))
    for place, index in enumerate(order):
        axes = figure.add_subplot(grid[place // across, 1 + place % across])
        frame = to_hex(mpl.colormaps["YlOrRd"](float(shades[index])))
        _show(axes, pictures[index], f"{weights[index]:.1%}", frame)
    shown = f"the heaviest {len(order)} of " if len(order) < n_context else ""
    title = (
        f"Attention on {shown}{n_context} context examples ({source}); "
        f"even weights would be {1 / len(weights):.1%}"
    )
    figure.suptitle(folded(title, 50 if narrow else 200), fontsize="medium" if narrow else None)
    return figure


def _pictures(inputs: np.ndarray, model: TrainedModel) -> np.ndarray:
    """[n, channels, height, width] -> RGB [n, height, width, 3] from 0 to 1."""
    x = inputs.transpose(0, 2, 3, 1)
    if model.preprocessing:
        x = x * np.array(model.preprocessing.std) + np.array(model.preprocessing.mean)
        x = 1 - x if model.preprocessing.invert else x
    else:
        x = (x - x.min()) / (np.ptp(x) or 1)
    if x.shape[-1] == 2:  # ColoredMNIST: red and green.
        x = np.concatenate([x, np.zeros_like(x[..., :1])], axis=-1)
    return np.broadcast_to(x, (*x.shape[:-1], 3)).clip(0, 1)


def _show(axes: Axes, picture: np.ndarray, caption: str, frame: str) -> None:
    axes.imshow(picture)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(caption, fontsize=8)
    for spine in axes.spines.values():
        spine.set(visible=True, color=frame, linewidth=3.5)
