"""Tables as text, Markdown, LaTeX and CSV. Names stay text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

from domainbed_icrm.errors import decimals_for, printable
from domainbed_icrm.report.cells import Table
from domainbed_icrm.report.results import Results
from domainbed_icrm.report.runs import ACCURACY
from domainbed_icrm.report.scores import estimate
from domainbed_icrm.report.tables import Section, dataset_section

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
_CSV_KINDS = ("avg", "worst", "env", "iid", "ood", "hm", "pooled")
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
    grid = [list(map(plain, [table.row_heading, *table.columns]))]
    for (label, *texts), (_, cells) in zip(table.text(plus_minus), table.rows, strict=True):
        spelt = zip(map(plain, texts), cells, strict=True)
        grid.append([plain(label), *(bold(text) if cell.bold else text for text, cell in spelt)])
    return grid


def as_text(sections: Sequence[Section], n_records: int) -> str:
    wrapped = partial(
        textwrap.fill,
        width=100,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    lines = [f"Total records: {n_records}"]
    for section in sections:
        for table in section.tables:
            rows = _grid(table, "+/-", printable, "[{}]".format)
            lines += ["", f"-------- {printable(table.title)}"]
            lines += [line.rstrip() for line in _aligned(rows, "    ")]
            lines += [wrapped(printable(note)) for note in table.footnotes()]
        if section.notes:
            lines += ["", f"Notes on {printable(section.title)}"]
            lines += [wrapped(f"- {printable(note)}") for note in section.notes]
    return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    # An underscore inside a word is plain already, and ICRM_Mix should read as it is.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def as_markdown(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"## {_markdown(section.title)}")
        for table in section.tables:
            head, *body = _grid(table, "±", _markdown, "**{}**".format)
            grid = _aligned([head, ["---"] * len(head), *body], " | ")
            blocks += [f"### {_markdown(table.title)}", "\n".join(f"| {line} |" for line in grid)]
            blocks += map(_markdown, table.footnotes())
        if section.notes:
            blocks.append("\n".join(f"- {_markdown(note)}" for note in section.notes))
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


def as_latex(sections: Sequence[Section], n_records: int) -> str:
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage{booktabs}",
        r"\usepackage{adjustbox}",
        r"\begin{document}",
        r"\raggedright",
        f"% Total records: {n_records}",
    ]
    for section in sections:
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


def tidy_rows(results: Results) -> Iterator[list[str | float | None]]:
    """The values of `CSV_COLUMNS`."""
    for scores in results.scores:
        # An average over only some test environments names them, or it would pass for the whole.
        overall = "" if scores.complete else " | ".join(map(scores.name, scores.covered))
        endings = {ACCURACY: "_rmse" if scores.dataset.regresses else ""}
        endings |= {metric.name: f"_{metric.name}" for metric in scores.metrics}
        for row in scores.rows:
            keys = sorted(row.values, key=lambda key: (key.env is not None, key.env, key.size))
            for metric, kind in product(endings, _CSV_KINDS):
                for key in [key for key in keys if key.kind == kind and key.metric == metric]:
                    env = overall if key.env is None else scores.name(key.env)
                    names = [scores.dataset.label, row.pool.shown(), scores.rule, env]
                    mean, stderr, n_trials = estimate(row.values[key])
                    decimals = max(10, decimals_for([mean]) + 6)  # A target's units may be tiny.
                    figures = [round(mean, decimals), round(stderr, decimals), n_trials]
                    yield [*names, kind + endings[metric], key.size, *figures]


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
    for dataset in results.datasets:
        section = dataset_section(results.of(dataset))
        missing = [note for table in section.tables for note in table.empty_notes("No row")]
        remarks += [f"{section.title}: {note}" for note in [*missing, *section.notes]]
    return list(dict.fromkeys(remarks))
