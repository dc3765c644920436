"""What earlier releases stored, in today's form. No other module knows an old format."""

import re
from collections.abc import Mapping
from typing import Any

Stored = dict[str, Any]


def reader(step: Mapping[str, Any]) -> Stored:
    """One step of a model's readers."""
    found = dict(step)
    if found["kind"] == "Frozen":
        found.setdefault("version", 1)
    if found["kind"] != "Columns" or "left_out" in found:
        return found
    # Format 2 could take any large usual code for a gap, also one that training had not marked.
    found.pop("finds_missing", None)
    found["columns"] = {name: dict(about) for name, about in found["columns"].items()}
    is_first = found.pop("version", 1) == 1
    if is_first:
        found["input_order"] = sorted(found["columns"])
    for about in found["columns"].values():
        if is_first and "categories" in about:
            about["by_value"] = True
        # Bytes were spelt as Python prints them.
        printed = (re.fullmatch(r"b'(.*)'", name) for name in about.get("categories", ()))
        if spellings := {match[1]: match[0] for match in printed if match}:
            about["spellings"] = spellings
    return found


def headings(stored: Mapping[str, Any]) -> dict[str, list[str]]:
    """Before a domain could have several columns, each was a single name."""
    return {meaning: [own] if isinstance(own, str) else own for meaning, own in stored.items()}
