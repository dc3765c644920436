"""A job's dataset, with each environment's role and splits."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparam_owners import for_checkout, for_plugins
from domainbed_icrm.data import copies, leaks
from domainbed_icrm.data.base import EnvironmentDataset, fingerprint
from domainbed_icrm.data.contents import content_digest, with_labels
from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.data.seen import Seen
from domainbed_icrm.data.splits import Split, official_parts
from domainbed_icrm.data.torch_dataset import adopt
from domainbed_icrm.errors import NoDataError, UnreadableDataError, UserError
from domainbed_icrm.methods.state import leaving_no_trace, seed_everything
from domainbed_icrm.records import GIVEN_IN_PYTHON, Overlap, Role
from domainbed_icrm.seeding import seed_hash
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.encoded_data import for_backbone
from domainbed_icrm.train.job_args import JobArgs

#: Training accuracy is only watched, never reported, so it is taken on a fixed sample.
SAMPLED_ENVIRONMENTS = 16
SAMPLED_EXAMPLES = 200
#: In ordered data, a quarter of a held-out stretch's length lies unused before it, up to this.
MAX_GAP = 1000


@dataclass(frozen=True)
class JobData:
    dataset: EnvironmentDataset
    roles: list[Role]
    #: For each environment, its non-empty splits by part: "in", and maybe "out" and "uda".
    splits: list[dict[str, Split]]
    #: How many examples are in no split, as copies of others.
    n_copies: int = 0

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
        labels = ([split.labels for split in self.parts(role, "in")] for role in ("train", "test"))
        names = dict(enumerate(self.dataset.class_names))
        return [str(names.get(c, c)) for c in leaks.unseen_classes(*labels)]

    def indices(self, role: Role) -> list[int]:
        return [i for i, its_role in enumerate(self.roles) if its_role == role]

    def parts(self, role: Role, part: str) -> list[Split]:
        return [self.splits[i][part] for i in self.indices(role) if part in self.splits[i]]

    def over(self, dataset: EnvironmentDataset) -> "JobData":
        """The same roles and splits, of other environments with the same rows."""
        splits = [
            {part: replace(split, env=env) for part, split in parts.items()}
            for env, parts in zip(dataset.datasets, self.splits, strict=True)
        ]
        return replace(self, dataset=dataset, splits=splits)

    def validation(self) -> list[Split]:
        """What chooses checkpoints and settings."""
        return self.parts("val", "in") or self.parts("train", "out")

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


def load_dataset(args: JobArgs, hparams: Hparams) -> EnvironmentDataset:
    """Seeds as the host does, since its MNIST sets are shuffled and coloured at random."""
    entry = args.dataset_entry
    if entry.needs_data_dir and args.data_dir is None:
        raise UserError(f"{entry.name} needs --data_dir.")
    dataset_class = entry.load()
    if entry.fixed_split is False and getattr(dataset_class, "ENVIRONMENTS", None):
        # Refuse before a slow load where possible; `load_data` checks the other datasets.
        _check_test_envs(args, len(dataset_class.ENVIRONMENTS))
    seed_everything(args.seed)
    host = registry.host()
    try:
        with host.opening_data() if host and entry.from_host else nullcontext():
            given = for_checkout(hparams) if entry.from_host else hparams
            source = dataset_class(args.data_dir, args.test_envs or [0], given)
        hparams.update(for_plugins(given))  # A fork's dataset may leave values for its algorithm.
    except UserError as error:
        if entry.fixed_split is None and not isinstance(error, NoDataError):
            raise UnreadableDataError(str(error)) from error.__cause__
        raise
    except (OSError, RuntimeError, EOFError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"Cannot load {entry.name} from {args.data_dir}: {cause}") from error
    return adopt(source, entry.from_host)


def load_data(args: JobArgs, hparams: Hparams, readers: Sequence[Reader] | None = None) -> JobData:
    """`readers` are a trained model's. Without them, the training environments fit new ones."""
    dataset = load_dataset(args, hparams)
    if dataset.untrainable:
        raise UserError(dataset.untrainable)
    if dataset.is_users and not args.given_data:
        leaks.check_trainable(dataset, args.data_dir)
    data = divide(for_backbone(dataset, hparams, readers), args, hparams)
    if "train" in data.roles and not data.parts("train", "in"):
        raise UserError(
            "Every training example is a copy of a test or validation example. If equal examples "
            "are usual in this data, set drop_copies to false."
        )
    # Tables need a test environment, but a model that is fitted in Python does not.
    for role in ("train",) if args.given_data else ("train", "test"):
        if role not in data.roles:
            raise UserError(f"{args.dataset} is left with no {role} environment.")
    if args.task == "domain_adaptation" and not data.parts("test", "uda"):
        raise UserError("Domain adaptation needs unlabeled examples: raise --uda_holdout_fraction.")
    return data


def divide(dataset: EnvironmentDataset, args: JobArgs, hparams: Hparams) -> JobData:
    _check_test_envs(args, len(dataset))
    test_envs = args.test_envs or [0]
    roles: list[Role] = [
        env.role or ("test" if i in test_envs else "train")
        for i, env in enumerate(dataset.datasets)
    ]

    def holds_out() -> bool:
        chosen = hparams.get("train_holdout", True)
        return "val" not in roles if chosen is None else chosen

    def part_of(
        split: Split, share: float, seed: int, part: str, trains: bool
    ) -> tuple[Split, Split]:
        count = int(len(split) * share)
        if not split.env.ordered or hparams.get("job_format") == 1:
            return split.divide(count, seed, part)
        # Neighbours in time are nearly copies, so a random part would be as good as trained on.
        return split.divide_in_time(count, part, min(count // 4, MAX_GAP) * trains)

    splits = []
    for i, env in enumerate(dataset.datasets):
        seed = seed_hash(args.trial_seed, 0 if dataset.SHARED_EXAMPLES else i)
        held, kept = [], Split.whole(env)
        out = None
        if env.official:
            kept, out = official_parts(env, roles[i] == "train")
            if env.role is None and roles[i] == "test":  # Scored whole, under both of the keys.
                out = replace(kept, part="out")
        if out is not None:
            held.append(out)
        elif env.role is None or (env.role == "train" and holds_out()):
            out, kept = part_of(kept, args.holdout_fraction, seed, "out", roles[i] == "train")
            held.append(out)
        if roles[i] == "test" and (env.role is None or args.uda_holdout_fraction):
            uda, kept = part_of(kept, args.uda_holdout_fraction, seed, "uda", False)
            held.append(uda)
        splits.append({split.part: split for split in (kept, *held) if len(split)})
    if hparams.get("drop_copies") and (keys := leaks.keys_of_copies(dataset)):
        return JobData(dataset, roles, *copies.apart(splits, roles, keys))
    return JobData(dataset, roles, splits)


def reload_data(
    args: dict[str, Any],
    hparams: Hparams,
    data_dir: str | None = None,
    readers: Sequence[Reader] | None = None,
) -> JobData:
    """The data of a job that has run, optionally from another folder."""
    if args.get("val_envs"):
        raise UserError("The job has a fork's --val_envs, whose splits only the fork can make.")
    if args["dataset"] == GIVEN_IN_PYTHON:
        raise UserError("The job's data was given in Python. Score it there, with `evaluate`.")
    job = JobArgs.from_mapping(args)
    with leaving_no_trace():
        return load_data(replace(job, data_dir=data_dir or job.data_dir), hparams, readers)


def has_integer_inputs(dataset: EnvironmentDataset) -> bool:
    with leaving_no_trace():
        return not dataset[0].load(np.arange(1)).is_floating_point()


def _check_test_envs(args: JobArgs, count: int) -> None:
    test_envs = args.test_envs or []
    if any(not 0 <= i < count for i in test_envs) or len(set(test_envs)) < len(test_envs):
        raise UserError(
            f"--test_envs {' '.join(map(str, test_envs))} is out of range or repeats itself: "
            f"{args.dataset} has the environments 0 to {count - 1}."
        )
