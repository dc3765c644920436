"""What a plugin can add, and the hooks through which it does so.

A plugin is a module named in the entry-point group `domainbed`. It is imported by every command,
so it should import nothing heavy: entries name their class as "package.module:Class".
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import pluggy

if TYPE_CHECKING:
    from numpy.random import RandomState

GROUP = "domainbed"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)

Hparams = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    """Which values a hyperparameter accepts, and how an error describes them."""

    expected: str
    accepts: Callable[[Any], bool]


@dataclass(frozen=True)
class Hparam:
    """A hyperparameter.

    `default` is a value, or a function of the other hyperparameters. `draw` gives the value in a
    random search, from a generator seeded by the hyperparameter's name, as in DomainBed.
    """

    default: Any
    draw: Callable[[RandomState], Any] | None = None
    rule: Rule | None = None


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
        return attrgetter(path)(importlib.import_module(module))  # A name may be `icrm:ERM_MAP`.


@dataclass(frozen=True, kw_only=True)
class AlgorithmEntry(Entry):
    """A class with DomainBed's constructor, `update` and `predict`."""

    #: True if `update` gives no meaning to a minibatch's position in the list. Otherwise the
    #: algorithm gets every training environment at each step, whatever `envs_per_step` says.
    any_envs: bool = False
    #: "per-env": a minibatch per environment. "distinct": the same, but cut short rather than
    #: repeat an example. "pooled": minibatches drawn from all environments together.
    sampling: Literal["per-env", "distinct", "pooled"] = "per-env"
    #: True if `update` trains through one call of `self.network`, so DDP can wrap it.
    distributed: bool = False
    #: The algorithm that this one wraps, whose hyperparameters it inherits.
    base: str | None = None
    from_host: bool = False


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


@dataclass(frozen=True, kw_only=True)
class LauncherEntry(Entry):
    """A function of a list of shell commands, as in DomainBed's `command_launchers`.

    If it has a parameter `options`, it also gets the sweep's `LaunchOptions`.
    """

    #: True if it returns only when the jobs have ended, so an unfinished job is a failure.
    waits: bool = False


@dataclass(frozen=True, kw_only=True)
class BackboneEntry(Entry):
    """A function `(input_shape, hparams)` that gives a module with an attribute `n_outputs`."""

    #: True if it comes with trained weights, whose BatchNorm ICRM's family then freezes.
    pretrained: bool = False


class Host(Protocol):
    """A DomainBed checkout, as the rest of the package sees it."""

    root: Path

    @property
    def commit(self) -> str:
        """The checkout's commit, or "unknown"."""

    @property
    def edited(self) -> bool:
        """True if its Python files have uncommitted changes."""

    def entries(self, kind: str) -> Mapping[str, Entry]:
        """Its "algorithm", "dataset" or "launcher" entries, found without importing torch."""

    def default_sweep(self, kind: str) -> list[str]:
        """The algorithms or datasets that its sweep runs when none are named."""

    def hparam_names(self) -> frozenset[str]:
        """Every hyperparameter that its code reads."""

    def own_hparams(self) -> frozenset[str]:
        """Those to which it gives a meaning of its own."""

    def quotes(self, word: str) -> bool:
        """True if its code holds `word` as a text."""

    def opening_data(self) -> AbstractContextManager[None]:
        """What its datasets need while they are built."""

    def hparams(self, algorithm: str, dataset: str, seed: int | None) -> Hparams:
        """Its defaults (`seed` None) or its random draw."""


@hookspec
def domainbed_algorithms() -> Iterable[AlgorithmEntry]:
    """Add algorithms."""
    raise NotImplementedError


@hookspec(firstresult=True)
def domainbed_derived_algorithm(name: str) -> AlgorithmEntry | None:
    """Build an entry for a name that follows a pattern, such as `<Base>_MAP`."""


@hookspec
def domainbed_datasets() -> Iterable[DatasetEntry]:
    """Add datasets."""
    raise NotImplementedError


@hookspec
def domainbed_backbones() -> Iterable[BackboneEntry]:
    """Add values of the `backbone` hyperparameter."""
    raise NotImplementedError


@hookspec
def domainbed_launchers() -> Iterable[LauncherEntry]:
    """Add values of `--command_launcher`."""
    raise NotImplementedError


@hookspec
def domainbed_hparams(algorithm: str, dataset: str, preset: str) -> Mapping[str, Hparam] | None:
    """Add hyperparameters or replace defaults. Other plugins' answers override the built-ins'."""


@hookspec
def domainbed_check_hparams(algorithm: str, dataset: str, hparams: Hparams) -> None:
    """Raise `UserError` if the values do not fit together. Runs before any job is made."""


@hookspec
def domainbed_unused_hparams(
    algorithm: str, dataset: str, hparams: Hparams
) -> Mapping[str, str] | None:
    """Hyperparameters that other values leave without effect, each with the reason."""


@hookspec
def domainbed_checkpoint(job_dir: Path, record: Mapping[str, Any], algorithm: Any) -> None:
    """Called after each checkpoint's record is written. Must not change the algorithm."""


@hookspec(firstresult=True)
def domainbed_host() -> Host | None:
    """Find the DomainBed checkout."""
