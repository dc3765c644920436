"""A progress bar for a terminal or a notebook, which stays out of files and pipes."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(
    title: str, total: int | None, done: int = 0, show: bool | None = None, unit: str = " steps"
) -> Any:
    # Jupyter's streams are no terminal, but redraw a line; tqdm's widget would need ipywidgets.
    in_notebook = "ipykernel.iostream" in sys.modules
    if show is None:
        show = in_notebook or sys.stderr.isatty()
    stream = sys.stdout if in_notebook else sys.stderr
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        disable=not show,
        unit=unit,
        leave=in_notebook,
        file=stream,
    )
