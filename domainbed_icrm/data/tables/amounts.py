"""A label column as the targets of regression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.data.tables import cells, names
from domainbed_icrm.data.tables.csv_files import TARGET, folded
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams, ReaderSettings


def is_regression(heading: object, labels: Sequence[str], options: Hparams) -> bool:
    """Many call a column of classes `target` too, so that heading only settles a doubt."""
    settings = ReaderSettings(options)
    if settings.task or settings.job_format == 1 or folded(str(heading)) != TARGET:
        return settings.task == "regression"
    present = [label for label in labels if not cells.MISSING.fullmatch(label)]
    if found := names.may_be_amounts(names.in_order(present)):
        notices.caveat(
            f"The column {heading!r} is read as amounts, for regression. If it holds classes, set "
            'task to "classification".'
        )
    return found


def read_amounts(source: object, column: pd.Series, options: Hparams) -> np.ndarray:
    """NaN for each row that is to be left out."""
    settings, where = ReaderSettings(options), str(source)
    column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
    column = cells.with_numbers(column.to_frame(), (), settings.decimal, where).iloc[:, 0]
    values, misfits = cells.numbers_and_misfits(column)
    if (odd := misfits | (np.abs(values) > np.finfo(np.float32).max)).any():
        place = cells.cell(column, int(odd.argmax()), where)
        raise UserError(f"{place}, and regression needs a finite number.")
    codes = [] if settings.missing_labels == "keep" else cells.missing_codes(values)
    missing = np.isnan(values) | cells.is_listed(values, codes)
    if missing.all():
        raise UserError(f"{source}: every row lacks its target.")
    if missing.any() and settings.missing_labels != "drop":
        keep = ', or to "keep" if that number is a real one' * bool(codes)
        raise UserError(
            f"{cells.cell(column, int(missing.argmax()), where)}, so the target is missing, as in "
            f'{missing.sum():,} rows in all. Set missing_labels to "drop" to leave them out{keep}.'
        )
    if missing.any():
        notices.caveat(f"{missing.sum():,} rows are left out, as their target is missing.")
    return np.where(missing, np.nan, values).astype(np.float32)
