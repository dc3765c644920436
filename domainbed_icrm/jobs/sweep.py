"""Planning a sweep: DomainBed's jobs, seeds and folder names."""

import hashlib
import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.grid import texts_by_algorithm
from domainbed_icrm.seeding import seed_hash
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.job_args import JobArgs

MAX_JOBS = 200_000
TRAIN = ("-m", "domainbed_icrm", "train")


@dataclass(frozen=True)
class Job:
    #: What the host hashes into the folder's name.
    train_args: dict[str, Any]
    folder: JobFolder

    @property
    def args(self) -> JobArgs:
        test_envs = self.train_args["test_envs"] or None
        return JobArgs.from_mapping(self.train_args | {"test_envs": test_envs})

    @property
    def kind(self) -> tuple[str, str, str]:
        args = self.train_args
        return args["dataset"], args["algorithm"], args.get("hparams", "")

    def command(self, extra: Sequence[str] = (), processes: int = 1) -> str:
        words = [sys.executable]
        if processes > 1 and registry.algorithm(self.train_args["algorithm"]).distributed:
            words += [
                "-m",
                "torch.distributed.run",
                "--standalone",
                f"--nproc-per-node={processes}",
            ]
        words += TRAIN
        for name, value in sorted({**self.train_args, "output_dir": self.folder.path}.items()):
            if isinstance(value, list):
                words += [f"--{name}", *map(str, value)] if value else []
            elif value is not None:  # With "=", a value may begin with a dash.
                text = str(value)
                words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
        return shlex.join([*words, "--in_sweep", *extra])

    def __str__(self) -> str:
        args = self.train_args
        where = f" test_envs {args['test_envs']}" if args["test_envs"] else ""
        draw = f"draw {args['hparams_seed']} trial {args['trial_seed']}"
        return f"{self.folder.path} {args['dataset']} {args['algorithm']}{where} {draw}"


@dataclass(frozen=True)
class Sweep:
    datasets: Sequence[str]
    algorithms: Sequence[str]
    output_dir: Path
    data_dir: str | None
    hparams: str | None
    draws: range
    n_trials: int
    steps: int | None
    task: str
    holdout_fraction: float
    single_test_envs: bool
    #: Of `--grid`: values on top of `hparams`.
    points: Sequence[Hparams] = ()

    def jobs(self) -> list[Job]:
        """In the host's order."""
        test_sets = cache(self._test_sets)
        cells = [
            (dataset, algorithm, text, test_sets(dataset, text))
            for dataset in self.datasets
            for algorithm, texts in texts_by_algorithm(
                self.hparams, self.points, self.algorithms, dataset
            ).items()
            for text in texts
        ]
        if (count := len(self.draws) * self.n_trials * sum(len(c[3]) for c in cells)) > MAX_JOBS:
            raise UserError(
                f"This sweep has {count:,} jobs; the limit is {MAX_JOBS:,}. "
                "Name fewer algorithms or datasets, or add --single_test_envs."
            )
        return [
            self._job(dataset, algorithm, text, test_envs, draw, trial)
            for trial in range(self.n_trials)
            for dataset, algorithm, text, tested in cells
            for test_envs in tested
            for draw in self.draws
        ]

    def _job(
        self,
        dataset: str,
        algorithm: str,
        text: str | None,
        test_envs: list[int],
        draw: int,
        trial: int,
    ) -> Job:
        train_args = {
            "dataset": dataset,
            "algorithm": algorithm,
            "test_envs": test_envs,
            "holdout_fraction": self.holdout_fraction,
            "hparams_seed": draw,
            "data_dir": self.data_dir,
            "task": self.task,
            "trial_seed": trial,
            "seed": seed_hash(dataset, algorithm, test_envs, draw, trial),
        }
        optional = {"steps": self.steps, "hparams": text}
        train_args |= {name: value for name, value in optional.items() if value is not None}
        return Job(train_args, JobFolder(self.output_dir / folder_name(train_args)))

    def _test_sets(self, dataset: str, text: str | None) -> list[list[int]]:
        """A fixed split has one, which is empty: the dataset names its own."""
        entry = registry.dataset(dataset)
        if entry.fixed_split:
            return [[]]
        names = getattr(entry.load(), "ENVIRONMENTS", None)
        if entry.fixed_split is None or not names:
            from domainbed_icrm.train.job_data import load_dataset

            args = JobArgs(self.data_dir, dataset, self.algorithms[0], hparams=text)
            loaded = load_dataset(args, args.resolve_hparams())
            if loaded.fixed_split:
                return [[]]
            names = loaded.ENVIRONMENTS
        singles = [[i] for i in range(len(names))]
        if self.single_test_envs or len(names) < 3:
            return singles
        if len(names) ** 2 > 2 * MAX_JOBS:
            raise UserError(f"{dataset} has {len(names)} environments: add --single_test_envs.")
        return sorted([*singles, *map(list, combinations(range(len(names)), 2))])


def folder_name(train_args: dict[str, Any]) -> str:
    text = json.dumps(train_args, sort_keys=True).encode()
    return hashlib.md5(text, usedforsecurity=False).hexdigest()


def one_of_each(jobs: Sequence[Job]) -> Iterator[Job]:
    """One job for each dataset, algorithm and point of the grid."""
    return iter({job.kind: job for job in jobs}.values())
