"""Hyperparameters: their rules, and classes that declare them and read them with a type."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from domainbed_icrm.errors import UserError, nearest

if TYPE_CHECKING:
    from numpy.random import RandomState
    from typing_extensions import Self

    from domainbed_icrm.entries import AlgorithmEntry

Hparams = dict[str, Any]
T = TypeVar("T")

PRESETS = ("paper", "release", "quick", "tuned")
#: The presets with small networks and budgets. `tuned` is `quick` where it has no value.
FOR_A_CPU = ("quick", "tuned")
MAX_CONTEXT = 4096
MAX_CONTEXT_SIZES = 256
MAX_WORKERS = 256
#: Each is a hyperparameter, a library and an extra.
TRACKERS = ("tensorboard", "wandb")


@dataclass(frozen=True)
class Rule:
    """Which values a hyperparameter accepts, and how an error describes them."""

    expected: str
    accepts: Callable[[Any], bool]


def integer(low: int, high: float = math.inf) -> Rule:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    return Rule(f"a whole number {span}", lambda v: type(v) is int and low <= v <= high)


def number(low: float = -math.inf) -> Rule:
    span = "" if low == -math.inf else f" of at least {low}"
    return Rule(
        f"a finite number{span}",
        lambda value: type(value) in (int, float) and math.isfinite(value) and value >= low,
    )


def one_of(*choices: object) -> Rule:
    return Rule("one of " + ", ".join(map(json.dumps, choices)), lambda value: value in choices)


def optional(rule: Rule) -> Rule:
    return Rule(f"{rule.expected}, or null", lambda value: value is None or rule.accepts(value))


BOOLEAN = Rule("true or false", lambda value: value in (True, False))
TEXT = Rule("a text", lambda value: isinstance(value, str) and bool(value))
POSITIVE = Rule("a number above 0", lambda value: number(0).accepts(value) and value > 0)
BELOW_ONE = Rule("a number from 0 to below 1", lambda value: number(0).accepts(value) and value < 1)
SHARE = Rule("a number from 0 to 1", lambda value: number(0).accepts(value) and value <= 1)
STRENGTH = Rule("a number from 0 to 10", lambda value: number(0).accepts(value) and value <= 10)
CONTEXT_SIZES = Rule(
    f"a list of 1 to {MAX_CONTEXT_SIZES} different whole numbers from 0 to {MAX_CONTEXT}",
    lambda sizes: (
        isinstance(sizes, list)
        and 0 < len(sizes) <= MAX_CONTEXT_SIZES
        and all(integer(0, MAX_CONTEXT).accepts(size) for size in sizes)
        and len(set(sizes)) == len(sizes)
    ),
)


NAMES = Rule(
    "a name or a list of names",
    lambda names: all(type(n) in (str, int) for n in (names if type(names) is list else [names])),
)
NUMBERS = Rule(
    "a number or a list of numbers",
    lambda codes: all(map(number().accepts, codes if type(codes) is list else [codes])),
)
CODES = Rule(
    f"{NUMBERS.expected}, or those for each column by its name",
    lambda codes: all(map(NUMBERS.accepts, codes.values() if type(codes) is dict else [codes])),
)
COLUMNS = Rule("a column's name, or a list of them", lambda v: bool(v) and NAMES.accepts(v))
COLUMN_OR_NONE = Rule("a column's name, or false for none", lambda v: v is False or TEXT.accepts(v))


#: The rule of a hyperparameter that states none, by the type of its default.
_BY_TYPE = {bool: BOOLEAN, int: number(), float: number(), str: TEXT}


@dataclass(frozen=True)
class Hparam:
    """A hyperparameter.

    `default` is a value, or a function of the other hyperparameters. `draw` gives the value in a
    random search, from a generator seeded by the hyperparameter's name, as in DomainBed.
    """

    default: Any
    draw: Callable[[RandomState], Any] | None = None
    rule: Rule | None = None
    _: KW_ONLY
    #: It acts only after training, so `evaluate` may change it.
    test_time: bool = False
    #: A dataset's: a method's own default does not replace it. A stand-in's: it also goes to the
    #: method of that name in DomainBed.
    firm: bool = False

    def check(self, name: str, value: object) -> None:
        if (rule := self.rule or _BY_TYPE.get(type(self.default))) and not rule.accepts(value):
            raise UserError(f"The hyperparameter {name} must be {rule.expected}, not {value!r}.")


def check_values(values: Hparams, specs: Mapping[str, Hparam], owner: str) -> None:
    for name, value in values.items():
        if name not in specs:
            raise UserError(f"{owner} has no setting {name!r}.{nearest(name, specs)}")
        specs[name].check(name, value)


def override(specs: dict[str, Hparam], newer: Mapping[str, Hparam]) -> dict[str, Hparam]:
    """A new default keeps the rule of the one it replaces, and whether it acts at test time."""

    def merged(old: Hparam, new: Hparam) -> Hparam:
        return replace(new, rule=new.rule or old.rule, test_time=new.test_time or old.test_time)

    return specs | {k: merged(specs[k], v) if k in specs else v for k, v in newer.items()}


class Setting(Generic[T]):
    """A field of `Settings`. Keywords such as `quick=2` give a preset another default."""

    def __init__(
        self,
        default: T | Callable[[Hparams], T],
        rule: Rule | None = None,
        draw: Callable[[RandomState], T] | None = None,
        *,
        test_time: bool = False,
        **by_preset: T | Callable[[Hparams], T],
    ) -> None:
        if unknown := by_preset.keys() - set(PRESETS):
            raise TypeError(f"There is no preset {min(unknown)!r}.")
        if "quick" in by_preset:
            by_preset.setdefault("tuned", by_preset["quick"])
        self.default, self.by_preset = default, by_preset
        self.rule, self.draw, self.test_time = rule, draw, test_time

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, settings: Settings, owner: type | None = None) -> T:
        if settings is None:
            return self
        if self.name in settings.hparams:
            return settings.hparams[self.name]
        default = self.spec(settings.hparams.get("preset", PRESETS[0])).default
        return default(_Completed(settings)) if callable(default) else default

    def spec(self, preset: str) -> Hparam:
        default = self.by_preset.get(preset, self.default)
        return Hparam(default, self.draw, self.rule, test_time=self.test_time)


class Settings:
    """A typed view of `hparams`.

    As a class attribute, `settings = MySettings()`, it shows each instance's own `hparams`.
    """

    def __init__(self, hparams: Hparams | None = None) -> None:
        self.hparams = {} if hparams is None else hparams

    def __get__(self, owner: Any, kind: type | None = None) -> Self:
        return self if owner is None else type(self)(owner.hparams)

    @classmethod
    def specs(cls, dataset: str = "", preset: str = PRESETS[0]) -> dict[str, Hparam]:
        """What it adds to every job's. Override it for defaults that depend on the dataset."""
        specs: dict[str, Hparam] = {}
        for kind in reversed(cls.__mro__):
            if kind not in (DomainBedSettings, JobSettings):
                specs = override(specs, fields_of(kind, preset))
        return specs

    @classmethod
    def named(cls, *names: str) -> dict[str, Hparam]:
        """Some of its settings, in the form that hooks and datasets give them."""
        return {name: getattr(cls, name).spec(PRESETS[0]) for name in names}

    def check(self, algorithm: AlgorithmEntry) -> None:
        """Raise `UserError` if the values do not fit together. Runs before any job is made."""

    def unused(self) -> dict[str, str]:
        """The settings that other values leave without effect, each with the reason."""
        return {}


def fields_of(kind: type, preset: str = PRESETS[0]) -> dict[str, Hparam]:
    """The settings that the class declares itself."""
    return {name: v.spec(preset) for name, v in vars(kind).items() if isinstance(v, Setting)}


class _Completed(dict[str, Any]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.hparams)
        self.settings = settings

    def __missing__(self, name: str) -> Any:
        return getattr(self.settings, name)


class DomainBedSettings(Settings):
    """DomainBed's own. These defaults hold where neither a checkout nor the dataset gives one."""

    lr = Setting(1e-3, number(0))
    weight_decay = Setting(0.0, number(0))
    batch_size = Setting(32, integer(1, 10**6))
    class_balanced = Setting(False, BOOLEAN)
    data_augmentation = Setting(True, BOOLEAN)
    nonlinear_classifier = Setting(False, BOOLEAN)
    freeze_bn = Setting(False, BOOLEAN)
    resnet_dropout = Setting(0.0, number(0))


class JobSettings(DomainBedSettings):
    """The settings of every job. A method's settings extend it, and so can read these too."""

    preset = Setting(PRESETS[0], one_of(*PRESETS), release="release", quick="quick", tuned="tuned")
    context_sizes = Setting([0, 25, 50, 75, 100], CONTEXT_SIZES)
    envs_per_step = Setting(0, integer(0))
    examples_per_step = Setting[int | None](None, optional(integer(1, 10**7)))
    examples_per_pass = Setting(0, integer(0))
    cuda_graph = Setting[bool | str]("auto", one_of("auto", True, False))
    backbone = Setting("host", TEXT)
    weights = Setting("pretrained", TEXT)
    feature_dropout = Setting(0.0, BELOW_ONE)
    input_noise = Setting(0.0, STRENGTH)
    #: Whether `tuned` gives its values for tables, vectors and frozen features.
    vector_inputs = Setting(False, BOOLEAN)
    early_stopping = Setting(False, BOOLEAN)
    precision = Setting[str](
        # bf16 keeps under three digits, which would blur an amount.
        lambda hp: "auto_gpu" if hp["preset"] == "tuned" and hp["task"] != "regression" else "fp32",
        one_of("fp32", "bf16", "auto", "auto_gpu"),
    )
    lr_schedule = Setting("constant", one_of("constant", "one_cycle"))
    steps = Setting[int | None](None, optional(integer(1, 10**9)))
    checkpoint_freq = Setting[int | None](None, optional(integer(1)))
    train_holdout = Setting(True, BOOLEAN)
    #: It belongs to the data. A job notes regression here, since some defaults depend on it.
    task = Setting[str | None](None, optional(one_of("classification", "regression")))
    select_by = Setting[str](lambda hp: "rmse" if hp["task"] == "regression" else "accuracy", TEXT)
    select_last = Setting(False, BOOLEAN)
    env_augmentation = Setting(0.0, STRENGTH)
    env_transforms = Setting("auto", TEXT)
    context_variety = Setting(0.0, SHARE)
    keep_optimizer = Setting[bool | None](None, optional(BOOLEAN))
    tensorboard = Setting(False, BOOLEAN)
    wandb = Setting[str | None](None, optional(TEXT))

    def n_minibatches(self, n_train: int) -> int:
        """How many of the training environments a batch samples."""
        return min(self.envs_per_step or n_train, n_train)

    def unused(self) -> dict[str, str]:
        unused = {} if self.env_augmentation else {"env_transforms": "env_augmentation is 0"}
        if self.lr_schedule != "constant":
            unused["keep_optimizer"] = "only a job with a constant lr_schedule can be continued"
        for start in [name for name in self.hparams if name.endswith("penalty_anneal_iters")]:
            if self.steps and (step := self.hparams[start]) >= self.steps:
                weight = start.replace("penalty_anneal_iters", "lambda")
                unused[weight] = f"it applies from step {step} ({start}), after the last"
        return unused


class BackboneSettings(JobSettings):
    """Any method can take these, but only some list them among their defaults."""

    freeze_backbone = Setting(False, BOOLEAN)


def _unset(rule: Rule) -> Setting[Any]:
    return Setting(None, optional(rule))


class ReaderSettings(JobSettings):
    """How data is read. A dataset lists those that it takes; the others have these values."""

    file, images, encoding = _unset(TEXT), _unset(TEXT), _unset(TEXT)
    layout = _unset(one_of("folders", "lists", "table"))
    input_column, label_column, domain_column = _unset(TEXT), _unset(TEXT), _unset(COLUMNS)
    split_column, order_column = _unset(COLUMN_OR_NONE), _unset(COLUMN_OR_NONE)
    test_domains, val_domains = _unset(NAMES), _unset(NAMES)
    feature_columns, categorical_columns = _unset(NAMES), _unset(NAMES)
    # These say what is meant where the data has two readings.
    drop_columns, keep_columns = _unset(NAMES), _unset(NAMES)
    date_order = _unset(one_of("DMY", "MDY", "YMD"))
    missing_labels = _unset(one_of("drop", "keep"))
    decimal = _unset(one_of(".", ","))
    missing_values = _unset(CODES)
    channels_last = _unset(BOOLEAN)
    standardize = Setting(True, BOOLEAN)
    drop_copies = Setting(False, BOOLEAN)
    image_size = Setting(224, integer(8, 2048))
    #: Whether a picture may be mirrored, in training or by a test-time method.
    mirror = Setting(False, BOOLEAN)
    max_tokens = Setting(256, integer(4, 8192))


class StoredRules(Settings):
    """No user can set these. `storage.migrate` turns them off for a model that needs that."""

    #: Whether names are normalised, columns are screened, and doubtful data is refused.
    screens_data = Setting(True)
    #: Whether ordered data holds out its last stretch, rather than a random part.
    holds_out_in_time = Setting(True)
    #: Whether a pretrained backbone has its makers' pixels and pooling, and any can be frozen.
    faithful_backbones = Setting(True)
