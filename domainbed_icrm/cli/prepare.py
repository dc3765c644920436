"""`prepare`: download or build a dataset, then check it."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from domainbed_icrm import notices, registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import records
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.registry import hparams

if TYPE_CHECKING:
    from domainbed_icrm.data.base import EnvironmentDataset

MAX_NAMED_FAILURES = 20
MAX_NAMES = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset")
    parser.add_argument("--data_dir", help="the folder that jobs will be given")
    parser.add_argument(
        "--archive",
        action="append",
        default=[],
        help="a file or an address to use instead of the published one; may be repeated",
    )
    parser.add_argument("--mirror", help="an address or a folder with the archives, by their names")
    parser.add_argument(
        "--generate", action="store_true", help="build a variant from other data instead"
    )
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        help="a folder to generate from (default: --data_dir); may be repeated",
    )
    parser.add_argument(
        "--examples",
        type=int,
        help="generate at most this many examples per environment (COCO: per class in each)",
    )
    parser.add_argument(
        "--read_all", action="store_true", help="decode every image, and name those that fail"
    )
    parser.add_argument("--hparams", help="JSON with those that the dataset reads, as encoding")


def run(args: argparse.Namespace) -> int:
    entry = registry.dataset(args.dataset)
    if entry.from_host:
        raise UserError(f"{entry.name} is DomainBed's own: see its domainbed/scripts/download.py.")
    if entry.needs_data_dir and not args.data_dir:
        raise UserError(f"{entry.name} needs --data_dir.")
    if args.examples is not None and args.examples < 1:
        raise UserError(f"--examples must be at least 1, not {args.examples}.")
    values = hparams.resolve(BASELINE, entry.name, hparams.parse(args.hparams))

    from domainbed_icrm.data.leaks import check_trainable
    from domainbed_icrm.data.torch_dataset import adopt
    from domainbed_icrm.sources.recipe import PrepareOptions, prepare, recipe_of

    dataset_class = entry.load()
    request = PrepareOptions(
        Path(args.data_dir or ".").expanduser(),
        args.archive,
        args.mirror,
        args.generate,
        [Path(source).expanduser() for source in args.source],
        args.examples,
    )
    prepare(entry.name, recipe_of(dataset_class), request)
    dataset = adopt(dataset_class(args.data_dir, [], values), from_host=False)
    if dataset.is_users:
        check_trainable(dataset, args.data_dir)
    if args.read_all:
        pixel_keys = _read(dataset, [range(len(env)) for env in dataset.datasets])
    else:
        pixel_keys = None
        _read(dataset, [{0, len(env) - 1} for env in dataset.datasets])
    print(*_description(entry.name, dataset), sep="\n")
    remedy = " Jobs leave copies of test examples out of training."
    _warn_of_overlap(dataset, pixel_keys, remedy if values.get("drop_copies") else "")
    _warn_of_unseen_classes(dataset)
    return 0


def _read(dataset: EnvironmentDataset, indices: list[Collection[int]]) -> list[np.ndarray]:
    """Load those examples of each environment, and hash each."""
    from domainbed_icrm.data.texts import TextEnvironment

    failures, keys = [], []
    progress = tqdm(dataset.datasets, "Reading", unit=" environments", disable=None, delay=1)
    for env, own in zip(progress, indices, strict=True):
        hashes = []
        for index in own:
            try:
                x = env.texts[index] if isinstance(env, TextEnvironment) else env[index][0]
                hashes.append(hash(np.asarray(x).tobytes()))
            except UserError as error:
                failures.append(str(error))
        keys.append(np.array(hashes))
    if failures:
        named = "\n".join(failures[:MAX_NAMED_FAILURES])
        raise UserError(f"{len(failures):,} of the examples cannot be read:\n{named}")
    return keys


def _warn_of_overlap(
    dataset: EnvironmentDataset, keys: list[np.ndarray] | None, remedy: str
) -> None:
    from domainbed_icrm.data import leaks

    roles = [env.role for env in dataset.datasets]
    if keys is None or dataset.keys:
        keys = leaks.keys_of_copies(dataset)
    if keys is None:
        print("Environments were not compared for shared examples; --read_all does that.")
    elif (overlap := leaks.find_overlap(keys, roles))["examples"]:
        sentence = records.overlap_sentence(overlap, dataset.ENVIRONMENTS, roles, leaks.MAX_PAIRS)
        notices.warn(f"{sentence} {leaks.overlap_example(overlap, dataset.datasets)}{remedy}")
    elif dataset.fixed_split:
        print("No test example is shared with another role.")
    else:
        print("No example is in two environments.")


def _warn_of_unseen_classes(dataset: EnvironmentDataset) -> None:
    from domainbed_icrm.data.leaks import unseen_warning

    if not dataset.class_names:
        return
    classes = {env: np.unique(env.labels) for env in dataset.datasets}
    if dataset.fixed_split:
        train = [own for env, own in classes.items() if env.role == "train"]
        test = [own for env, own in classes.items() if env.role == "test"]
        if test and (unseen := dataset.task.unseen(np.concatenate(train), np.concatenate(test))):
            notices.warn(unseen_warning(unseen))
        return
    n_having = np.bincount(np.concatenate(list(classes.values())))
    lone = {env: own[n_having[own] == 1] for env, own in classes.items()}
    for env in [env for env in lone if len(lone[env])][:MAX_NAMED_FAILURES]:
        names = [dataset.class_names[index] for index in lone[env]]
        notices.warn(f"With {env.name} as the test environment: {unseen_warning(names)}")


def _description(name: str, dataset: EnvironmentDataset) -> Iterator[str]:
    yield f"{'index':>5}  {'role':5}  {'examples':>9}  environment"
    for index, env in enumerate(dataset.datasets):
        yield f"{index:5}  {env.role or 'any':5}  {len(env):9,}  {env.name}"
    variant = f" (variant: {dataset.variant})" if dataset.variant else ""
    targets = f"{dataset.num_classes:,} classes" if dataset.class_names else dataset.task
    yield f"\n{name}{variant}: {len(set(dataset.ENVIRONMENTS)):,} domains, {targets}"
    yield from _understood(dataset)
    for role in dict.fromkeys(env.role for env in dataset.datasets):
        sizes = [len(env) for env in dataset.datasets if env.role == role]
        yield f"{role or 'any'}: {len(sizes):,} environments, {sum(sizes):,} examples"
    yield f"fingerprint: {dataset.fingerprint}"


def _understood(dataset: EnvironmentDataset) -> Iterator[str]:
    def shown(names: Iterable[object]) -> str:
        return listing((n if n.isprintable() else repr(n) for n in map(str, names)), MAX_NAMES)

    if dataset.layout:
        yield f"read as: {dataset.layout}"
    if dataset.class_names:
        yield f"classes: {shown(dataset.class_names)}"
    columns: dict[str, dict[str, object]] = next(
        (reader.columns for reader in dataset.readers if hasattr(reader, "columns")), {}
    )
    for kind, key in (("dates", "cycles"), ("categories", "categories"), ("numbers", "mean")):
        if own := [name for name, about in columns.items() if key in about]:
            columns = {name: about for name, about in columns.items() if name not in own}
            yield f"columns of {kind}: {shown(own)}"
    yield f"input shape: {tuple(dataset.input_shape)}"
    sizes = {
        r: sum(len(env.official.get(r, ())) for env in dataset.datasets) for r in records.ROLES
    }
    if listed := [f"{size:,} {role}" for role, size in sizes.items() if size]:
        yield f"splits within the domains: {', '.join(listed)}"
