"""Tables as text, Markdown, LaTeX and CSV. Names stay text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from domainbed_icrm.errors import printable
from domainbed_icrm.report.cells import Table, decimals_for
from domainbed_icrm.report.results import Results
from domainbed_icrm.report.scores import estimate
from domainbed_icrm.report.tables import Section, sections

Spell = Callable[[str], str]

CSV_COLUMNS = [
    "dataset",
    "algorithm",
    "selection",
    "test_env",
    "metric",
    "context",
    "mean",
    "stderr",
    "n_trials",
]
_CSV_METRICS = ("avg", "worst", "env", "iid", "ood", "hm")
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "`": r"\textasciigrave{}",
    # Braces keep these from joining into ligatures, or reading as options of the `\\` before.
    **{char: "{" + char + "}" for char in "-<>[]*"},
}


def _aligned(rows: list[list[str]], separator: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [separator.join(map(str.ljust, row, widths)) for row in rows]


def _grid(table: Table, plus_minus: str, plain: Spell, bold: Spell) -> list[list[str]]:
    body = [
        [
            plain(label),
            *(bold(plain(t)) if c.bold else plain(t) for t, c in zip(texts, cells, strict=True)),
        ]
        for (label, *texts), (_, cells) in zip(table.text(plus_minus), table.rows, strict=True)
    ]
    return [list(map(plain, table.columns)), *body]


def as_text(results: Results, shown: Sequence[Section] | None = None) -> str:
    def wrapped(note: str, indent: str = "") -> str:
        return textwrap.fill(
            printable(note),
            100,
            initial_indent=indent,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )

    lines = [f"Total records: {results.n_records}"]
    for section in shown or sections(results):
        for table in section.tables:
            rows = _grid(table, "+/-", printable, "[{}]".format)
            lines += ["", f"-------- {printable(table.title)}"]
            lines += [line.rstrip() for line in _aligned(rows, "    ")]
            lines += map(wrapped, table.footnotes())
        if section.notes:
            lines += ["", f"Notes on {printable(section.title)}"]
            lines += [wrapped(note, "- ") for note in section.notes]
    return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    # An underscore inside a word is plain already, and ICRM_Mix should read as it is.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def as_markdown(results: Results, shown: Sequence[Section] | None = None) -> str:
    blocks = []
    for section in shown or sections(results):
        blocks.append(f"## {_markdown(section.title)}")
        for table in section.tables:
            head, *body = _grid(table, "±", _markdown, "**{}**".format)
            grid = _aligned([head, ["---"] * len(head), *body], " | ")
            blocks += [f"### {_markdown(table.title)}", "\n".join(f"| {line} |" for line in grid)]
            blocks += map(_markdown, table.footnotes())
        blocks += filter(None, ["\n".join(f"- {_markdown(note)}" for note in section.notes)])
    return "\n\n".join(blocks) + "\n"


def latex_text(text: str) -> str:
    """pdflatex stops at a character that it has no glyph for, so those show as their number."""

    def escape(char: str) -> str:
        known = char.isascii() or "À" <= char <= "ÿ"
        return _LATEX.get(char) or (char if known else f"(U+{ord(char):04X})")

    return "".join(map(escape, printable(text)))


def _tabular(table: Table) -> list[str]:
    head, *body = _grid(table, "±", latex_text, r"\textbf{{{}}}".format)
    head = [f"\\textbf{{{column}}}" for column in head]
    head_line, *body_lines = (f"{line} \\\\" for line in _aligned([head, *body], " & "))
    return [
        f"\\begin{{tabular}}{{l{'c' * (len(head) - 1)}}}",
        *(r"\toprule", head_line, r"\midrule", *body_lines, r"\bottomrule"),
        r"\end{tabular}",
    ]


def _latex_table(table: Table) -> list[str]:
    *inside, end = _tabular(table)
    return [
        "",
        f"\\subsection*{{{latex_text(table.title)}}}",
        r"\begin{center}",
        r"\adjustbox{max width=\textwidth, max totalheight=0.85\textheight}{%",
        *inside,
        end + "}",
        r"\end{center}",
        *(f"\\noindent {latex_text(note)}\\par" for note in table.footnotes()),
    ]


def as_latex(results: Results, shown: Sequence[Section] | None = None) -> str:
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage{booktabs}",
        r"\usepackage{adjustbox}",
        r"\begin{document}",
        r"\raggedright",
        f"% Total records: {results.n_records}",
    ]
    for section in shown or sections(results):
        lines += ["", f"\\section*{{{latex_text(section.title)}}}"]
        lines += [line for table in section.tables for line in _latex_table(table)]
        if section.notes:
            items = [f"\\item {latex_text(note)}" for note in section.notes]
            lines += ["", r"\begin{itemize}", *items, r"\end{itemize}"]
    return "\n".join([*lines, r"\end{document}"]) + "\n"


def as_tabular(table: Table) -> str:
    """For `\\input` in a paper. It needs the package booktabs alone."""
    comments = [f"% {printable(text)}" for text in (table.title, *table.footnotes())]
    return "\n".join([*comments, *_tabular(table)]) + "\n"


def spreadsheet_text(name: str) -> str:
    """A leading quote stops a formula. A signed number, such as the environment -90%, is none."""
    name = printable(name)
    formula = name.lstrip().startswith(tuple("=+-@"))
    return f"'{name}" if formula and not re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?%?", name) else name


def tidy_rows(results: Results) -> Iterator[list[Any]]:
    """The values of `CSV_COLUMNS`."""
    for scores in results.scores:
        # An average over only some test environments names them, or it would pass for the whole.
        overall = "" if scores.complete else " | ".join(scores.names(scores.covered))
        order = [
            *_CSV_METRICS,
            *(f"{s}_{m.name}" for m in scores.metrics for s in (*_CSV_METRICS[:3], "pooled")),
        ]
        for row in scores.rows:
            keys = [key for key in row.values if key.metric in order]
            keys.sort(key=lambda k: (order.index(k.metric), k.env is not None, k.env, k.size))
            for key in keys:
                env = overall if key.env is None else scores.names([key.env])[0]
                is_rmse = scores.experiment.regresses and key.metric in _CSV_METRICS
                metric = key.metric + "_rmse" * is_rmse
                names = [scores.experiment.label, row.row.shown(), scores.rule, env, metric]
                mean, stderr, n_trials = estimate(row.values[key].values())
                decimals = max(10, decimals_for([mean]) + 6)  # A target's units may be tiny.
                yield [*names, key.size, round(mean, decimals), round(stderr, decimals), n_trials]


def as_csv(results: Results) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    for row in tidy_rows(results):
        writer.writerow(spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row)
    return out.getvalue()


def csv_remarks(results: Results) -> list[str]:
    """The footnotes and notes, for which the CSV has no column."""
    remarks = []
    for section in sections(results)[: len(results.experiments)]:
        notes = [n for table in section.tables for n in table.footnotes() if n.startswith("X")]
        missing = [f"No row{note.removeprefix('X')}" for note in notes]
        remarks += [f"{section.title}: {note}" for note in [*missing, *section.notes]]
    return list(dict.fromkeys(remarks))
