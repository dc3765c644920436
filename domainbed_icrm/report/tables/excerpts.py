"""`--table` and `--columns`: the part of the tables that a paper has room for."""

from collections.abc import Sequence
from dataclasses import replace

from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.report.tables.cells import Table
from domainbed_icrm.report.tables.sections import Section


def excerpt(
    found: Sequence[Section], words: Sequence[str], columns: Sequence[str]
) -> list[Section]:
    """The tables whose titles hold all of `words`, cut down to `columns`."""
    every = [table for section in found for table in section.tables]

    def is_titled(table: Table) -> bool:
        return all(word.casefold() in table.title.casefold() for word in words)

    if not (titled := list(filter(is_titled, every))):
        titles = "; ".join(table.title for table in every[:10]) or "none"
        raise UserError(f"No table's title holds {listing(map(repr, words))}. There are: {titles}.")
    if not any(set(columns) <= set(table.columns[1:]) for table in titled):
        known = listing((column for table in titled for column in table.columns[1:]), 20)
        raise UserError(f"No table has the columns {listing(columns)}. There are {known}.")
    sections = []
    for section in found:
        tables = [t for t in section.tables if is_titled(t) and set(columns) <= set(t.columns[1:])]
        if tables:
            sections.append(replace(section, tables=[_narrowed(t, columns) for t in tables]))
    return sections


def _narrowed(table: Table, columns: Sequence[str]) -> Table:
    if not columns:
        return table
    places = [table.columns[1:].index(column) for column in columns]
    rows = [(label, [cells[place] for place in places]) for label, cells in table.rows]
    return replace(table, columns=[table.columns[0], *columns], rows=rows)
