"""`prepare`: download or build a dataset, then check it."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import hparams, records, registry
from domainbed_icrm.errors import UserError, listing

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
    from domainbed_icrm.sources.recipe import Request, prepare, recipe_of

    dataset_class = entry.load()
    request = Request(
        Path(args.data_dir or ".").expanduser(),
        args.archive,
        args.mirror,
        args.generate,
        [Path(source).expanduser() for source in args.source],
        args.examples,
    )
    prepare(entry.name, recipe_of(dataset_class), request)
    dataset = dataset_class(args.data_dir, [], values)
    if getattr(dataset, "is_users", False):
        check_trainable(dataset, args.data_dir)
    pixel_keys = _read_examples(dataset, args.read_all)
    _describe(entry.name, dataset)
    _warn_of_leaks(dataset, pixel_keys if args.read_all else None, bool(values.get("drop_copies")))
    return 0


def _read_examples(dataset: Any, every: bool) -> list[list[int]]:
    """Load the first and last example of each environment, or `every` one, and hash each."""
    import numpy as np
    from tqdm import tqdm

    failures: list[str] = []
    keys: list[list[int]] = []
    for env in tqdm(dataset, "Reading", unit=" environments", disable=None if every else True):
        keys.append([])
        for index in range(len(env)) if every else sorted({0, len(env) - 1}):
            try:
                x = env.texts[index] if hasattr(env, "texts") else env[index][0]
                keys[-1].append(hash(np.asarray(x).tobytes()))
            except UserError as error:
                failures.append(str(error))
    if failures:
        named = "\n".join(failures[:MAX_NAMED_FAILURES])
        raise UserError(f"{len(failures):,} of the examples cannot be read:\n{named}")
    return keys


def _warn_of_leaks(source: Any, pixel_keys: list[list[int]] | None, drops_copies: bool) -> None:
    import numpy as np

    from domainbed_icrm.data import leaks
    from domainbed_icrm.data.torch_dataset import adopt

    dataset = adopt(source, from_host=False)
    envs, roles = dataset.datasets, [env.role for env in dataset.datasets]
    keys = [np.array(part) for part in pixel_keys] if pixel_keys else None
    if keys is None or dataset.keys:
        keys = leaks.keys_of_copies(dataset)
    if keys is None:
        print("Environments were not compared for shared examples; --read_all does that.")
    elif (overlap := leaks.find_overlap(keys, roles))["examples"]:
        sentence = records.overlap_sentence(overlap, dataset.ENVIRONMENTS, roles, leaks.MAX_PAIRS)
        remedy = " Jobs leave copies of test examples out of training." * drops_copies
        notices.warn(f"{sentence} {leaks.overlap_example(overlap, envs)}{remedy}")
    else:
        print(
            "No test example is shared with another role."
            if roles[0]
            else "No example is in two environments."
        )

    if not dataset.class_names:
        return
    classes = [np.unique(env.labels) for env in envs]
    if dataset.fixed_split:
        train, test = (
            [c for c, r in zip(classes, roles, strict=True) if r == role]
            for role in ("train", "test")
        )
        if test and (unseen := dataset.task.unseen(np.concatenate(train), np.concatenate(test))):
            notices.warn(leaks.unseen_warning(unseen))
        return
    n_having = np.bincount(np.concatenate(classes))
    lone = [(env, own[n_having[own] == 1]) for env, own in zip(envs, classes, strict=True)]
    for env, unique in [(env, own) for env, own in lone if len(own)][:MAX_NAMED_FAILURES]:
        names = [dataset.class_names[c] for c in unique]
        notices.warn(f"With {env.name} as the test environment: {leaks.unseen_warning(names)}")


def _describe(name: str, dataset: Any) -> None:
    """A plugin's dataset may have no more than DomainBed's attributes."""
    from domainbed_icrm.data.base import EnvironmentDataset

    names = dataset.ENVIRONMENTS or range(len(dataset))
    roles = [getattr(dataset[i], "role", None) or "any" for i in range(len(dataset))]
    sizes = [len(dataset[i]) for i in range(len(dataset))]
    print(f"{'index':>5}  {'role':5}  {'examples':>9}  environment")
    for index, (env, role, size) in enumerate(zip(names, roles, sizes, strict=True)):
        print(f"{index:5}  {role:5}  {size:9,}  {env}")
    variant = getattr(dataset, "variant", None)
    has_classes = getattr(dataset, "class_names", True)
    targets = f"{dataset.num_classes:,} classes" if has_classes else dataset.task
    counts = f"{len(set(names)):,} domains, {targets}"
    print(f"\n{name}{f' (variant: {variant})' if variant else ''}: {counts}")
    if isinstance(dataset, EnvironmentDataset):
        print(*_understood(dataset), sep="\n")
    for role in dict.fromkeys(roles):
        own = [size for size, its_role in zip(sizes, roles, strict=True) if its_role == role]
        print(f"{role}: {len(own):,} environments, {sum(own):,} examples")
    if fingerprint := getattr(dataset, "fingerprint", None):
        print(f"fingerprint: {fingerprint}")


def _understood(dataset: Any) -> Iterator[str]:
    def shown(names: Any) -> str:
        return listing((n if n.isprintable() else repr(n) for n in map(str, names)), MAX_NAMES)

    if dataset.layout:
        yield f"read as: {dataset.layout}"
    if dataset.class_names:
        yield f"classes: {shown(dataset.class_names)}"
    columns: Any = next(
        (reader.columns for reader in dataset.readers if hasattr(reader, "columns")), {}
    )
    for kind, key in (("dates", "cycles"), ("categories", "categories"), ("numbers", "mean")):
        if own := [name for name, about in columns.items() if key in about]:
            columns = {name: about for name, about in columns.items() if name not in own}
            yield f"columns of {kind}: {shown(own)}"
    yield f"input shape: {tuple(dataset.input_shape)}"
    sizes = {r: sum(len(env.official.get(r, ())) for env in dataset) for r in records.ROLES}
    if listed := [f"{size:,} {role}" for role, size in sizes.items() if size]:
        yield f"splits within the domains: {', '.join(listed)}"
