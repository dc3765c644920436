"""Which texts are one category, in training and afterwards."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm.errors import UserError
from domainbed_icrm.reading.cells import MISSING, as_number

MAX_CATEGORIES = 100


def fit(places: np.ndarray, texts: Sequence[str], by_value: bool) -> dict[str, Any]:
    """From the training rows' places in `texts`. What they hold once could only be memorised."""
    spelt = names(texts, by_value)
    merged_places, merged = pd.factorize(np.array(spelt, object), sort=True)
    counts = np.bincount(merged_places[places.astype(int)], minlength=len(merged))
    commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    kept = [merged[place] for place in sorted(commonest) if counts[place] > 1]
    about: dict[str, Any] = {"categories": kept}
    if others := {t: n for t, n in zip(texts, spelt, strict=True) if t != n and n in kept}:
        about["spellings"] = others
    return about | {"by_value": True} if by_value else about


def names(texts: Sequence[str], by_value: bool) -> list[str]:
    """Each text's plain spelling, unless two texts share that: then they are two codes."""
    if by_value:
        return list(map(_by_value, texts))
    plain = list(map(_plain, texts))
    counts = Counter(plain)
    return [name if counts[name] == 1 else text for text, name in zip(texts, plain, strict=True)]


def find(
    texts: Sequence[str], about: Mapping[str, Any], came_as_numbers: bool, where: str
) -> np.ndarray:
    """Each text's place among the categories that `fit` gave, or -1."""
    place = {name: position for position, name in enumerate(about["categories"])}
    if about.get("by_value"):
        return np.array([place.get(_by_value(text), -1) for text in texts], int)
    loosely = _by_value if came_as_numbers else str.casefold
    alike: dict[str, list[str]] = {}
    for name in place:
        alike.setdefault(loosely(name), []).append(name)
    found = []
    for text in texts:
        twins = alike.get(loosely(text), [])
        if came_as_numbers and text and len(twins) > 1:
            raise UserError(
                f"{where} holds the number {text}, which may be the category {twins[0]!r} or "
                f"{twins[1]!r}. Read that column as text, as with pandas' dtype=str."
            )
        spellings = [text, about.get("spellings", {}).get(text), _plain(text)]
        spellings += twins if len(twins) == 1 else []
        found.append(next((place[name] for name in spellings if name in place), -1))
    return np.array(found, int)


def _plain(text: str) -> str:
    """Without what saving a frame adds: a missing value's name, a decimal point, or midnight."""
    if text.casefold() in ("true", "false"):
        return text.casefold()
    return "" if MISSING.fullmatch(text) else re.sub(r"^(-?\d+)\.0$| 00:00:00$", r"\1", text)


def _by_value(text: str) -> str:
    """One name for all spellings of a number."""
    if MISSING.fullmatch(text):
        return ""
    if re.fullmatch(r"-?\d+(\.0*)?", text, re.ASCII):  # Long codes would round as floats.
        return str(int(text.partition(".")[0]))
    number = as_number(text)
    return text if np.isnan(number) else f"{number:.15g}"
