"""A label column as the targets of regression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading import cells, names, screening
from domainbed_icrm.reading.csv_files import TARGET, folded
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules


def is_regression(heading: object, labels: Sequence[str], options: Hparams) -> bool:
    """Many call a column of classes `target` too, so that heading only settles a doubt."""
    settings = ReaderSettings(options)
    if settings.task or not StoredRules(options).screens_data or folded(str(heading)) != TARGET:
        return settings.task == "regression"
    present = [label for label in labels if not cells.MISSING.fullmatch(label)]
    if found := names.may_be_targets(names.in_order(present)):
        notices.caveat(
            f"The column {heading!r} is read as targets for regression. If it holds classes, set "
            'task to "classification".'
        )
    return found


def read_targets(source: object, column: pd.Series, options: Hparams) -> np.ndarray:
    """NaN for each row that is to be left out."""
    settings, where = ReaderSettings(options), str(source)
    column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
    column = cells.with_numbers(column.to_frame(), (), settings.decimal, where).iloc[:, 0]
    values, misfits = cells.numbers_and_misfits(column)
    odd = misfits | (np.abs(values) > np.finfo(np.float32).max)
    if odd.any() or (odd := screening.too_large(values)).any():
        place = cells.cell(column, int(odd.argmax()), where)
        raise UserError(f"{place}, and regression needs a finite number of a usual size.")
    codes = [] if settings.missing_labels == "keep" else list(screening.missing_codes(values))
    missing = np.isnan(values) | screening.is_listed(values, codes)
    if missing.all():
        raise UserError(f"{source}: every row lacks its target.")
    if missing.any() and settings.missing_labels != "drop":
        keep = ', or to "keep" if that number is a real one' if codes else ""
        raise UserError(
            f"{cells.cell(column, int(missing.argmax()), where)}, so the target is missing, as in "
            f'{missing.sum():,} rows in all. Set missing_labels to "drop" to leave them out{keep}.'
        )
    if missing.any():
        notices.caveat(f"{missing.sum():,} rows are left out, as their target is missing.")
    mean, std = values[~missing].mean(), values[~missing].std()
    if 0 < std < 1e-5 * abs(mean):
        raise UserError(
            f"{source}: the targets differ by only {std:.2g} around {mean:.7g}, which single "
            "precision would blur. Subtract a constant from them."
        )
    return np.where(missing, np.nan, values).astype(np.float32)
