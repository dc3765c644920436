"""`Domains`: labelled examples in domains, each for training, validation or testing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from domainbed_icrm import notices, registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.records import GIVEN_IN_PYTHON, Overlap, Role
from domainbed_icrm.core.task import Metric, Task
from domainbed_icrm.data import leaks
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.contents import content_digest, with_labels
from domainbed_icrm.data.environment import Environment, Split, official_parts
from domainbed_icrm.data.leaks import Seen
from domainbed_icrm.data.ranges import Ranges
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.reading.source import InMemory, Registered, Source
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry import presets
from domainbed_icrm.registry.backbones import encoder_of
from domainbed_icrm.runtime.hashing import fingerprint, seed_hash
from domainbed_icrm.runtime.state import preserve_state
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

if TYPE_CHECKING:
    from domainbed_icrm.reading.groups import RawData

#: Python's short names for options of the reader.
_SHORT = {
    "features": "feature_columns",
    "categorical": "categorical_columns",
    "drop": "drop_columns",
    "keep": "keep_columns",
}
#: Options that are a job's hyperparameters too, and so may also be given to `fit`.
_OF_A_JOB = presets.STANDARDIZE | presets.SPLITTING
_OF_THE_READER = presets.LABELS | presets.FEATURES | presets.CHANNELS
#: Training accuracy is only watched, never reported, so it is taken on a fixed sample.
SAMPLED_ENVIRONMENTS = 16
SAMPLED_EXAMPLES = 200
#: In ordered data, a quarter of a held-out stretch's length lies unused before it, up to this.
MAX_GAP = 1000
#: Of many ordered training domains, only one in so many has its end held out.
MANY_ENDS, ONE_END_IN = 8, 4


@dataclass(frozen=True)
class Holdout:
    """How the domains are divided: DomainBed's trial, and its two shares."""

    trial_seed: int = 0
    #: The share of a domain that is held out, to choose checkpoints.
    fraction: float = 0.2
    #: The share of a test domain that is set aside as unlabeled examples.
    unlabeled_fraction: float = 0

    @staticmethod
    def of(args: dict[str, Any]) -> Holdout:
        """From a record's `args`."""
        names = ("trial_seed", "holdout_fraction", "uda_holdout_fraction")
        return Holdout(*(args[name] for name in names if name in args))


@dataclass(frozen=True, repr=False, eq=False)
class Domains:
    """What `fit` and `evaluate` take. Each reads the `source` again as its model needs it."""

    source: Source
    dataset: EnvironmentDataset
    roles: list[Role]
    #: For each environment, its non-empty splits by part: "in", and maybe "out" and "uda".
    splits: list[dict[str, Split]]
    #: How many examples are in no split, as copies of others.
    n_copies: int = 0

    @staticmethod
    def from_arrays(
        x: Any,
        y: Any,
        domain: Any,
        split: Any = None,
        order: Any = None,
        *,
        test: Any = None,
        val: Any = None,
        **options: Any,
    ) -> Domains:
        """From NumPy, torch or lists, with a row for each example. Vectors are read as a table is.

        `split` holds train, val or test for each row. Without it, `test` and `val` name domains,
        and the rest train. With `order`, such as a time, an example's context is what came before.
        """
        from domainbed_icrm.reading import routes  # It takes pandas, which most jobs do not.

        given = routes.of_arrays(x, {"label": y, "domain": domain, "split": split, "order": order})
        shape = given.x.shape[1:]
        shape = (shape[-1], *shape[:-1]) if ReaderSettings(options).channels_last else shape
        return _in_memory(given, tuple(shape), options, test, val)

    @staticmethod
    def from_texts(
        texts: Any,
        y: Any,
        domain: Any,
        split: Any = None,
        order: Any = None,
        *,
        test: Any = None,
        val: Any = None,
        **options: Any,
    ) -> Domains:
        """As `from_arrays`, for a list of texts. The backbone is a Hugging Face encoder."""
        from domainbed_icrm.reading import routes

        keys = {"label": y, "domain": domain, "split": split, "order": order}
        given = routes.of_texts(texts, keys)
        return _in_memory(given, None, options, test, val)

    @staticmethod
    def from_frame(
        frame: Any,
        label: Any,
        domain: Any,
        split: Any = None,
        order: Any = None,
        *,
        test: Any = None,
        val: Any = None,
        **options: Any,
    ) -> Domains:
        """From a table of pandas, polars or Arrow, and the names of its columns.

        Several columns may make the `domain` together. The others are the features, but for those
        in `drop`. Those in `keep` are features whatever the reader finds in them.
        """
        from domainbed_icrm.reading import routes

        named = {"label": label, "domain": domain, "split": split, "order": order}
        columns: Hparams = {
            f"{meaning}_column": name if name is None or name is False else str(name).strip()
            for meaning, name in named.items()
        }
        if isinstance(domain, list | tuple) and domain:
            columns["domain_column"] = [str(name).strip() for name in domain]
        table = routes.copy_of(frame)
        route = partial(routes.of_frame, table)
        return _in_memory(route, (table.shape[1],), options, test, val, columns)

    @staticmethod
    def from_folder(
        path: str | PathLike[str], *, test: Any = None, val: Any = None, **options: Any
    ) -> Domains:
        """From `domain/class/image` folders, or a CSV manifest of images."""
        options = {name: value for name, value in options.items() if value is not None}
        return Domains.from_name(
            registry.built_in("ImageDomains"), path, test=test, val=val, **options
        )

    @staticmethod
    def from_name(
        name: str,
        data_dir: str | PathLike[str] | None = None,
        *,
        test: Any = None,
        val: Any = None,
        **options: Any,
    ) -> Domains:
        """A dataset that `domainbed-icrm list` shows. `test` and `val` name domains.

        Other keywords are hyperparameters that the dataset reads.
        """
        from domainbed_icrm.reading.groups import as_names

        entry = registry.dataset(name)
        folder = None if data_dir is None else str(Path(data_dir).expanduser())
        if entry.needs_data_dir and folder is None:
            raise UserError(f"{entry.name} needs data_dir.")
        usual = hyperparameters.values(BASELINE, entry)
        options = {
            _SHORT[k] if k in _SHORT and _SHORT[k] in usual else k: v for k, v in options.items()
        }
        source = Registered(entry=entry, data_dir=folder, options=options)
        if test is None or "test_domains" not in usual or "test_domains" in options:
            return Domains.of(source.with_roles(test, val))
        # A file of rows gets the roles from its reader, exactly as a frame does.
        roles = {"test_domains": as_names(test), "val_domains": as_names(val) or None}
        return Domains.of(replace(source, options=options | roles, has_named_roles=True))

    @staticmethod
    def of(source: Source, dataset: EnvironmentDataset | None = None) -> Domains:
        """Whole domains. Without `dataset`, the source is read with the default hyperparameters."""
        dataset = source.read_as_usual() if dataset is None else dataset
        source.check_test_envs(len(dataset))
        tests = source.test_envs or [0]
        roles: list[Role] = [
            env.role or ("test" if i in tests else "train")
            for i, env in enumerate(dataset.datasets)
        ]
        return Domains(source, dataset, roles, [{"in": Split.whole(e)} for e in dataset.datasets])

    def __reduce__(self) -> tuple[Any, ...]:
        """The source is the smaller part, and all else of a user's `Domains` follows from it."""
        return Domains.of, (self.source,)

    def __repr__(self) -> str:
        roles, dataset = self.roles, self.dataset
        counts = ", ".join(f"{roles.count(role)} {role}" for role in dict.fromkeys(roles))
        examples = sum(map(len, dataset.datasets))
        return (
            f"Domains({counts}; {examples:,} examples of shape {tuple(dataset.input_shape)}; "
            f"{self.task})"
        )

    @property
    def task(self) -> Task:
        return self.dataset.task

    @cached_property
    def has_integer_inputs(self) -> bool:
        with preserve_state():
            return not self.dataset[0].load(np.arange(1)).is_floating_point()

    @property
    def environments(self) -> list[Environment]:
        return self.dataset.datasets

    @property
    def originals(self) -> list[Environment]:
        return [env.original() for env in self.environments]

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    @cached_property
    def content(self) -> str | None:
        return None if self.dataset.covers_content else content_digest(self.originals)

    @cached_property
    def files(self) -> str | None:
        """A digest of every image file's bytes, of which the fingerprint samples only a few."""
        if self.originals[0].in_memory or not self.originals[0].files():
            return None
        pairs = zip(leaks.keys_of(self.dataset) or [], self.originals, strict=False)
        return fingerprint(*(np.sort(with_labels(keys, env.labels)) for keys, env in pairs))

    @cached_property
    def overlap(self) -> Overlap | None:
        return None if self._keys is None else leaks.find_overlap(self._keys, self.roles)

    @cached_property
    def shared(self) -> dict[int, np.ndarray]:
        """If there is an overlap: which of each test environment's scored examples are in it."""
        if not (self._keys and self.overlap and self.overlap["examples"]):
            return {}
        others = [keys for keys, role in zip(self._keys, self.roles, strict=True) if role != "test"]
        tests = {i: self._keys[i][self.splits[i]["in"].indices] for i in self.indices("test")}
        found = np.isin(np.concatenate(list(tests.values())), np.concatenate(others))
        return dict(
            zip(tests, np.split(found, np.cumsum([*map(len, tests.values())])), strict=False)
        )

    @cached_property
    def _keys(self) -> list[np.ndarray] | None:
        used = [[split.indices for split in parts.values()] for parts in self.splits]
        return leaks.keys_of_copies(self.dataset, used if self.n_copies else None)

    @cached_property
    def seen(self) -> Seen:
        splits = [
            (i, split)
            for i, parts in enumerate(self.splits)
            if self.roles[i] != "test"
            for split in parts.values()
        ]
        return Seen.of(self.dataset, splits)

    @cached_property
    def ranges(self) -> Ranges | None:
        return Ranges.of(self.dataset.readers, self.parts("train", "in"))

    @property
    def caveats(self) -> list[str]:
        """What the reader of a table must know about the data."""
        found = list(self.dataset.notes)
        if self.n_copies:
            found.append(
                f"Against train/test overlap, {self.n_copies:,} copies of examples that are scored "
                "are left out of training and validation. With drop_copies false they stay."
            )
        if self.overlap is None:
            found.append("The dataset does not show its files, so its splits were not compared.")
        return found

    @cached_property
    def unseen_classes(self) -> list[str]:
        if "test" not in self.roles:
            return []
        return self.task.unseen(self.targets("train"), self.targets("test"))

    def targets(self, role: Role) -> np.ndarray:
        return np.concatenate([split.labels for split in self.parts(role, "in")])

    @cached_property
    def all_targets(self) -> np.ndarray:
        return np.concatenate([env.labels for env in self.environments])

    def metric(self, entry: MetricEntry) -> Metric:
        return self.task.measuring(entry.load(), self.all_targets)

    def check_has_tests(self) -> None:
        if "test" not in self.roles:
            raise UserError("data has no test domain, which this needs. Give it split= or test=.")

    def indices(self, role: Role) -> list[int]:
        return [i for i, its_role in enumerate(self.roles) if its_role == role]

    def parts(self, role: Role, part: str) -> list[Split]:
        return [self.splits[i][part] for i in self.indices(role) if part in self.splits[i]]

    def over(self, dataset: EnvironmentDataset) -> Domains:
        """The same roles and splits, of other environments with the same rows."""
        splits = [
            {part: replace(split, env=env) for part, split in parts.items()}
            for env, parts in zip(dataset.datasets, self.splits, strict=True)
        ]
        return replace(self, dataset=dataset, splits=splits)

    def validation(self) -> list[Split]:
        """What chooses checkpoints and settings."""
        return self.parts("val", "in") or self.parts("train", "out")

    def only_validation(self) -> Domains:
        """With no other split, and so with no test domain."""
        kept = set(self.validation())
        splits = [{name: s for name, s in parts.items() if s in kept} for parts in self.splits]
        roles: list[Role] = ["train" if role == "test" else role for role in self.roles]
        return replace(self, roles=roles, splits=splits)

    def spare(self) -> list[Split]:
        """Where a lone test environment finds another's examples."""
        return (self.parts("val", "in") or self.parts("train", "in"))[:1]

    def scored_splits(self) -> Iterator[tuple[int, Split]]:
        return iter(self._scored)

    @cached_property
    def _scored(self) -> list[tuple[int, Split]]:
        """The same objects at every checkpoint, by which the evaluator knows its plans."""
        train, scored = self.indices("train"), []
        sampled = train[:: -(-len(train) // SAMPLED_ENVIRONMENTS)]
        for i, parts in enumerate(self.splits):
            for split in parts.values():
                if self.roles[i] != "train" or split.part != "in":
                    scored.append((i, split))
                elif i in sampled:
                    scored.append((i, split.sample(SAMPLED_EXAMPLES)))
        return scored


def for_training(
    source: Source,
    hparams: Hparams,
    holdout: Holdout,
    seed: int = 0,
    readers: Sequence[Reader] | None = None,
) -> Domains:
    """`readers` are a trained model's. Without them, the training environments fit new ones."""
    dataset, is_given = source.read(hparams, seed, readers or ()), source.name == GIVEN_IN_PYTHON
    if dataset.untrainable:
        raise UserError(dataset.untrainable)
    if dataset.is_users and not is_given:
        leaks.check_trainable(dataset, source.data_dir)
    if readers is not None or len(dataset.input_shape) > 1 or encoder_of(hparams):
        from domainbed_icrm.data.features import for_backbone  # Plain vectors need none of it.

        dataset = for_backbone(dataset, hparams, readers)
    data = divided(Domains.of(source, dataset), holdout, hparams)
    if "train" in data.roles and not data.parts("train", "in"):
        raise UserError(
            "Every training example is a copy of a test or validation example. If equal examples "
            "are usual in this data, set drop_copies to false."
        )
    # Tables need a test environment, but a model that is fitted in Python does not.
    for role in ("train",) if is_given else ("train", "test"):
        if role not in data.roles:
            raise UserError(f"{source.name} is left with no {role} environment.")
    return data


def divided(data: Domains, holdout: Holdout, hparams: Hparams) -> Domains:
    """With DomainBed's splits of each domain, and with copies kept to one side of them."""
    dataset, roles, settings = data.dataset, data.roles, ReaderSettings(hparams)
    in_time = StoredRules(hparams).holds_out_in_time

    def holds_out() -> bool:
        return "val" not in roles if settings.train_holdout is None else settings.train_holdout

    def part_of(
        split: Split, share: float, seed: int, part: str, trains: bool
    ) -> tuple[Split, Split]:
        count = int(len(split) * share)
        if not (split.env.ordered and in_time):
            return split.divide(count, seed, part)
        # Neighbours in time are nearly copies, so a random part would be as good as trained on.
        return split.divide_in_time(count, part, min(count // 4, MAX_GAP) * trains)

    # If every domain gave up its end, training would never see one, such as a worn-out battery.
    ordered = [i for i in data.indices("train") if dataset[i].ordered and in_time]
    spared = set(ordered).difference(ordered[::ONE_END_IN]) if len(ordered) >= MANY_ENDS else set()
    splits = []
    for i, env in enumerate(dataset.datasets):
        seed = seed_hash(holdout.trial_seed, 0 if dataset.SHARED_EXAMPLES else i)
        held, kept = [], Split.whole(env)
        out = None
        if env.official:
            kept, out = official_parts(env, roles[i] == "train")
            if env.role is None and roles[i] == "test":  # Scored whole, under both of the keys.
                out = replace(kept, part="out")
        if out is not None:
            held.append(out)
        elif i in spared:
            pass
        elif env.role is None or (env.role == "train" and holds_out()):
            out, kept = part_of(kept, holdout.fraction, seed, "out", roles[i] == "train")
            held.append(out)
        if roles[i] == "test" and (env.role is None or holdout.unlabeled_fraction):
            uda, kept = part_of(kept, holdout.unlabeled_fraction, seed, "uda", False)
            held.append(uda)
        splits.append({split.part: split for split in (kept, *held) if len(split)})
    if settings.drop_copies and (keys := leaks.keys_of_copies(dataset)):
        return Domains(data.source, dataset, roles, *leaks.apart(splits, roles, keys))
    return replace(data, splits=splits)


def _in_memory(
    rows: RawData | Callable[[Hparams], RawData],
    shape: tuple[int, ...] | None,
    options: Hparams,
    test: Any,
    val: Any,
    columns: Hparams | None = None,
) -> Domains:
    from domainbed_icrm.reading.groups import as_names

    chosen = {_SHORT.get(name, name): value for name, value in options.items() if value is not None}
    for name, value in chosen.items():
        if not (spec := (_OF_A_JOB | _OF_THE_READER).get(name)):
            known = [*_SHORT, *_OF_A_JOB, *_OF_THE_READER]
            raise UserError(f"Domains has no option {name!r}.{nearest(name, known)}")
        chosen[name] = as_names(value) if name in _SHORT.values() else np.array(value).tolist()
        spec.check(name, chosen[name])
    of_a_job = {name: chosen.pop(name) for name in _OF_A_JOB if name in chosen}
    roles = {"test_domains": test, "val_domains": val}
    fixed = dict.fromkeys(_OF_THE_READER) | chosen | (columns or {})
    fixed |= {name: None if names is None else as_names(names) for name, names in roles.items()}
    try:
        return Domains.of(InMemory(rows=rows, shape=shape, reader_options=fixed, options=of_a_job))
    finally:
        notices.forget()
