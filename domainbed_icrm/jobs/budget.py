"""What jobs consumed, in words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from domainbed_icrm.core.records import FAIR_RATIO, Budget
from domainbed_icrm.errors import listing

EQUALISE = """--hparams '{"examples_per_step": N}' gives all the same"""
_TITLES = {
    "steps": "steps",
    "backbone": "backbone",
    "frozen_bn": "frozen BatchNorm",
    "frozen_backbone": "frozen backbone",
    "augmentation": "augmentation",
}
MAX_LABELS = 3


def summary(budget: Budget) -> str:
    norms = {None: "no BatchNorm", True: "frozen BatchNorm", False: "live BatchNorm"}
    backbone = "frozen backbone" if budget["frozen_backbone"] else "backbone"
    augmentation = "augmentation" if budget["augmentation"] else "no augmentation"
    return (
        f"{budget['steps']:,} steps, {budget['examples_per_step']:,g} examples per step; "
        f"{backbone} {budget['backbone']}, {norms[budget['frozen_bn']]}, {augmentation}"
    )


def budget_differences(budgets: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Each as the end of "The rows differ ...". A key that a budget lacks is not known."""
    # A method that is fitted at once has no budget to compare.
    budgets = {label: own for label, own in budgets.items() if not own.get("at_once")}
    sizes = _by_value(budgets, "examples_per_step")
    if len(sizes) > 1:
        ratio, found = max(sizes) / min(sizes), _listed(dict(sorted(sizes.items())))
        if ratio > FAIR_RATIO:
            yield f"in examples per step, by a factor of {ratio:.3g}: {found}. {EQUALISE}."
        else:
            yield f"slightly in the total size of a batch: {found}."
    for key, title in _TITLES.items():
        if len(groups := _by_value(budgets, key)) > 1:
            yield f"in {title}: {_listed(groups)}."


def _by_value(budgets: Mapping[str, Mapping[str, Any]], key: str) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for label, budget in budgets.items():
        if budget.get(key) is not None:
            groups[budget[key]].append(label)
    return groups


def _listed(groups: Mapping[Any, list[str]]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return value if isinstance(value, str) else f"{value:.10g}"

    return ", ".join(f"{shown(v)} ({listing(labels, MAX_LABELS)})" for v, labels in groups.items())
