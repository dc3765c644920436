"""A `Domains` as one model must meet it: read as in training, and without its training examples."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from domainbed_icrm import notices, records
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue import own_data
from domainbed_icrm.data import leaks
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.pictures import PictureEnvironment
from domainbed_icrm.data.readers import Pixels
from domainbed_icrm.data.splits import Split
from domainbed_icrm.data.tables.cells import as_name
from domainbed_icrm.data.tables.rows import RowDataset, TextRows
from domainbed_icrm.domains import Domains, with_roles
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.methods.base import Method
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.wrapper import Wrapper
from domainbed_icrm.own_model.classes import names_of, output_names
from domainbed_icrm.own_model.classifier import PROBED_ROWS, Classifier, Estimator, OwnMethod
from domainbed_icrm.own_model.pictures import Transform, Transformed
from domainbed_icrm.train.encoded_data import for_backbone
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.job_data import JobData, divide, load_dataset
from domainbed_icrm.train.trained_model import TrainedModel

SEEN = ("refuse", "skip", "mark")


def for_own_model(
    domains: Domains,
    classifier: Classifier,
    class_names: Sequence[Any] | None,
    transform: Transform | None,
) -> tuple[JobData, Method]:
    """The data as it was given, in the classes of the model's outputs; and the model's method."""
    module = classifier.module
    is_sized = "image_size" in (domains.options or {})
    data = for_scoring(domains, None, partial(_as_given, classifier, transform, is_sized))
    if isinstance(module, Method | Wrapper):  # One of our algorithms, from a loop of one's own.
        return data, as_method(module, data.dataset.input_shape)
    if isinstance(module, Estimator) and isinstance(data.dataset, RowDataset):
        classifier = Classifier(nn.Identity())
    tested = data.parts("test", "in")[0]
    classifier.settle(tested.env.load(tested.indices[:PROBED_ROWS]))
    names = names_of(module) if class_names is None else [as_name(n) for n in class_names]
    labels = [str(name) for name in data.dataset.class_names]
    data = _in_classes(data, output_names(labels, classifier.call.n_classes, names))
    return data, OwnMethod(classifier, data.dataset.input_shape)


def _as_given(
    classifier: Classifier, transform: Transform | None, is_sized: bool, dataset: EnvironmentDataset
) -> EnvironmentDataset:
    module = classifier.module
    if all(isinstance(env, PictureEnvironment) for env in dataset.datasets):
        if not (transform := transform or classifier.transform()):
            if dataset.is_users and not is_sized:
                raise UserError(
                    "Nothing says how this model's pictures are to be resized and normalised. "
                    "Pass its transform, a function from a PIL image to a tensor. For ImageNet's "
                    "normalisation on pictures stretched to a square, give the data an image_size."
                )
            return dataset
        dataset = copy.copy(dataset)
        dataset.datasets = [Transformed(env, transform) for env in dataset.datasets]  # type: ignore[arg-type]
        dataset.input_shape = tuple(dataset[0][0][0].shape)
        return dataset
    if transform:
        raise UserError("transform is for image files, and this data holds none.")
    if isinstance(module, Estimator) and isinstance(dataset, RowDataset):
        return dataset.through(module.logits, getattr(module.estimator(), "feature_names_in_", ()))
    if not isinstance(dataset, TextRows):
        return dataset.read_as([])
    if not (name := getattr(module, "name_or_path", None)):
        return dataset
    return dataset.read_as([replace(dataset.readers[0], encoder=name)])  # type: ignore[type-var]


def for_scoring(
    domains: Domains,
    model: TrainedModel | None,
    read: Callable[[EnvironmentDataset], EnvironmentDataset] | None = None,
) -> JobData:
    """The splits that the model's own job would score, in its classes. Without one, by `read`."""
    details = _details(model)
    if model and (model.hparams["job_format"] == 1 or not details.get("fixed_split", True)):
        domains = domains.as_in_format_1()
    stored, own = JobArgs.from_mapping(model.args if model else {}), domains.args(BASELINE, {})
    args = replace(
        stored,
        data_dir=own.data_dir,
        dataset=own.dataset,
        given_data=own.given_data,
        test_envs=own.test_envs,
    )
    has_no_roles = not domains.sample.fixed_split and not domains.test_envs
    is_namesake = stored.dataset == own.dataset and bool(model)
    if has_no_roles and is_namesake and max(stored.test_envs or [0]) < len(domains.sample):
        args = replace(args, test_envs=stored.test_envs)
    usual = hyperparameters.values(BASELINE, domains.entry)
    whereabouts = {name: usual[name] for name in own_data.OF_A_FILE if name in usual}
    hparams = usual | (model.hparams if model else {}) | whereabouts | (domains.options or {})
    dataset = load_dataset(args, hparams)
    if model:
        dataset = for_backbone(dataset, hparams, model.all_readers)
        _check_fit(dataset, model)
    elif read:
        dataset = read(dataset)
    is_new = details.get("fingerprint") != dataset.fingerprint
    if is_new and (set(domains.roles) == {"train"} or (has_no_roles and dataset.is_users)):
        dataset = with_roles(dataset, ["test"] * len(dataset))
        data = JobData(
            dataset, ["test"] * len(dataset), [{"in": Split.whole(e)} for e in dataset.datasets]
        )
    else:
        domains.check_has_tests()
        data = divide(dataset, args, hparams)
    if model and not model.method.trains:  # Its names were not taken from any data.
        labels = [str(name) for name in dataset.class_names]
        return _in_classes(data, output_names(labels, len(model.class_names), model.class_names))
    return _in_classes(data, model.class_names) if model else data


def is_its_own(data: JobData, model: TrainedModel | None) -> bool:
    """True for the very data that the model's job had."""
    details = _details(model)
    return details.get("fingerprint") == data.fingerprint and (
        not details.get("files") or details["files"] == data.files
    )


def without_seen(
    data: JobData, name: str, model: TrainedModel | None, choice: str
) -> tuple[JobData, set[int]]:
    """The data to score, and the test environments to mark. `name` is the dataset's."""
    if choice not in SEEN:
        raise UserError(f"seen must be one of {', '.join(map(repr, SEEN))}, not {choice!r}.")
    seen = (
        {i: own for i, own in _seen(data, name, model).items() if own.any()}
        if model and model.method.trains
        else {}
    )
    if not seen or choice == "mark":
        return data, set(seen)
    names = listing(data.environments[i].name for i in seen)
    count = sum(own.sum() for own in seen.values())
    roles, splits = list(data.roles), list(data.splits)
    for i, own in seen.items():
        rest = replace(splits[i]["in"], indices=splits[i]["in"].indices[~own])
        roles[i], splits[i] = ("test", {"in": rest}) if len(rest) else ("train", {})
    if choice == "refuse" or "test" not in roles:
        skip = 'leave them out with seen="skip", or ' * ("test" in roles)
        raise UserError(
            f"The model was trained or chosen on {names} ({count:,} examples), so these would be "
            f'no test results. Score other data, or {skip}score them on purpose with seen="mark".'
        )
    notices.caveat(f"{count:,} examples of {names} are left out, as the model has seen them.")
    return replace(data, roles=roles, splits=splits), set()


def _details(model: TrainedModel | None) -> records.Record:
    return ((model and model.record) or {}).get(records.KEY, {})


def _seen(data: JobData, name: str, model: TrainedModel) -> dict[int, np.ndarray]:
    """For each test environment, which of its scored examples training or validation had."""
    details, dataset = _details(model), data.dataset
    tests = {i: data.splits[i]["in"] for i in data.indices("test")}
    if model.seen and not is_its_own(data, model):
        keys = leaks.keys_of(dataset)
        as_inputs = bool(model.preprocessing) and isinstance(dataset, RowDataset)
        return {
            i: model.seen.among(s, keys[i] if keys else None, as_inputs) for i, s in tests.items()
        }
    # A model of format 1 knows only its data's fingerprint, and one of DomainBed's only its name.
    roles: dict[int, str] = {}
    if details.get("fingerprint") == data.fingerprint:
        roles = dict(enumerate(details["roles"]))
    elif details and isinstance(dataset, RowDataset):
        then = dict(zip(details["environments"], details["roles"], strict=True))
        if dataset.fingerprint_with(then, details["fixed_split"]) == details["fingerprint"]:
            roles = {i: then[split.env.name] for i, split in tests.items()}
    elif not details and name == model.args["dataset"]:
        roles = {i: "train" for i in tests if i not in model.args["test_envs"]}
    return {i: np.full(len(split), roles.get(i, "test") != "test") for i, split in tests.items()}


def _check_fit(dataset: EnvironmentDataset, model: TrainedModel) -> None:
    if tuple(dataset.input_shape) != model.input_shape:
        raise UserError(
            f"data has inputs of shape {tuple(dataset.input_shape)}, "
            f"but the model takes {model.input_shape}."
        )
    kinds = [type(reader) for reader in dataset.readers if not isinstance(reader, Pixels)]
    of_arrays = model.args["dataset"] == records.GIVEN_IN_PYTHON and not model.all_readers
    if kinds != list(map(type, model.readers)) or (of_arrays and dataset[0].files()):
        raise UserError(
            "data is not of the kind that the model was trained on: a table, arrays, image files "
            "or texts."
        )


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
