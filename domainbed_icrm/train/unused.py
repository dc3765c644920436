"""The hyperparameters that a user set, and that a job would ignore."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from domainbed_icrm.catalogue import declarations, registry
from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue.hparam_owners import HOSTS
from domainbed_icrm.catalogue.hparams import defaults_and_a_draw
from domainbed_icrm.catalogue.own_data import OF_A_FILE
from domainbed_icrm.records import Budget
from domainbed_icrm.settings import PRESETS, Hparams
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.origin import foreign, method_code, quoted
from domainbed_icrm.train.reachable import Statement

#: Every job declares these, but only some backbones and datasets read them.
_IF_READ = {"weights", "feature_dropout", "train_holdout", "freeze_backbone"}
_IF_READ |= {*OF_A_FILE, "max_tokens"}
_READ_BY_THE_LOOP = {"batch_size", "class_balanced"}


class Watched(dict[str, Any]):
    """Hyperparameters that note which of them are read, in their copies too."""

    def __init__(self, values: Mapping[str, Any] = {}, read: set[str] | None = None) -> None:
        super().__init__(values)
        self.read = set() if read is None else read

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def copy(self) -> Watched:
        return Watched(self, self.read)

    def __or__(self, other: Any) -> Any:
        return Watched({**self, **other}, self.read)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def unused_hparams(
    args: JobArgs,
    hparams: Hparams,
    read: Collection[str],
    algorithm: Any,
    helpers: Sequence[object],
    budget: Budget,
) -> dict[str, str]:
    """Each with the reason. `read` is what building the data and the algorithm looked up."""
    chosen, entry = hyperparameters.parse(args.hparams), registry.algorithm(args.algorithm)
    others = foreign(method_code(algorithm, helpers))
    declared = declarations.declared(entry.name, args.dataset_entry, hparams["preset"])
    used = {*read, *quoted(others), *_READ_BY_THE_LOOP}
    reasons = _overridden(args, chosen, budget)
    reasons |= declarations.without_effect(entry.name, args.dataset, hparams)
    unused = {}
    for key in chosen:
        name = key.removeprefix(registry.PREFIX)
        ours = name != key or HOSTS + name not in hparams
        if ours and name in reasons:
            unused[key] = reasons[name]
        elif not (name in used or name in declared - _IF_READ or _is_composed(name, others)):
            unused[key] = "neither the method, its backbone nor the dataset reads it"
    return unused


def _overridden(args: JobArgs, chosen: Hparams, budget: Budget) -> dict[str, str]:
    flags = [name for name in ("steps", "checkpoint_freq") if getattr(args, name)]
    reasons = {n: f"--{n} overrides it" for n in flags if chosen.get(n) != getattr(args, n)}
    if budget["frozen_bn"] is None:
        reasons["freeze_bn"] = "the backbone has no BatchNorm"
    elif chosen.get("freeze_bn", budget["frozen_bn"]) != budget["frozen_bn"]:
        state = "frozen" if budget["frozen_bn"] else "live"
        reasons["freeze_bn"] = f"the backbone's BatchNorm is {state} whatever it says"
    if chosen.get("data_augmentation") and not budget["augmentation"]:
        reasons["data_augmentation"] = "the dataset has no augmentation"
    if (chosen.get("examples_per_pass") or 0) >= budget["examples_per_step"]:
        reasons["examples_per_pass"] = "a step has no more examples than that"
    if budget["backbone"] == "its own":
        reasons["backbone"] = "the method builds a network of its own"
    if chosen.get("preset", PRESETS[0]) != PRESETS[0]:
        rest = {name: value for name, value in chosen.items() if name != "preset"}
        given, usual = (
            [
                v | {"preset": ""}
                for v in defaults_and_a_draw(args.algorithm, args.dataset_entry, values)
            ]
            for values in (chosen, rest)
        )
        if given == usual:
            reasons["preset"] = "it gives the same values as the default one"
    return reasons


def _is_composed(name: str, code: Collection[Statement]) -> bool:
    """True if a look-up such as `hparams[f"{prefix}_lambda"]` could mean it."""
    for node in (node for statement in code for node in ast.walk(statement.node)):
        if isinstance(node, ast.Subscript) and "hparams" in ast.unparse(node.value):
            texts = [n.value for n in ast.walk(node.slice) if isinstance(n, ast.Constant)]
            pattern = ".*".join(re.escape(text) for text in texts if isinstance(text, str))
            if not isinstance(node.slice, ast.Constant) and re.search(pattern, name):
                return True
    return False


def sentence(name: str, reason: str, where: str) -> str:
    return f"The hyperparameter {name} is not used by {where}, so it has no effect: {reason}."
