"""What earlier releases stored, in today's form. No other module knows an old format."""

import re
from collections.abc import Mapping
from typing import Any

from domainbed_icrm import registry
from domainbed_icrm.core import records
from domainbed_icrm.registry.hparams import specs_of
from domainbed_icrm.settings import Hparams, StoredRules

Stored = dict[str, Any]


def reader(step: Mapping[str, Any]) -> Stored:
    """One step of a model's readers."""
    found = dict(step)
    if found["kind"] == "Frozen":
        found.setdefault("faithful", found.pop("version", 1) > 1)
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
    """The first format does not say whether anything was observed, nor of which domain.

    Until labels could be observed, no row had one.
    """
    import torch  # `collect` reads records through this module, and needs none.

    about, tensors = saved["adaptation"], saved["model_dict"]
    if "counts" in about:
        return dict(saved)
    observed = [own for name, own in tensors.items() if name.startswith("adaptation.observed.")]
    n_rows = max((len(own) for own in observed if own.ndim), default=0)
    has_observed = about.get("has_observed", any(own.any() for own in observed))
    then: Stored = {
        "counts": (0, max(1, n_rows) if has_observed else 0),
        "calibration": None,
        "observed_domains": [],
        "headings": headings(saved.get("icrm", {}).get("headings", {})),
    }
    tensors = {"adaptation.distances": torch.zeros(0)} | tensors
    if "adaptation.observed.observed" in tensors:
        tensors["adaptation.observed.labels"] = torch.full((n_rows,), torch.nan)
    return dict(saved, adaptation=then | about, model_dict=tensors)


def generated(about: Mapping[str, Any]) -> Stored:
    """Format 1 of prepared data had one recipe for each dataset, and so names none."""
    return {"variant": "generated"} | dict(about)


#: Hyperparameters that release 0.3 had.
RETIRED = ("job_format", "eval_form")


def is_of_first_rules(stored: Hparams) -> bool:
    """True for a job of release 0.2 or earlier, also if a later one resumed it or imitated it."""
    is_marked = stored.get("job_format") == 1 or not StoredRules(stored).screens_data
    return is_marked or {"job_format", "select_last"}.isdisjoint(map(registry.unmarked, stored))


def without_retired(stored: Hparams) -> Hparams:
    return {name: value for name, value in stored.items() if registry.unmarked(name) not in RETIRED}


def hparams(algorithm: registry.Algorithm, stored: Hparams) -> Hparams:
    """A job's values, with those that it had before they could be chosen."""
    then: Hparams = {"vector_inputs": False, "cuda_graph": False}
    if is_of_first_rules(stored):
        then |= dict.fromkeys(StoredRules.specs(), False)
        then |= {"select_by": "accuracy", "select_last": False, "drop_copies": False}
        if "feature_columns" not in stored:
            then["standardize"] = False
        if "images" in stored and stored.get("data_augmentation"):
            then["mirror"] = True
        entry = registry.algorithm(algorithm)
        if not isinstance(entry, registry.Unregistered) and registry.adapter_behind(
            entry.base or entry.name
        ):
            then |= {"adapter_search": False, "lame_affinity": "rbf", "mirror": True}
    return then | without_retired(stored)


def training_seed(resume_point: Mapping[str, Any], seed: int, trial: int, todays: int) -> int:
    """Until release 0.3 a resume point did not hold it."""
    if "seed" in resume_point:
        return int(resume_point["seed"])
    took_seed_as_given = is_of_first_rules(resume_point["setting"]) or (trial == 0 and seed >= 10)
    return seed if took_seed_as_given else todays


def why_it_cannot_go_on(resume_point: Mapping[str, Any]) -> str | None:
    details = (resume_point["progress"].get("record") or {}).get(records.KEY, {})
    if details.get("form") == "batch" and details.get("uses_context"):
        return "it is scored in batches whose test examples see each other, which no job now is"
    return None


def selects_last(dataset: str, stored: Hparams) -> bool:
    """True if the last checkpoint is the one to report, also for a job that predates the choice."""
    if is_of_first_rules(stored) and "preset" in stored:
        return bool(specs_of("", dataset, stored["preset"])["select_last"].default)
    return bool(stored.get("select_last"))


def rules(stored: Hparams) -> dict[str, str]:
    """What sets a row apart: a user's data and the test-time methods once gave other numbers."""
    has_changed = stored.keys() & {"drop_copies", "adapter_search"}
    return {"rules": "since 0.3"} if has_changed and not is_of_first_rules(stored) else {}
