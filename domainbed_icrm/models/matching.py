"""A model as a predictor, and data as that model must meet it: read as in training, and unseen."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import records
from domainbed_icrm.core.predictor import Precomputed, Predictor
from domainbed_icrm.core.records import Role
from domainbed_icrm.core.task import (
    Classification,
    Regression,
    Task,
    as_name,
    names_of,
    task_of_outputs,
)
from domainbed_icrm.data import leaks
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.features import for_backbone
from domainbed_icrm.data.pictures import PictureEnvironment, Transformed
from domainbed_icrm.data.readers import Pixels, Reader
from domainbed_icrm.domains import Domains, Holdout, divided
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.foreign.hub import Transform
from domainbed_icrm.foreign.own_model import PROBED_ROWS, Estimator, OwnModel, OwnPredictor
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.reading.rows import RowDataset, TextRows
from domainbed_icrm.reading.source import with_roles
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry import presets
from domainbed_icrm.settings import StoredRules

SEEN = ("refuse", "skip", "mark")


def predictor_and_data(
    model: Any,
    data: Domains,
    class_names: Sequence[Any] | None = None,
    transform: Transform | None = None,
    features: Reader | None = None,
    role: Role = "test",
) -> tuple[Predictor, Domains]:
    """`model` is a trained one, any torch module or a scikit-learn estimator.

    The data comes with the splits that the model's own job would score, and in the model's classes.
    An estimator's outputs get the `features` of a table beside them. `role` says what is used.
    """
    if isinstance(model, TrainedModel):
        if class_names is not None or transform:
            raise UserError(
                "class_names and transform are for your own model; this one has its own."
            )
        model.task.check_same(data.task)
        data, task = _as_in_training(data, model, role), model.task
        if not model.method.trains:  # Its names were not taken from any data.
            task = task_of_outputs(data.task, task.n_outputs, model.class_names)
        return model.method, _converted(data, task, role)
    own = model if isinstance(model, OwnModel) else OwnModel(model)
    module, is_sized = own.module, "image_size" in data.source.options
    if isinstance(module, Estimator):
        its_task = Classification.of(module.class_names) if module.class_names else Regression()
        its_task.check_same(data.task)
    read = partial(_as_given, own, transform, is_sized, features)
    data = _as_in_training(data, None, role, read)
    if isinstance(module, Predictor) or getattr(module, "is_wrapper", False):
        predictor = as_predictor(module, data.dataset.input_shape)  # From a loop of one's own.
        predictor.task.check_same(data.task)
        return predictor, data
    if isinstance(module, Estimator) and isinstance(data.dataset, RowDataset):
        own = OwnModel(Precomputed(its_task.n_outputs))
    tested = data.parts(role, "in")[0]
    own.settle(tested.env.load(tested.indices[:PROBED_ROWS]), isinstance(data.task, Regression))
    names = names_of(module) if class_names is None else [as_name(n) for n in class_names]
    predictor = OwnPredictor(own, data.dataset.input_shape)
    predictor.task = task_of_outputs(data.task, own.call.n_classes, names)
    if predictor.task == data.task:  # That one has the labels' types.
        predictor.task = data.task
    return predictor, _converted(data, predictor.task, role)


def _as_given(
    own: OwnModel,
    transform: Transform | None,
    is_sized: bool,
    features: Reader | None,
    dataset: EnvironmentDataset,
) -> EnvironmentDataset:
    module = own.module
    if all(isinstance(env, PictureEnvironment) for env in dataset.datasets):
        if not (transform := transform or own.transform()):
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
        columns = getattr(module.estimator(), "feature_names_in_", ())
        return dataset.through(module.logits, columns, features)
    if not isinstance(dataset, TextRows):
        return dataset.read_as([])
    if not (name := getattr(module, "name_or_path", None)):
        return dataset
    return dataset.read_as([replace(dataset.readers[0], encoder=name)])  # type: ignore[type-var]


def _as_in_training(
    data: Domains,
    model: TrainedModel | None,
    role: Role,
    read: Callable[[EnvironmentDataset], EnvironmentDataset] | None = None,
) -> Domains:
    """Without a trained model, `read` turns the data into inputs."""
    details, stored = _details(model), model.args if model else {}
    if model and not (StoredRules(model.hparams).screens_data and details.get("fixed_split", True)):
        named = data.source.as_in_a_command()
        data = data if named is data.source else Domains.of(named)
    source, tests = data.source, stored.get("test_envs")
    has_no_roles = not data.dataset.fixed_split and not source.test_envs
    is_namesake = stored.get("dataset") == source.name
    if has_no_roles and is_namesake and max(tests or [0]) < len(data.dataset):
        source = replace(source, test_envs=tests)
    usual = hyperparameters.values(BASELINE, source)
    of_the_file = {name: usual[name] for name in presets.OF_A_FILE if name in usual}
    hparams = usual | (model.hparams if model else {}) | of_the_file | source.options
    dataset = source.read(hparams, stored.get("seed", 0), model.readers if model else ())
    if model:
        dataset = for_backbone(dataset, hparams, model.all_readers)
        _check_fit(dataset, model)
    elif read:
        dataset = read(dataset)
    is_new = details.get("fingerprint") != dataset.fingerprint
    if is_new and (set(data.roles) == {"train"} or (has_no_roles and dataset.is_users)):
        return Domains.of(source, with_roles(dataset, [role] * len(dataset)))
    if role == "test":
        data.check_has_tests()
    elif role not in data.roles:
        raise UserError("source has no training domain: its split, or test and val, take them all.")
    return divided(Domains.of(source, dataset), Holdout.of(stored), hparams)


def is_its_own(data: Domains, model: TrainedModel | None) -> bool:
    """True for the very data that the model's job had."""
    details = _details(model)
    return details.get("fingerprint") == data.fingerprint and (
        not details.get("files") or details["files"] == data.files
    )


def without_seen(
    data: Domains, model: TrainedModel | None, choice: str, source: leaks.Seen | None = None
) -> tuple[Domains, set[int]]:
    """The data to score, and the test environments to mark. An adapter has seen `source`."""
    if choice not in SEEN:
        raise UserError(f"seen must be one of {', '.join(map(repr, SEEN))}, not {choice!r}.")
    seen = _seen(data, model) if model and model.method.trains else {}
    if source and (keys := leaks.keys_of(data.dataset)):
        for i in data.indices("test"):
            seen[i] = seen.get(i, False) | source.among(data.splits[i]["in"], keys[i], False)
    seen = {i: own for i, own in seen.items() if own.any()}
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


def _seen(data: Domains, model: TrainedModel) -> dict[int, np.ndarray]:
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
    elif not details and data.source.name == model.args["dataset"]:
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


def _converted(data: Domains, task: Task, role: Role) -> Domains:
    used = [
        data.targets(r) for r in ({role, "val"} if role == "train" else {role}) if r in data.roles
    ]
    if (table := task.converting(data.task, np.concatenate(used))) is None:
        return data
    dataset = copy.copy(data.dataset)
    dataset.datasets = [copy.copy(env) for env in data.environments]
    for env in dataset.datasets:
        env.labels = table[env.labels]
    return data.over(dataset)
