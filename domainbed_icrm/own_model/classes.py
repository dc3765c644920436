"""Which of a model's outputs stands for which of the data's classes."""

import re
from collections.abc import Sequence
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.data.tables.cells import as_name
from domainbed_icrm.errors import UserError, listing

_NAME_THEM = "Pass class_names, with a name for each output in order."


def names_of(module: Any) -> list[str] | None:
    """Those that it carries, as ours, scikit-learn's and Hugging Face's models do."""
    names = getattr(module, "class_names", None)
    if names is None and (known := getattr(getattr(module, "config", None), "id2label", None)):
        names = [known[number] for number in sorted(known)]
        if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
            return None
    return None if names is None else [as_name(name) for name in names]


def output_names(labels: Sequence[str], width: int, names: Sequence[str] | None) -> list[str]:
    """A name for each of the `width` outputs, spelt as in `labels`, the data's classes."""
    are_numbers = all(label.isascii() and label.isdigit() for label in labels)
    if names is not None:
        if len(names) != width:
            raise UserError(f"There are {len(names):,} class names for {width:,} outputs.")
        spelt = {_folded(label): label for label in labels if label not in names}
        found = [name if name in labels else spelt.get(_folded(name), name) for name in names]
        if twice := [label for label in labels if found.count(label) > 1]:
            raise UserError(f"Several of the model's outputs are called {twice[0]!r}.")
        if not are_numbers or any(name.lstrip("-").isdigit() for name in names):
            return found
    if are_numbers and max(map(int, labels)) < width:
        if max(map(int, labels)) <= len(labels) < width / 10:
            raise UserError(
                f"The model has {width:,} outputs, and the labels ({listing(labels)}) may be its "
                f"first ones, or may number a few of its classes anew. For the first, pass "
                f"class_names=range({width}). For the second: {_NAME_THEM}"
            )
        if 2 * len(labels) < width:
            notices.caveat(
                f"The model has {width:,} outputs and the data {len(labels):,} classes. The label "
                f"n is read as output n, from 0. If that is wrong: {_NAME_THEM}"
            )
        spelt_numbers = {int(label): label for label in labels}
        return [spelt_numbers.get(number, str(number)) for number in range(width)]
    if len(labels) != width:
        raise UserError(
            f"The model has {width:,} outputs, and the data has {len(labels):,} classes "
            f"({listing(labels)}), so nothing says which is which. {_NAME_THEM}"
        )
    notices.caveat(f"The outputs are read as {listing(labels)}, in order. If not: {_NAME_THEM}")
    return list(labels)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()
