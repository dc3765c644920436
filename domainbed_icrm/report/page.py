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

from domainbed_icrm.files import atomic_write, write_error, write_text
from domainbed_icrm.report.figures.drawing import look
from domainbed_icrm.report.figures.plates import Plate, model_plates, record_plates
from domainbed_icrm.report.select.results import Results
from domainbed_icrm.report.select.scores import Scores
from domainbed_icrm.report.select.selection import RULES
from domainbed_icrm.report.tables import gains
from domainbed_icrm.report.tables.cells import MARKS
from domainbed_icrm.report.tables.formats import printable
from domainbed_icrm.report.tables.rerun import chosen_jobs, rerun_commands
from domainbed_icrm.report.tables.sections import sections
from domainbed_icrm.version import __version__

DPI = 150
MAX_STEM = 80


@dataclass
class _Gallery:
    """Saves figures under names that are safe and distinct on any file system."""

    folder: Path
    tell: Callable[[str], None]
    taken: set[str] = field(default_factory=set)

    def add(self, plate: Plate, dataset: str) -> dict[str, Any]:
        shown = {"title": plate.title, "caption": plate.caption}
        if plate.figure is None:
            self.tell(f"{dataset}: left out {plate.title!r}. {plate.caption}")
            return shown
        words = re.findall(r"[A-Za-z0-9-]+", f"{plate.kind} {dataset[:MAX_STEM]} {plate.suffix}")
        stems = ("_".join(words) + (f"_{n}" if n > 1 else "") for n in count(1))
        stem = next(stem for stem in stems if stem.casefold() not in self.taken)
        self.taken.add(stem.casefold())
        png = self._save(plate.figure, f"{stem}.png")
        plate.figure.set_layout_engine("none")  # Laying out takes longer than drawing.
        self._save(plate.figure, f"{stem}.pdf")
        width = round(100 * plate.figure.get_figwidth())
        return shown | {"stem": stem, "png": base64.b64encode(png).decode(), "width": width}

    def _save(self, figure: Figure, name: str) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # It is drawn as a box.
            figure.savefig(buffer, format=name.rpartition(".")[2], dpi=DPI)
        with atomic_write(self.folder / name) as file:
            file.write(buffer.getvalue())
        return buffer.getvalue()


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
            plates = chain(record_plates(scored[0]), model_plates(scored[0], data_dir))
            part["figures"] = [gallery.add(plate, experiment.label) for plate in plates]
        part["rule"] = RULES[scored[0].rule]
        part["gains"] = list(gains.gains(scored[0]))
        part["origins"] = [(RULES[s.rule], rows) for s in scored if (rows := _origins(s))]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("domainbed_icrm.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("page.html").render(
        results=results,
        name=printable(results.folder.resolve().name),
        parts=parts,
        marks=MARKS,
        level=gains.LEVEL,
        version=__version__,
    )
    page = folder / "index.html"
    write_text(page, html.encode(errors="replace").decode())  # A path may not be valid Unicode.
    return page


def _origins(scores: Scores) -> list[tuple[Any, ...]]:
    return [
        (row.row.shown(), *chosen_jobs(scores, row), rerun_commands(scores, row))
        for row in scores.rows
        if row.choices
    ]
