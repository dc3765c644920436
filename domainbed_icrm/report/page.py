"""The report: one HTML page that needs no other file, and each figure as PDF and PNG."""

import base64
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from domainbed_icrm import __version__
from domainbed_icrm.core.files import atomic_write, write_error, write_text
from domainbed_icrm.report import gains
from domainbed_icrm.report.cells import MARKS
from domainbed_icrm.report.drawing import look
from domainbed_icrm.report.figures import CaptionedFigure, model_figures, record_figures
from domainbed_icrm.report.formats import printable
from domainbed_icrm.report.rerun import chosen_jobs, rerun_commands
from domainbed_icrm.report.results import Results
from domainbed_icrm.report.runs import RULES
from domainbed_icrm.report.scores import Scores
from domainbed_icrm.report.summary import summary
from domainbed_icrm.report.tables import sections

DPI = 150
MAX_STEM = 80


@dataclass
class _Gallery:
    """Saves figures under names that are safe and distinct on any file system."""

    folder: Path
    tell: Callable[[str], None]
    taken: set[str] = field(default_factory=set)

    def add(self, item: CaptionedFigure, dataset: str) -> dict[str, Any]:
        shown = {"title": item.title, "caption": item.caption}
        if item.figure is None:
            self.tell(f"{dataset}: left out {item.title!r}. {item.caption}")
            return shown
        words = re.findall(r"[A-Za-z0-9-]+", f"{item.kind} {dataset[:MAX_STEM]} {item.suffix}")
        stems = ("_".join(words) + (f"_{n}" if n > 1 else "") for n in count(1))
        stem = next(stem for stem in stems if stem.casefold() not in self.taken)
        self.taken.add(stem.casefold())
        png = self._save(item.figure, f"{stem}.png")
        item.figure.set_layout_engine("none")  # Laying out takes longer than drawing.
        self._save(item.figure, f"{stem}.pdf")
        width = round(100 * item.figure.get_figwidth())
        return shown | {"stem": stem, "png": base64.b64encode(png).decode(), "width": width}

    def _save(self, figure: Figure, name: str) -> bytes:
        contents = picture(figure, name.rpartition(".")[2])
        with atomic_write(self.folder / name) as file:
            file.write(contents)
        return contents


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
    column: bool = False,
) -> Path:
    """Returns the page. Figures and gains follow each experiment's first rule."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
    gallery = _Gallery(folder, tell)
    parts: list[dict[str, Any]] = [{"section": section} for section in sections(results)]
    for part, experiment in zip(parts, results.experiments, strict=False):
        scored = results.of(experiment)
        with look(column):
            figures = chain(record_figures(scored[0]), model_figures(scored[0], data_dir))
            part["figures"] = [gallery.add(item, experiment.label) for item in figures]
        part["summary"], part["measure"] = summary(scored[0]), experiment.measure
        part["rule"] = RULES[scored[0].rule]
        part["gains"] = list(gains.gains(scored[0]))
        part["origins"] = [(RULES[s.rule], rows) for s in scored if (rows := _origins(s))]
    page, name = folder / "index.html", printable(results.folder.resolve().name)
    write_html(
        page, "page.html", results=results, name=name, parts=parts, marks=MARKS, level=gains.LEVEL
    )
    return page


def _origins(scores: Scores) -> list[tuple[Any, ...]]:
    return [
        (row.row.shown(), *chosen_jobs(scores, row), rerun_commands(scores, row))
        for row in scores.rows
        if row.choices
    ]
