"""The report: one HTML page that needs no other file, and each figure as PDF and PNG."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from domainbed_icrm import __version__
from domainbed_icrm.report.cells import mark_notes
from domainbed_icrm.report.drawing import Plot, look
from domainbed_icrm.report.figures import model_figures
from domainbed_icrm.report.formats import printable
from domainbed_icrm.report.gains import LEVEL, gains
from domainbed_icrm.report.plots import record_figures
from domainbed_icrm.report.rerun import hparams_text, rerun_commands
from domainbed_icrm.report.results import Results
from domainbed_icrm.report.scores import Scores
from domainbed_icrm.report.selection import RULES
from domainbed_icrm.report.summary import summary
from domainbed_icrm.report.tables import sections
from domainbed_icrm.runtime.files import atomic_write, write_error, write_text

DPI = 150
MAX_STEM = 80


def picture(figure: Figure, kind: str) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # It is drawn as a box.
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=DPI)
    return buffer.getvalue()


def write_html(path: Path, template: str, **values: Any) -> None:
    loader = jinja2.PackageLoader("domainbed_icrm.report", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    html = pages.get_template(template).render(version=__version__, **values)
    write_text(path, html.encode(errors="replace").decode())  # A path may not be valid Unicode.


def write_report(
    results: Results,
    folder: Path,
    data_dir: str | None,
    tell: Callable[[str], None],
    *,
    column: bool = False,
) -> Path:
    """Returns the page. Figures and gains follow each dataset's first rule."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
    taken: set[str] = set()

    def figures(scores: Scores) -> Iterator[dict[str, Any]]:
        for plot in chain(record_figures(scores), model_figures(scores, data_dir)):
            if plot.figure is None:
                tell(f"{scores.dataset.label}: left out {plot.title!r}. {plot.caption}")
                yield vars(plot)
            else:
                stem = _new_stem(plot, scores.dataset.label, taken)
                yield vars(plot) | {"stem": stem, "png": _save(plot.figure, folder / stem)}

    helpers = (summary, gains, mark_notes, figures, hparams_text, rerun_commands)
    with look(column=column):
        write_html(
            folder / "index.html",
            "page.html",
            results=results,
            name=printable(results.folder.resolve().name),
            sections=sections(results),
            rules=RULES,
            level=LEVEL,
            **{helper.__name__: helper for helper in helpers},
        )
    return folder / "index.html"


def _new_stem(plot: Plot, dataset: str, taken: set[str]) -> str:
    """A name for its files that is safe and distinct on any file system."""
    plain = "_".join(
        re.findall(r"[A-Za-z0-9-]+", f"{plot.kind} {dataset[:MAX_STEM]} {plot.suffix}")
    )
    stems = chain([plain], (f"{plain}_{number}" for number in count(2)))
    stem = next(stem for stem in stems if stem.casefold() not in taken)
    taken.add(stem.casefold())
    return stem


def _save(figure: Figure, stem: Path) -> str:
    """As PNG and PDF. Returns the PNG in base 64."""
    png = picture(figure, "png")
    figure.set_layout_engine("none")  # Laying out takes longer than drawing.
    for suffix, contents in {".png": png, ".pdf": picture(figure, "pdf")}.items():
        with atomic_write(stem.with_suffix(suffix)) as file:
            file.write(contents)
    return base64.b64encode(png).decode()
