"""Planning a sweep: DomainBed's jobs, seeds and folder names, over any grid of values."""

import hashlib
import json
import math
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import Any

from domainbed_icrm import notices, registry
from domainbed_icrm.core import records
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import JobFolder, planned_jobs
from domainbed_icrm.registry import for_plugins, hparams
from domainbed_icrm.runtime.files import subfolders
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.settings import Hparams
from domainbed_icrm.storage import migrate

MAX_POINTS = 10_000
_FORM = """write it as '{"lr": [0.001, 0.01], "n_layer": [2, 4]}', or as a list of such"""


def points_of(text: str | None, chosen: Hparams) -> list[Hparams]:
    """Every combination of an object's lists; of several objects, those of each."""
    if not text:
        return [{}]
    given = hparams.parse(f'{{"grids": {text}}}', "--grid")["grids"]
    grids = given if isinstance(given, list) else [given]
    if not grids or not all(isinstance(grid, dict) for grid in grids):
        raise UserError(f"--grid must be a JSON object; {_FORM}.")
    for name, values in (pair for grid in grids for pair in grid.items()):
        if not (isinstance(values, list) and values):
            raise UserError(f"--grid needs a list of values for {name!r}; {_FORM}.")
        if name in chosen:
            raise UserError(f"{name!r} is in both --hparams and --grid. Leave it out of one.")
    if (count := sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_POINTS:
        raise UserError(f"--grid has {count:,} combinations; the limit is {MAX_POINTS:,}.")
    return [dict(zip(g, values, strict=True)) for g in grids for values in product(*g.values())]


def texts_by_algorithm(
    text: str | None, points: Sequence[Hparams], algorithms: Sequence[str], dataset: str
) -> Mapping[str, list[str | None]]:
    """Each algorithm's `--hparams`. It is not run again for a key that only the others have.

    Nor is it for a point that only spells out its defaults, if the empty point is there too.
    """
    if not any(points):
        return dict.fromkeys(algorithms, [text])  # noqa: RUF024
    chosen = hparams.parse(text)
    preset = {key: chosen[key] for key in chosen.keys() & {"preset"}}
    own = {name: hparams.values(name, dataset, preset).keys() for name in algorithms}
    anyones = set().union(*own.values())

    def spelt(point: Mapping[str, Any], algorithm: str) -> str | None:
        foreign = anyones - own[algorithm] - {"freeze_backbone"}  # Any method can take that.
        kept = {key: value for key, value in point.items() if key not in foreign}
        return json.dumps(chosen | kept, sort_keys=True) if kept else text

    def distinct(algorithm: str) -> list[str | None]:
        texts = list(dict.fromkeys(spelt(point, algorithm) for point in points))
        if text not in texts:
            return texts
        found = {
            t: hparams.defaults_and_a_draw(algorithm, dataset, hparams.parse(t)) for t in texts
        }
        return [t for t in texts if t == text or found[t] != found[text]]

    return {name: distinct(name) for name in algorithms}


MAX_JOBS = 200_000
TRAIN = ("-m", "domainbed_icrm", "train")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone")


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
            words += [*TORCHRUN, f"--nproc-per-node={processes}"]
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
    #: The points of `--grid`, which are values on top of `hparams`.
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
            args = JobArgs(self.data_dir, dataset, self.algorithms[0], hparams=text)
            loaded = args.experiment().source.read(args.resolve_hparams())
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


SPELT = ("data_dir", "hparams")


def in_their_earlier_folders(jobs: Sequence[Job], output_dir: Path) -> list[Job]:
    known = {*planned_jobs(output_dir), *(path.name for path in subfolders(output_dir))}
    new = {job.folder.path.name for job in jobs if not job.folder.has_started()}
    strangers = known - {job.folder.path.name for job in jobs} if new else set()
    asked = {(job.kind[0], job.kind[2]): job for job in jobs}
    datasets = {dataset for dataset, _ in asked}
    spellings: dict[tuple[Any, ...], list[JobFolder]] = {}
    for folder in (JobFolder(output_dir / name) for name in sorted(strangers)):
        if (stored := folder.stored_args()).get("dataset") in datasets:
            key = (stored["dataset"], *map(stored.get, SPELT))
            spellings.setdefault(key, []).append(folder)
    same = {
        kind: [
            k[1:] for k, own in spellings.items() if k[0] == kind[0] and _means_the_same(job, own)
        ]
        for kind, job in asked.items()
    }

    def placed(job: Job) -> Job:
        names = [
            folder_name(_with_spelling(job.train_args, *spelling))
            for spelling in same[job.kind[0], job.kind[2]]
            if job.folder.path.name in new
        ]
        folders = [JobFolder(output_dir / name) for name in names if name in strangers]
        if not folders:
            return job
        notices.note("Some jobs are there under another spelling of --data_dir or --hparams.")
        return replace(job, folder=max(folders, key=lambda f: (f.is_done(), f.has_started())))

    return list(map(placed, jobs))


def _with_spelling(
    train_args: dict[str, Any], data_dir: str | None, text: str | None
) -> dict[str, Any]:
    rest = {name: value for name, value in train_args.items() if name != "hparams"}
    return rest | {"data_dir": data_dir} | ({} if text is None else {"hparams": text})


def _means_the_same(job: Job, folders: Sequence[JobFolder]) -> bool:
    args, stored = job.args, folders[0].stored_args()
    with suppress(UserError):
        if hparams.parse(args.hparams) != hparams.parse(stored.get("hparams")):
            return False
        places = {
            Path(text or "").expanduser().resolve()
            for text in (args.data_dir, stored.get("data_dir"))
        }
        if len(places) == 1:
            return True
        # One folder may hold sweeps on several sets of the user's data, so only content can tell.
        for folder in folders:
            if records.KEY in (record := folder.last_record()):
                from domainbed_icrm.jobs.rescoring import reload_data
                from domainbed_icrm.jobs.same_job import refuse_other_data

                began = migrate.hparams(args.algorithm, for_plugins(record["hparams"]))
                data = reload_data(record["args"], args.resolve_hparams() | began, args.data_dir)
                refuse_other_data(folder, record, data, remedy="")
                return True
    return False
