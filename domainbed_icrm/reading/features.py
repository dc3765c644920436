"""Which of a table's columns are features, and what the training rows say of each."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.data.readers import spread
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.reading import categories, cells, dates, screening
from domainbed_icrm.reading.cells import Cells
from domainbed_icrm.reading.columns import Columns
from domainbed_icrm.reading.csv_files import OPTIONAL, folded
from domainbed_icrm.reading.frames import headings_of
from domainbed_icrm.reading.groups import Groups, RawData, as_names
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

DROP = "drop (--drop, drop_columns)"
KEEP = "keep (--keep, keep_columns)"
IS_ORDER = "is the order"


@dataclass
class Table:
    """A user's table, with the options that name its columns."""

    raw: RawData
    #: Without the label, and without any rows that are left out.
    frame: pd.DataFrame
    groups: Groups
    options: Hparams

    def __post_init__(self) -> None:
        self.source, self.settings = str(self.raw.source), ReaderSettings(self.options)
        self.screens = StoredRules(self.options).screens_data
        self.listed = self._named("feature_columns")
        self.categorical = self._named("categorical_columns")
        self.dropped, self.kept = self._named("drop_columns"), self._named("keep_columns")
        if both := set(self.dropped) & {*self.kept, *self.listed}:
            raise UserError(f"The column {min(both)!r} is both dropped and a feature.")
        #: heading -> why it is no feature
        self.left_out = dict.fromkeys(self.dropped, "is dropped")
        keys = {} if self.raw.is_array else self.raw.keys
        #: heading -> "domain", "order" or "split"
        self.meanings = {
            name: meaning for meaning, key in keys.items() for name in headings_of(key)
        }
        #: The columns that a model of the user's own gets.
        self.offered = list(dict.fromkeys([*self.listed, *self.kept]))
        if not self.listed:
            self.offered = [name for name in self.frame if self._is_offered(name)]
        #: The user's own word is not checked.
        self.chosen = (
            {*self.listed, *self.kept, *self.categorical} if self.screens else {*self.offered}
        )
        if twice := set(self.offered) & set(self.frame.columns[self.frame.columns.duplicated()]):
            raise UserError(f"{self.source} has two columns {min(twice)!r}. Remove or rename one.")

    def with_numbers(self, names: list[str], categorical: Collection[str]) -> pd.DataFrame:
        """The frame, with numbers such as 0,5 read in those columns."""
        frame = self.frame.loc[:, ~self.frame.columns.duplicated()]
        read = cells.with_numbers(frame[names], categorical, self.settings.decimal, self.source)
        return pd.concat([read, frame.drop(columns=names)], axis=1)

    def fit(self, rows: np.ndarray) -> tuple[Columns, Cells]:
        """A reader with the statistics of `rows` alone, and the cells of its columns."""
        self.frame = self.with_numbers(self.offered, self.categorical)
        # Of an order of dates, only the place in the year, week and day is a feature.
        order = [name for name, why in self.left_out.items() if why == IS_ORDER]
        names = [name for name in self.offered if not self._is_identifier(name)]
        dated = {
            name: self.settings.date_order or cells.date_order(self.frame[name], self.source)
            for name in [*names, *order]
            if self.screens and name not in self.categorical and cells.holds_dates(self.frame[name])
        }
        names += [name for name in order if name in dated]
        if not names:
            raise UserError(f"{self.source} has no column of features.")
        others = (name for name in names if name not in dated and name not in self.categorical)
        texts = [name for name in others if not cells.holds_numbers(self.frame[name])]
        table = Cells.of(self.frame[names], {*self.categorical, *texts}, dated, self.source)
        columns = {}
        for name, values in table.columns():
            if name in table.levels:
                about = self._of_categories(name, values, table.levels[name], rows)
            elif name in dated:
                about = self._of_dates(name, values[rows], dated[name])
            else:
                about = self._of_numbers(name, values, rows)
            if name in order and about["cycles"]:
                del self.left_out[name]
            elif (
                name not in self.chosen
                and name not in order
                and (reason := self._leak(name, table, values, dated))
            ):
                self.left_out[name] = reason
            columns[name] = about
        # With no feature at all, a model of the user's own can still be scored on them.
        if not columns.keys() <= self.left_out.keys():
            columns = {name: about for name, about in columns.items() if name not in self.left_out}
            table = table.without(self.left_out)
        headings = self.offered if self.raw.named else list(self.raw.x.columns)  # type: ignore[union-attr]
        reader = Columns(
            columns,
            None if self.screens else sorted(columns),
            None if set(headings) <= columns.keys() else headings,
            self.raw.named,
            self.left_out,
        )
        return reader, table

    def declared_codes(self, name: str) -> list[float] | None:
        codes = self.settings.missing_values if self.screens else []
        if isinstance(codes, dict):
            codes = codes.get(name, [])
        return None if codes is None else np.ravel(codes).tolist()

    def _named(self, option: str) -> list[str]:
        """The columns that an option lists. Case and punctuation make no difference."""
        headings, found = list(self.frame.columns), []
        known = {folded(name): name for name in headings} | {name: name for name in headings}
        for name in map(str.strip, as_names(self.options.get(option))):
            if (heading := known.get(name, known.get(folded(name)))) is None:
                raise UserError(
                    f"{option} names {name!r}, which is none of the features of {self.source}: "
                    f"{listing(headings, 12)}.{nearest(name, headings)}"
                )
            found.append(heading)
        return list(dict.fromkeys(found))

    def _is_offered(self, name: str) -> bool:
        if name in self.kept or name in self.dropped:
            return name in self.kept
        if self.meanings.get(name) == "order":
            reason = IS_ORDER
        elif name in self.meanings:
            return False
        elif name in self.raw.index or re.fullmatch(r"|Unnamed: [\d.]+", name):
            reason = "is an index"
        elif self.raw.named and folded(name) in OPTIONAL:
            reason = f"is headed as the {folded(name)}"
        else:
            return True
        if self.frame[name].notna().any(axis=None):
            self.left_out[name] = reason
        return False

    def _is_identifier(self, name: str) -> bool:
        if name in self.chosen or not screening.IDENTIFIER.fullmatch(name):
            return False
        if screening.is_whole(cells.numbers_and_misfits(self.frame[name])[0]):
            self.left_out[name] = "is headed as an identifier"
        return name in self.left_out

    def _of_categories(
        self, name: str, places: np.ndarray, texts: list[str], rows: np.ndarray
    ) -> dict[str, Any]:
        by_value = not self.screens
        about = categories.fit(places[rows], texts, by_value)
        is_known = np.isin(np.array(categories.names(texts, by_value), object), about["categories"])
        if is_known[places[rows].astype(int)].mean() < 0.5:
            notices.caveat(
                f"Most values of the column {name!r}, such as {max(texts)[:40]!r}, are rare. It is "
                f"read as categories, of which at most {categories.MAX_CATEGORIES} count, so it "
                "adds little."
            )
        return about

    def _of_dates(self, name: str, seconds: np.ndarray, order: str | None) -> dict[str, Any]:
        known = seconds[~np.isnan(seconds)]
        about = {"date_order": order, "cycles": dates.cycles_of(known) if len(known) else []}
        if name in self.left_out or not len(known):
            return about
        limits = [float(known.min()), float(known.max())]
        return about | _moments(known, len(seconds)) | {"range": limits}

    def _of_numbers(self, name: str, values: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
        """Turns the column's codes for a missing number into NaN."""
        codes = self.declared_codes(name)
        if codes is None:
            codes = [code for code, n in screening.missing_codes(values[rows]).items() if n > 1]
        if codes:
            values[screening.is_listed(values, codes)] = np.nan
        if (huge := screening.too_large(values)).any():
            place = cells.cell(self.frame[name], int(huge.argmax()), self.source)
            raise UserError(f"{place}, which is too large beside its other values. Correct it.")
        known = values[rows][~np.isnan(values[rows])].astype(float)
        if not len(known):
            return {"has_gaps": False}
        about = _moments(known, len(rows))
        if not self.settings.standardize:
            about |= {"mean": 0.0, "std": 1.0}
        return about | {"missing": codes} if codes else about

    def _leak(
        self, name: str, table: Cells, values: np.ndarray, dated: Collection[str]
    ) -> str | None:
        """Why the column is left out, if it is. One that may be a leak or a feature is refused."""
        targets, is_number = self.groups.labels, name not in table.levels
        if is_number and screening.counts_the_rows(values, len(self.raw.x)):
            return "numbers the rows"
        if not self.groups.classes:
            if not (is_number and screening.ranks_as_targets(values, targets)):
                return None
            if screening.rescales_targets(values, targets):
                return "repeats the target"
            if len(np.unique(values)) > screening.MANY_RANKS:
                raise self._doubt(name, "orders the rows exactly as the target does")
            return None
        if "" in table.levels.get(name, ()):
            values = np.where(values == table.levels[name].index(""), np.nan, values)
        if screening.renames_classes(values, targets):
            return "repeats the label"
        gaps = np.isnan(values)
        for part in (values, gaps.astype(float)) if gaps.any() else (values,):
            if screening.nearly_gives_classes(part, targets):
                raise self._doubt(name, "nearly repeats the label, by its values or by its gaps")
        may_number = name in dated or (is_number and screening.is_whole(values))
        if may_number and screening.numbers_sorted_classes(values, targets, self.groups.domains):
            raise self._doubt(name, "sorts the rows by class, as the numbers of a sorted file do")
        return None

    def _doubt(self, name: str, finding: str) -> UserError:
        return UserError(
            f"{self.source}: the column {name!r} {finding}. If it gives the outcome away, every "
            f"score would be meaningless: name it in {DROP}. If it is a feature that is known "
            f"beforehand, name it in {KEEP}."
        )


def _moments(known: np.ndarray, n_rows: int) -> dict[str, Any]:
    mean = float(known.mean())
    return {"mean": mean, "std": float(spread(mean, known.std())), "has_gaps": len(known) < n_rows}
