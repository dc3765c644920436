"""What earlier releases stored, in today's form. No other module knows an old format."""

import re
from collections.abc import Mapping
from typing import Any

import torch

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


def ranges(stored: Mapping[str, Any]) -> Stored:
    """Format 2 does not say how often a value repeats, so no feature counts as stuck."""
    return {"commonest": [1.0] * len(stored["names"])} | dict(stored)


def adaptation(saved: Mapping[str, Any]) -> Stored:
    """The first format does not say whether anything was observed, nor of which domain."""
    about, tensors = saved["adaptation"], saved["model_dict"]
    if "has_observed" in about:
        return dict(saved)
    observed = (own for name, own in tensors.items() if name.startswith("adaptation.observed."))
    about = about | {
        "has_observed": any(own.any() for own in observed),
        "observed_domains": [],
        "headings": headings(saved.get("icrm", {}).get("headings", {})),
    }
    tensors = tensors | {"adaptation.distances": torch.zeros(0)}
    return dict(saved, adaptation=about, model_dict=tensors)
