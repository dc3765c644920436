"""Which of the hyperparameters that a user chose have no effect on a training."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from domainbed_icrm import notices, registry
from domainbed_icrm.methods.base import Method
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry.presets import OF_A_FILE

if TYPE_CHECKING:
    from domainbed_icrm.train.experiment import Experiment
    from domainbed_icrm.train.training import Training

#: The subject of the warning about a hyperparameter.
UNUSED = "unused {}"
FRAMEWORKS = {*sys.stdlib_module_names, "torch", "torchvision", "wilds", "domainbed_icrm"}
#: Every job declares these, but only some backbones and datasets read them.
_IF_READ = {"weights", "feature_dropout", "input_noise", "train_holdout", "freeze_backbone"}
_IF_READ |= {*OF_A_FILE, "max_tokens"}
#: A word in quotes, also beside the field of an f-string; or an attribute of some settings.
_LOOK_UP = re.compile(r"""["'}](\w+)(?=["'{])|(?:hp\w*|cfg|config|settings)\.(\w+)""")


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


def warn_of_unused(reasons: Mapping[str, str], where: str) -> None:
    for name, reason in reasons.items():
        sentence = (
            f"The hyperparameter {name} is not used by {where}, so it has no effect: {reason}."
        )
        notices.warn(sentence, about=UNUSED.format(name))


def unused_hparams(training: Training) -> dict[str, str]:
    """The chosen values without effect, each with the reason."""
    experiment, hparams = training.experiment, training.hparams
    method, source = experiment.method, experiment.source
    reasons = _overridden(training) | hyperparameters.without_effect(method, source.name, hparams)
    used = hyperparameters.declared(method, source, training.settings.preset) - _IF_READ
    used |= training.read_hparams | {"batch_size", "class_balanced"}
    if isinstance(training.method, Method) and training.method.overrides("loss", Method):
        used |= {"lr", "weight_decay"}  # Its optimizer is made on first use.
    unused = {}
    for key in experiment.chosen:
        name = registry.unmarked(key)
        is_ours = name != key or registry.HOSTS + name not in hparams
        if is_ours and name in reasons:
            unused[key] = reasons[name]
        elif name not in used and not _may_look_up(classes_of(training), name):
            unused[key] = "neither the method, its backbone nor the dataset reads it"
    return unused


def _overridden(training: Training) -> dict[str, str]:
    experiment, chosen, reasons = training.experiment, training.experiment.chosen, {}
    for name in ("steps", "checkpoint_freq"):
        if (flag := getattr(experiment, name)) and chosen.get(name) != flag:
            reasons[name] = f"--{name} overrides it"
    if training.has_frozen_bn is None:
        reasons["freeze_bn"] = "the backbone has no BatchNorm"
    elif chosen.get("freeze_bn", training.has_frozen_bn) != training.has_frozen_bn:
        state = "frozen" if training.has_frozen_bn else "live"
        reasons["freeze_bn"] = f"the backbone's BatchNorm is {state} whatever it says"
    if chosen.get("data_augmentation") and not training.is_augmented:
        reasons["data_augmentation"] = "the dataset has no augmentation"
    if chosen.get("examples_per_pass", 0) >= training.examples_per_step:
        reasons["examples_per_pass"] = "a step has no more examples than that"
    if training.backbone is None and training.method.trains:
        reasons["backbone"] = "the method builds a network of its own"
    if "preset" in chosen and _preset_changes_nothing(experiment):
        reasons["preset"] = "it gives the same values as the default one"
    return reasons


def _preset_changes_nothing(experiment: Experiment) -> bool:
    rest = {name: value for name, value in experiment.chosen.items() if name != "preset"}
    if experiment.chosen["preset"] == hyperparameters.usual_preset(experiment.source, rest):
        return False

    def values(chosen: dict[str, Any]) -> list[dict[str, Any]]:
        draws = hyperparameters.defaults_and_a_draw(experiment.method, experiment.source, chosen)
        return [draw | {"preset": ""} for draw in draws]

    return values(experiment.chosen) == values(rest)


def classes_of(training: Training) -> list[type]:
    """Those of the algorithm, any that it wraps, its trainer and its feed, with their bases."""
    parts = training.algorithm.modules()
    kinds = [type(part) for part in parts if callable(getattr(part, "update", None))]
    # A class that was made at run time, as an adapter's algorithm is, holds its parts.
    kinds += [value for kind in kinds for value in vars(kind).values() if isinstance(value, type)]
    kinds += [type(training.trainer), type(training.feeds[0])]
    return list(dict.fromkeys(base for kind in kinds for base in kind.__mro__))


def is_foreign(module: str) -> bool:
    """True for a checkout's, a plugin's or a user's."""
    return module.partition(".")[0] not in FRAMEWORKS


def looked_up(code: str) -> set[str]:
    """The words that the code might look up among hyperparameters."""
    return {quoted or attribute for quoted, attribute in _LOOK_UP.findall(code)}


def _may_look_up(classes: Iterable[type], name: str) -> bool:
    """Whether others' classes, or functions beside them, name it or a part, like `_lambda`."""
    foreign = [kind for kind in classes if is_foreign(kind.__module__)]
    modules = filter(None, {inspect.getmodule(kind) for kind in foreign})
    beside = [v for module in modules for v in vars(module).values() if inspect.isfunction(v)]
    code: list[Any] = [*foreign, *(f for f in beside if is_foreign(f.__module__))]
    try:
        words = looked_up("\n".join(map(inspect.getsource, code)))
    except (OSError, TypeError):  # A notebook's class has no source, so nothing can be said.
        return True
    starts = tuple(word for word in words if word.endswith("_") and word != "_")
    ends = tuple(word for word in words if word.startswith("_") and word != "_")
    return name in words or name.startswith(starts) or name.endswith(ends)
