"""`--grid`: a sweep over chosen values of any hyperparameters."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from domainbed_icrm.catalogue import hparams
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams

MAX_POINTS = 10_000
_FORM = """write it as '{"lr": [0.001, 0.01], "n_layer": [2, 4]}', or as a list of such"""


def points_of(text: str | None, chosen: Hparams) -> list[Hparams]:
    """Every combination of an object's lists; of several objects, those of each."""
    if not text:
        return [{}]
    given = hparams.parse(f'{{"grids": {text}}}', "--grid")["grids"]
    grids = given if isinstance(given, list) else [given]
    if not grids or not all(isinstance(grid, dict) for grid in grids):
        raise UserError(f"--grid must be a JSON object; {_FORM}.")
    for name, values in (pair for grid in grids for pair in grid.items()):
        if not (isinstance(values, list) and values):
            raise UserError(f"--grid needs a list of values for {name!r}; {_FORM}.")
        if name in chosen:
            raise UserError(f"{name!r} is in both --hparams and --grid. Leave it out of one.")
    if (count := sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_POINTS:
        raise UserError(f"--grid has {count:,} combinations; the limit is {MAX_POINTS:,}.")
    return [dict(zip(g, values, strict=True)) for g in grids for values in product(*g.values())]


def texts_by_algorithm(
    text: str | None, points: Sequence[Hparams], algorithms: Sequence[str], dataset: str
) -> Mapping[str, list[str | None]]:
    """Each algorithm's `--hparams`. It is not run again for a key that only the others have.

    Nor is it for a point that only spells out its defaults, if the empty point is there too.
    """
    if not any(points):
        return dict.fromkeys(algorithms, [text])  # noqa: RUF024
    chosen = hparams.parse(text)
    preset = {key: chosen[key] for key in chosen.keys() & {"preset"}}
    own = {name: hparams.values(name, dataset, preset).keys() for name in algorithms}
    anyones = set().union(*own.values())

    def spelt(point: Mapping[str, Any], algorithm: str) -> str | None:
        foreign = anyones - own[algorithm] - {"freeze_backbone"}  # Any method can take that.
        kept = {key: value for key, value in point.items() if key not in foreign}
        return json.dumps(chosen | kept, sort_keys=True) if kept else text

    def distinct(algorithm: str) -> list[str | None]:
        texts = list(dict.fromkeys(spelt(point, algorithm) for point in points))
        if text not in texts:
            return texts
        found = {
            t: hparams.defaults_and_a_draw(algorithm, dataset, hparams.parse(t)) for t in texts
        }
        return [t for t in texts if t == text or found[t] != found[text]]

    return {name: distinct(name) for name in algorithms}
