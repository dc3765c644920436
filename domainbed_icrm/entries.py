"""What a plugin can add: a name, where its code is, and what it can do."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from operator import attrgetter
from typing import Any

from domainbed_icrm.settings import Hparam


@dataclass(frozen=True)
class Entry:
    """Something with a name. `target` is the object, or "package.module:attribute"."""

    name: str
    target: str | Callable[..., Any]
    summary: str = ""
    _: KW_ONLY
    aliases: tuple[str, ...] = ()
    #: Means the same as any other entry of its name, and serves only where there is none.
    stand_in: bool = False

    def load(self) -> Any:
        if not isinstance(self.target, str):
            return self.target
        module, _, path = self.target.partition(":")
        if not path:
            return pkgutil.resolve_name(self.target)
        return attrgetter(path)(importlib.import_module(module))  # The path may hold a colon.


#: In place of an ability that an algorithm takes from the one that it extends.
_INHERITED: Any = object()
#: What an algorithm has if it neither says so nor extends another.
_ABILITIES = {
    "any_envs": False,
    "sampling": "per-env",
    "distributed": False,
    "trainer": None,
    "attends": False,
    "not_wrappable": None,
    "base": None,
}


@dataclass(frozen=True, kw_only=True)
class AlgorithmEntry(Entry):
    """A class with DomainBed's constructor, `update` and `predict`, such as a `Method`."""

    #: An algorithm whose hyperparameters and checks it has, and any ability below left unsaid.
    extends: str | None = None
    #: True if the class declares hyperparameters in `settings`. `extends` implies it.
    has_settings: bool = False
    from_host: bool = False

    #: True if `update` gives no meaning to a minibatch's position in the list. Otherwise the
    #: algorithm gets every training environment at each step, whatever `envs_per_step` says.
    any_envs: bool = _INHERITED
    #: The name of its feed. "per-env": a minibatch per environment.
    sampling: str = _INHERITED
    #: True if its loss is a mean over examples or sequences, which processes can share out.
    distributed: bool = _INHERITED
    #: The name of its trainer. None: "gradient" if `update` is `Method`'s own, else "update".
    trainer: str | None = _INHERITED
    #: True if `attend` works, so that the report shows its attention and probes its embeddings.
    attends: bool = _INHERITED
    #: Why its update is not one gradient step on one objective, which a wrapper needs.
    not_wrappable: str | None = _INHERITED
    #: The algorithm that this one wraps, whose hyperparameters it inherits.
    base: str | None = _INHERITED

    def __post_init__(self) -> None:
        if self.extends is None:
            vars(self).update({name: _ABILITIES[name] for name in self._unsaid()})

    def inheriting(self, parent: AlgorithmEntry) -> AlgorithmEntry:
        return replace(self, **{name: getattr(parent, name) for name in self._unsaid()})

    def _unsaid(self) -> list[str]:
        return [name for name in _ABILITIES if getattr(self, name) is _INHERITED]


class AdapterEntry(Entry):
    """An `Adapter`. Its name is also an algorithm, which trains as the baseline and then adapts."""


@dataclass(frozen=True, kw_only=True)
class WrapperEntry(Entry):
    """Gives every algorithm a twin `<Base>_<name>`, whose class is `target.around(twin, base)`."""

    trainer: str = "update"
    #: How many batches its step consumes.
    n_batches: int = 1
    #: The hyperparameter whose values the report joins into a curve of IID against OOD accuracy.
    dial: str | None = None

    @property
    def suffix(self) -> str:
        return f"_{self.name}"


@dataclass(frozen=True, kw_only=True)
class DatasetEntry(Entry):
    """A class built as `cls(root, test_envs, hparams)`, with DomainBed's dataset attributes."""

    #: True: the dataset names its own test environments. False: `--test_envs` does.
    #: None: the user's data decides.
    fixed_split: bool | None = False
    needs_data_dir: bool = True
    #: Selects the search ranges for small networks, here and in the host.
    small_images: bool = False
    #: True if its test environments are degrees of one shift, whose mean says little.
    separate_tests: bool = False
    from_host: bool = False
    #: For estimates without the data. No shape means colour pictures of `image_size`.
    input_shape: tuple[int, ...] | None = None
    n_train_envs: int | None = None
    #: The default preset. None is "tuned" where the inputs are vectors, and otherwise "paper".
    preset: str | None = "paper"
    #: From a preset's name to the hyperparameters that the dataset adds, or has defaults for.
    defaults: Callable[[str], Mapping[str, Hparam]] | None = None


@dataclass(frozen=True, kw_only=True)
class BackboneEntry(Entry):
    """A function `(input_shape, hparams)` that gives a module with an attribute `n_outputs`."""

    #: True if it comes with trained weights, whose BatchNorm in-context methods then freeze.
    pretrained: bool = False


class FeedEntry(Entry):
    """A `Feed`, which an algorithm's entry chooses with `sampling`."""


class TransformEntry(Entry):
    """A function of a minibatch's inputs and a `Shift`, for `env_augmentation`."""


class TrainerEntry(Entry):
    """A `Trainer`, which an algorithm's entry chooses with `trainer`."""


class ScenarioEntry(Entry):
    """A `Scenario`."""


@dataclass(frozen=True, kw_only=True)
class MetricEntry(Entry):
    """A function of outputs [n, n_outputs] and targets [n], in NumPy; NaN where undefined."""

    higher_is_better: bool = True
    #: True if it is a fraction, which tables show in percent.
    percent: bool = True
    #: The name of the `Task` that it applies to.
    task: str = "classification"


@dataclass(frozen=True, kw_only=True)
class LauncherEntry(Entry):
    """A function of a list of shell commands, as in DomainBed's `command_launchers`.

    If it has a parameter `options`, it also gets the sweep's `LaunchOptions`.
    """

    #: True if it returns only when the jobs have ended, so an unfinished job is a failure.
    waits: bool = False
    #: True if it can take a `gpus_per_job` below 1.
    shares_gpus: bool = False
