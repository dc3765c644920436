"""Planning a sweep: DomainBed's jobs, seeds and folder names, over any grid of values."""

import hashlib
import json
import math
import shlex
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
_ALWAYS_GIVEN = {"dataset", "algorithm", "data_dir", "task", "holdout_fraction"}
_ALWAYS_GIVEN |= {"seed", "trial_seed", "hparams_seed"}
#: A dataset, an algorithm, and the text of `--hparams`.
Kind = tuple[str, str, str]


def train_args(args: JobArgs) -> dict[str, Any]:
    """What the host's sweep gives a job, and hashes into the name of its folder."""
    values = {name: getattr(args, name) for name in _ALWAYS_GIVEN}
    optional = {"steps": args.steps, "hparams": args.hparams, "test_envs": args.test_envs or []}
    return values | {name: value for name, value in optional.items() if value is not None}


def folder_name(args: JobArgs) -> str:
    text = json.dumps(train_args(args), sort_keys=True).encode()
    return hashlib.md5(text, usedforsecurity=False).hexdigest()


@dataclass(frozen=True)
class Job:
    args: JobArgs
    folder: JobFolder

    @property
    def kind(self) -> Kind:
        return self.args.dataset, self.args.algorithm, self.args.hparams or ""

    @property
    def data(self) -> tuple[str, str]:
        """Jobs that agree in this read the same data."""
        return self.args.dataset, self.args.hparams or ""

    def command(self, extra: Sequence[str] = (), processes: int = 1) -> str:
        words = [sys.executable]
        if processes > 1 and registry.algorithm(self.args.algorithm).distributed:
            words += [*TORCHRUN, f"--nproc-per-node={processes}"]
        words += TRAIN
        for name, value in sorted(
            {**train_args(self.args), "output_dir": self.folder.path}.items()
        ):
            if isinstance(value, list):
                words += [f"--{name}", *map(str, value)] if value else []
            elif value is not None:  # With "=", a value may begin with a dash.
                text = str(value)
                words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
        return shlex.join([*words, "--in_sweep", *extra])

    def __str__(self) -> str:
        args = self.args
        where = f" test_envs {args.test_envs}" if args.test_envs else ""
        draw = f"draw {args.hparams_seed} trial {args.trial_seed}"
        return f"{self.folder.path} {args.dataset} {args.algorithm}{where} {draw}"


@dataclass(frozen=True)
class Sweep:
    datasets: Sequence[str]
    algorithms: Sequence[str]
    output_dir: Path
    #: The arguments that all of its jobs share.
    shared: JobArgs
    draws: range
    n_trials: int
    single_test_envs: bool
    #: The points of `--grid`, which are values on top of `--hparams`.
    points: Sequence[Hparams] = ()

    def jobs(self) -> list[Job]:
        """In the host's order."""
        test_sets, cells = cache(self._test_sets), []
        for dataset in self.datasets:
            texts = texts_by_algorithm(self.shared.hparams, self.points, self.algorithms, dataset)
            for algorithm in self.algorithms:
                for text in texts[algorithm]:
                    args = replace(self.shared, dataset=dataset, algorithm=algorithm, hparams=text)
                    cells.append((args, test_sets(dataset, text)))
        if (count := len(self.draws) * self.n_trials * sum(len(c[1]) for c in cells)) > MAX_JOBS:
            raise UserError(
                f"This sweep has {count:,} jobs; the limit is {MAX_JOBS:,}. "
                "Name fewer algorithms or datasets, or add --single_test_envs."
            )
        return [
            self._job(args, test_envs, draw, trial)
            for trial in range(self.n_trials)
            for args, tested in cells
            for test_envs, draw in product(tested, self.draws)
        ]

    def _job(self, args: JobArgs, tests: list[int], draw: int, trial: int) -> Job:
        seed = seed_hash(args.dataset, args.algorithm, tests, draw, trial)
        args = replace(
            args, test_envs=tests or None, hparams_seed=draw, trial_seed=trial, seed=seed
        )
        return Job(args, JobFolder(self.output_dir / folder_name(args)))

    def _test_sets(self, dataset: str, text: str | None) -> list[list[int]]:
        """A fixed split has one, which is empty: the dataset names its own."""
        entry = registry.dataset(dataset)
        if entry.fixed_split:
            return [[]]
        names = getattr(entry.load(), "ENVIRONMENTS", None)
        if entry.fixed_split is None or not names:
            args = JobArgs(self.shared.data_dir, dataset, self.algorithms[0], hparams=text)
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


def one_of_each(jobs: Sequence[Job]) -> list[Job]:
    """One job for each dataset, algorithm and point of the grid."""
    return list({job.kind: job for job in jobs}.values())


def in_their_earlier_folders(jobs: Sequence[Job], output_dir: Path) -> list[Job]:
    """A job that has not begun may be there under another spelling of its arguments."""
    known = {*planned_jobs(output_dir), *(path.name for path in subfolders(output_dir))}
    new = {job.data: job for job in jobs if not job.folder.has_started()}
    strangers = known - {job.folder.path.name for job in jobs} if new else set()
    by_spelling = defaultdict(list)
    for folder in (JobFolder(output_dir / name) for name in sorted(strangers)):
        stored = folder.stored_args()
        by_spelling[stored.get("data_dir"), stored.get("hparams"), stored.get("dataset")].append(
            folder
        )
    synonyms = {
        data: [spelling for spelling, own in by_spelling.items() if _means_the_same(job, own)]
        for data, job in new.items()
    }

    def placed(job: Job) -> Job:
        spellings = [] if job.folder.has_started() else synonyms.get(job.data, [])
        names = [folder_name(replace(job.args, data_dir=d, hparams=h)) for d, h, _ in spellings]
        if not (folders := [JobFolder(output_dir / name) for name in names if name in strangers]):
            return job
        notices.note("Some jobs are there under another spelling of --data_dir or --hparams.")
        return Job(job.args, max(folders, key=lambda f: (f.is_done(), f.has_started())))

    return list(map(placed, jobs))


def _means_the_same(job: Job, folders: Sequence[JobFolder]) -> bool:
    args, stored = job.args, folders[0].stored_args()
    if stored.get("dataset") != args.dataset:
        return False
    with suppress(UserError):
        if hparams.parse(args.hparams) != hparams.parse(stored.get("hparams")):
            return False
        places = (args.data_dir, stored.get("data_dir"))
        if len({Path(place or "").expanduser().resolve() for place in places}) == 1:
            return True
        # One folder may hold sweeps on several sets of the user's data, so only content can tell.
        for folder in folders:
            if records.KEY in (record := folder.last_record()):
                from domainbed_icrm.jobs.rescoring import reload_data
                from domainbed_icrm.jobs.same_job import refuse_other_data

                began = migrate.hparams(args.algorithm, for_plugins(record["hparams"]))
                data = reload_data(record["args"], args.resolve_hparams() | began, args.data_dir)
                refuse_other_data(folder, record, data)
                return True
    return False
