"""`Domains`: the data that `fit` and `evaluate` take."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue import own_data, presets, registry
from domainbed_icrm.catalogue.encoders import encoder_of
from domainbed_icrm.data.base import EnvironmentDataset, fingerprint
from domainbed_icrm.data.tables import routes
from domainbed_icrm.data.tables.groups import as_names, roles_by_name
from domainbed_icrm.data.tables.reading import Given, read
from domainbed_icrm.data.torch_dataset import adopt
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.records import GIVEN_IN_PYTHON, Role
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.job_data import load_dataset

#: Python's short names for options of the reader.
_SHORT = {"features": "feature_columns", "categorical": "categorical_columns"}
#: Options that are a job's hyperparameters too, and so may also be given to `fit`.
_OF_A_JOB = own_data.STANDARDIZE | own_data.SPLITTING
_OF_THE_READER = own_data.LABELS | own_data.FEATURES | own_data.CHANNELS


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
    #: The same data as the jobs of format 1 named it, where that differs.
    in_format_1: Callable[[], Domains] | None = None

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
        given = routes.of_arrays(x, {"label": y, "domain": domain, "split": split, "order": order})
        shape = given.x.shape[1:]
        shape = (shape[-1], *shape[:-1]) if options.get("channels_last") else shape
        return _given(lambda _: given, presets.arrays(shape), options, test, val)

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
        keys = {"label": y, "domain": domain, "split": split, "order": order}
        given = routes.of_texts(texts, keys)
        return _given(lambda _: given, own_data.texts(), options, test, val)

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
        """From a DataFrame and the names of its columns. `features` defaults to all the others.

        Columns of texts, and those in `categorical`, are categories. Values may be missing.
        """
        named = {"label": label, "domain": domain, "split": split, "order": order}
        columns = {
            f"{meaning}_column": name if name is None or name is False else str(name).strip()
            for meaning, name in named.items()
        }
        route = partial(routes.of_frame, routes.copy_of(frame))
        return _given(route, presets.vectors, options, test, val, columns)

    @staticmethod
    def from_folder(
        path: str | PathLike[str], *, test: Any = None, val: Any = None, **options: Any
    ) -> Domains:
        """From `domain/class/image` folders, or a CSV manifest of images."""
        options = {name: value for name, value in options.items() if value is not None}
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
        usual = hyperparameters.values(BASELINE, entry)
        options = {
            _SHORT[k] if k in _SHORT and _SHORT[k] in usual else k: v for k, v in options.items()
        }
        by_position = partial(_by_position, entry, folder, options, test, val)
        if test is None or "test_domains" not in usual or "test_domains" in options:
            return by_position()
        # A file of rows gets the roles from its reader, exactly as a frame does.
        roles = {"test_domains": as_names(test), "val_domains": as_names(val) or None}
        return replace(_by_position(entry, folder, options | roles), in_format_1=by_position)

    def as_in_format_1(self) -> Domains:
        return self.in_format_1() if self.in_format_1 else self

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
        return self.args(algorithm, chosen, **seeds)

    def check_has_tests(self) -> None:
        if "test" not in self.roles:
            raise UserError("data has no test domain, which this needs. Give it split= or test=.")

    def args(self, algorithm: str, chosen: Hparams, **seeds: int) -> JobArgs:
        values = (self.options or {}) | chosen
        given = self.entry if self.entry.name == GIVEN_IN_PYTHON else None
        text = json.dumps(values) if values else None
        args = JobArgs(
            self.data_dir, self.entry.name, algorithm, hparams=text, test_envs=self.test_envs
        )
        return replace(args, given_data=given, **seeds)  # type: ignore[arg-type]


def _by_position(
    entry: DatasetEntry, folder: str | None, options: Hparams, test: Any = None, val: Any = None
) -> Domains:
    """Roles go to the loaded environments, as with `--test_envs`."""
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
    unseen = [i for i, role in enumerate(roles) if role != "train"]

    def build(root: str | None, test_envs: Sequence[int], hparams: Hparams) -> EnvironmentDataset:
        return with_roles(adopt(entry.load()(root, unseen, hparams), entry.from_host), roles)

    given = replace(entry, name=GIVEN_IN_PYTHON, target=build, fixed_split=True)
    return Domains(given, with_roles(sample, roles), folder, None, options)


def _given(
    route: Callable[[Hparams], Given],
    defaults: presets.Defaults,
    options: Hparams,
    test: Any,
    val: Any,
    columns: Hparams | None = None,
) -> Domains:
    """Data in memory, behind an entry. The reader's options are part of the data, not of a job."""
    chosen = {_SHORT.get(name, name): value for name, value in options.items() if value is not None}
    for name, value in chosen.items():
        if not (spec := (_OF_A_JOB | _OF_THE_READER).get(name)):
            known = [*_SHORT, *_OF_A_JOB, *_OF_THE_READER]
            raise UserError(f"Domains has no option {name!r}.{nearest(name, known)}")
        chosen[name] = as_names(value) if name in _SHORT.values() else np.array(value).tolist()
        hyperparameters.check_value(name, chosen[name], spec.rule)
    of_a_job = {name: chosen.pop(name) for name in _OF_A_JOB if name in chosen}
    roles = {"test_domains": test, "val_domains": val}
    fixed = dict.fromkeys(_OF_THE_READER) | chosen | (columns or {})
    fixed |= {name: None if names is None else as_names(names) for name, names in roles.items()}
    built: dict[object, EnvironmentDataset] = {}

    def build(root: str | None, test_envs: Sequence[int], hparams: Hparams) -> EnvironmentDataset:
        key = (encoder_of(hparams), *map(hparams.get, ("job_format", "standardize", "max_tokens")))
        if key not in built:
            built[key] = read(route(hparams | fixed), hparams | fixed)
        return built[key]

    entry = DatasetEntry(
        GIVEN_IN_PYTHON,
        build,
        fixed_split=True,
        needs_data_dir=False,
        small_images=True,
        defaults=lambda preset: defaults(preset) | _OF_A_JOB,
    )
    try:
        sample = build(None, [], hyperparameters.values(BASELINE, entry, of_a_job))
    finally:
        notices.forget()
    return Domains(entry, sample, options=of_a_job, in_format_1=lambda: Domains(entry, sample))


def with_roles(source: EnvironmentDataset, roles: Sequence[Role]) -> EnvironmentDataset:
    dataset = copy.copy(source)
    dataset.datasets = [copy.copy(env) for env in source.datasets]
    for env, role in zip(dataset.datasets, roles, strict=True):
        env.role = role
    dataset.fingerprint = fingerprint(source.fingerprint, list(roles))
    return dataset
