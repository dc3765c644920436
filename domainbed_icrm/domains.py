"""`Domains`: the data that `fit` and `evaluate` take."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_icrm import notices, records
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue import own_data, presets, registry
from domainbed_icrm.data.arrays import groups_of, inputs_of, roles_by_name
from domainbed_icrm.data.base import EnvironmentDataset, fingerprint
from domainbed_icrm.data.rows import ArrayRows, Groups, TableRows, TextRows
from domainbed_icrm.data.splits import Split
from domainbed_icrm.data.texts import Tokens, as_texts
from domainbed_icrm.data.torch_dataset import adopt
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.records import GIVEN_IN_PYTHON, Role
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.encoded_data import for_backbone
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.job_data import JobData, divide, load_dataset
from domainbed_icrm.train.trained_model import TrainedModel


@dataclass(frozen=True, repr=False, eq=False)
class Domains:
    """Labelled examples in domains. Each domain is for training, validation or testing."""

    entry: DatasetEntry
    #: As loaded with the defaults. A job loads it again, with its own image size and seed.
    sample: EnvironmentDataset
    data_dir: str | None = None
    #: For a dataset whose domains have no fixed roles; None leaves it to DomainBed's default.
    test_envs: list[int] | None = None
    #: Hyperparameters that it takes to read the data, such as `encoding`.
    options: Hparams | None = None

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
    ) -> Domains:
        """From NumPy, torch or lists, with a row for each example. `x` is used unscaled.

        `split` holds train, val or test for each row. Without it, `test` and `val` name domains,
        and the rest train. With `order`, such as a time, an example's context is what came before.
        """
        inputs = inputs_of(x)
        groups = groups_of(len(inputs), y, domain, split, order, test, val)
        dataset = ArrayRows(groups, inputs)
        return _given(groups, lambda *_: dataset, presets.arrays(dataset.input_shape))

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
    ) -> Domains:
        """As `from_arrays`, for a list of texts. The backbone is a Hugging Face encoder."""
        raw = as_texts(texts, "texts")
        if not raw:
            raise UserError("texts is empty.")
        groups = groups_of(len(raw), y, domain, split, order, test, val)

        def build(root: str | None, test_envs: Sequence[int], hparams: Hparams) -> TextRows:
            return TextRows(groups, raw, Tokens.of(hparams, getattr(texts, "name", None)))

        return _given(groups, build, own_data.texts())

    @staticmethod
    def from_frame(
        frame: Any,
        label: Any,
        domain: Any,
        split: Any = None,
        order: Any = None,
        *,
        features: Sequence[Any] | None = None,
        categorical: Sequence[Any] = (),
        test: Any = None,
        val: Any = None,
    ) -> Domains:
        """From a DataFrame and the names of its columns. `features` defaults to all the others.

        Columns of texts, and those in `categorical`, are categories. Values may be missing.
        """
        import pandas as pd

        if not isinstance(frame, pd.DataFrame):
            raise UserError(f"frame must be a pandas DataFrame, not {type(frame).__name__}.")
        if frame.columns.has_duplicates:
            raise UserError(
                f"frame has two columns {frame.columns[frame.columns.duplicated()][0]!r}."
            )
        named = {"label": label, "domain": domain, "split": split, "order": order}
        named = {argument: name for argument, name in named.items() if name is not None}
        if features is None:
            features = [name for name in frame.columns if name not in named.values()]
        features = [features] if isinstance(features, str) else list(features)
        categorical = [categorical] if isinstance(categorical, str) else list(categorical)
        listed = [*(("features", n) for n in features), *(("categorical", n) for n in categorical)]
        for argument, name in [*named.items(), *listed]:
            if not pd.api.types.is_hashable(name) or name not in frame.columns:
                hint = nearest(str(name), map(str, frame.columns))
                raise UserError(
                    f"{argument} must name a column of the frame, not {name!r:.60}.{hint}"
                )
        if label in features:
            raise UserError(f"features holds the label {label!r}, which would give it away.")
        if frame.empty or not features:
            raise UserError("frame needs rows, and at least one column of features.")
        y, domain, split, order = (
            frame[named[k]] if k in named else None for k in ("label", "domain", "split", "order")
        )
        groups = groups_of(len(frame), y, domain, split, order, test, val)
        table = frame[features].rename(columns=lambda name: str(name).strip()).copy()
        dataset = TableRows(groups, table, [str(name).strip() for name in categorical], "frame")
        return _given(groups, lambda *_: dataset, presets.vectors)

    @staticmethod
    def from_folder(
        path: str | PathLike[str], *, test: Any = None, val: Any = None, encoding: str | None = None
    ) -> Domains:
        """From `domain/class/image` folders, or a CSV manifest of images."""
        options = {"encoding": encoding} if encoding else {}
        return Domains.from_name(
            registry.PREFIX + "ImageDomains", path, test=test, val=val, **options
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
        entry = registry.dataset(name)
        folder = None if data_dir is None else str(Path(data_dir).expanduser())
        if entry.needs_data_dir and folder is None:
            raise UserError(f"{entry.name} needs data_dir.")
        args = JobArgs(folder, entry.name, BASELINE, hparams=json.dumps(options))
        with leaving_no_trace():
            sample = load_dataset(args, args.resolve_hparams())
        if test is None and val is None:
            return Domains(entry, sample, folder, None, options)
        if sample.fixed_split:
            raise UserError(f"{entry.name} fixes each domain's role, so leave out test and val.")
        roles = roles_by_name(sample.ENVIRONMENTS, test, val)
        if val is None:
            tests = [i for i, role in enumerate(roles) if role == "test"]
            return Domains(entry, sample, folder, tests or None, options)
        return Domains(
            _with_roles(entry, roles), _given_roles(sample, roles), folder, None, options
        )

    def __repr__(self) -> str:
        roles, dataset = self.roles, self.sample
        counts = ", ".join(f"{roles.count(role)} {role}" for role in dict.fromkeys(roles))
        examples = sum(map(len, dataset.datasets))
        return (
            f"Domains({counts}; {examples:,} examples of shape {tuple(dataset.input_shape)}; "
            f"classes {listing(dataset.class_names)})"
        )

    @property
    def roles(self) -> list[Role]:
        tests = self.test_envs or [0]
        return [
            e.role or ("test" if i in tests else "train")
            for i, e in enumerate(self.sample.datasets)
        ]

    def job(self, algorithm: str, chosen: Hparams, **seeds: int) -> JobArgs:
        """The arguments with which `domainbed-icrm train` would do the same."""
        for name, seed in seeds.items():
            if type(seed) is not int or not 0 <= seed < 2**32:
                raise UserError(
                    f"{name} must be a whole number from 0 to {2**32 - 1}, not {seed!r}."
                )
        if "train" not in self.roles:
            raise UserError(
                "data has no training domain: its split, or test and val, take them all."
            )
        if self.sample.num_classes < 2:
            raise UserError(f"y has only the class {self.sample.class_names[0]!r}; it takes two.")
        if not self.sample.fixed_split and not self.test_envs:
            first = self.sample.ENVIRONMENTS[0]
            notices.note(f"The test domain is the first, {first!r}; test= names another.")
        return self._args(algorithm, chosen, seeds)

    def check_has_tests(self) -> None:
        if "test" not in self.roles:
            raise UserError("data has no test domain, which this needs. Give it split= or test=.")

    def for_scoring(self, model: Any, trial_seed: int | None) -> tuple[JobData, int]:
        """The splits that the model's own job would score, in its classes; and the trial seed."""
        trained = model if isinstance(model, TrainedModel) else None
        stored = JobArgs.from_mapping(trained.args) if trained else JobArgs()
        # The job's own trial also decides which part of a test environment is scored.
        seed = stored.trial_seed if trial_seed is None else trial_seed
        args = replace(
            stored,
            **{
                k: getattr(self._args(BASELINE, {}, {}), k)
                for k in ("data_dir", "dataset", "given_data")
            },
            test_envs=self.test_envs,
        )
        same_name = trained and trained.args["dataset"] == self.entry.name
        if trained and same_name and not self.sample.fixed_split and not self.test_envs:
            args = replace(args, test_envs=stored.test_envs)
        own = hyperparameters.values(BASELINE, self.entry)
        whereabouts = {name: own[name] for name in own_data.OF_A_FILE if name in own}
        hparams = own | (trained.hparams if trained else {}) | whereabouts | (self.options or {})
        dataset = load_dataset(args, hparams)
        if trained:
            dataset = for_backbone(dataset, hparams, trained.readers)
            _check_fit(dataset, trained)
        data = divide(dataset, args, hparams)
        details = ((trained and trained.record) or {}).get(records.KEY, {})
        if details.get("fingerprint") == data.fingerprint:
            self.check_has_tests()
            _warn_if_seen(data, details["roles"])
        elif set(data.roles) == {"train"}:  # Nothing was said of its roles, and it is new.
            dataset = _given_roles(data.dataset, ["test"] * len(data.roles))
            data = JobData(
                dataset, ["test"] * len(dataset), [{"in": Split.whole(e)} for e in dataset.datasets]
            )
        else:
            self.check_has_tests()
        return _in_classes(data, trained.class_names) if trained else data, seed

    def _args(self, algorithm: str, chosen: Hparams, seeds: dict[str, int]) -> JobArgs:
        values = (self.options or {}) | chosen
        given = self.entry if self.entry.name == GIVEN_IN_PYTHON else None
        text = json.dumps(values) if values else None
        args = JobArgs(
            self.data_dir, self.entry.name, algorithm, hparams=text, test_envs=self.test_envs
        )
        return replace(args, given_data=given, **seeds)  # type: ignore[arg-type]


def _given(groups: Groups, build: Callable[..., Any], defaults: presets.Defaults) -> Domains:
    has_val = any(role == "val" for _, role, _ in groups.members)
    entry = DatasetEntry(
        GIVEN_IN_PYTHON,
        build,
        fixed_split=True,
        needs_data_dir=False,
        small_images=True,
        defaults=lambda preset: defaults(preset) | presets.fixed(train_holdout=not has_val),
    )
    return Domains(entry, build(None, [], hyperparameters.values(BASELINE, entry)))


def _with_roles(entry: DatasetEntry, roles: list[Role]) -> DatasetEntry:
    unseen = [i for i, role in enumerate(roles) if role != "train"]

    def build(root: str | None, test_envs: Sequence[int], hparams: Hparams) -> EnvironmentDataset:
        return _given_roles(adopt(entry.load()(root, unseen, hparams), entry.from_host), roles)

    return replace(entry, name=GIVEN_IN_PYTHON, target=build, fixed_split=True)


def _given_roles(source: EnvironmentDataset, roles: Sequence[Role]) -> EnvironmentDataset:
    dataset = copy.copy(source)
    dataset.datasets = [copy.copy(env) for env in source.datasets]
    for env, role in zip(dataset.datasets, roles, strict=True):
        env.role = role
    dataset.fingerprint = fingerprint(source.fingerprint, list(roles))
    return dataset


def _check_fit(dataset: EnvironmentDataset, model: TrainedModel) -> None:
    if tuple(dataset.input_shape) != model.input_shape:
        raise UserError(
            f"data has inputs of shape {tuple(dataset.input_shape)}, "
            f"but the model takes {model.input_shape}."
        )
    if list(map(type, dataset.readers)) != list(map(type, model.readers)):
        raise UserError(
            "data is not of the kind that the model was trained on: a table, arrays or texts."
        )


def _warn_if_seen(data: JobData, roles_in_training: Sequence[Role]) -> None:
    if seen := [i for i in data.indices("test") if roles_in_training[i] != "test"]:
        names = listing(data.environments[i].name for i in seen)
        notices.warn(f"The model was trained or chosen on {names}, so these are no test results.")


def _in_classes(data: JobData, class_names: list[str]) -> JobData:
    """New data numbers its classes in its own way, as when it lacks one."""
    names = [str(name) for name in data.dataset.class_names]
    if names == class_names:
        return data
    column = {name: number for number, name in enumerate(class_names)}
    columns = np.array([column.get(name, -1) for name in names])
    tested = np.unique(np.concatenate([split.labels for split in data.parts("test", "in")]))
    if unseen := [names[label] for label in tested if columns[label] < 0]:
        raise UserError(
            f"data has the classes {listing(unseen)}, which the model cannot predict: "
            f"it knows {listing(class_names)}."
        )
    dataset = copy.copy(data.dataset)
    dataset.datasets = [copy.copy(env) for env in data.environments]
    for env in dataset.datasets:
        env.labels = columns.clip(0)[env.labels]
    return data.over(dataset)
