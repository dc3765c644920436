"""Time and peak memory of `collect` on a generated sweep, and on one a tenth its size.

    python benchmarks/collect_scaling.py [--jobs 5000] [--layout pacs femnist] [--checkpoints 18]

The cost follows the bytes to parse, so the jobs have the size of real ones: `pacs` has 4
environments and DomainBed's test sets, `femnist` has 347 environments in a fixed split.
18 checkpoints are what DomainBed writes for PACS. Needs a Unix.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from domainbed_icrm import default_hparams
from domainbed_icrm.core import records
from domainbed_icrm.jobs.folder import JobFolder

SIZES = [0, 25, 50, 75, 100]
FEMNIST_ROLES = ["train"] * 262 + ["val"] * 50 + ["test"] * 35
PACS_TEST_SETS = [list(envs) for n in (1, 2) for envs in itertools.combinations(range(4), n)]
N_TRIALS, N_DRAWS, STEPS_APART = 3, 20, 300


def jobs(layout: str) -> Iterator[dict[str, Any]]:
    test_sets = PACS_TEST_SETS if layout == "pacs" else [list(range(312, 347))]
    for algorithm in itertools.count():
        for trial, draw, envs in itertools.product(range(N_TRIALS), range(N_DRAWS), test_sets):
            yield {
                "dataset": layout.upper(),
                "algorithm": f"Method{algorithm}",
                "trial_seed": trial,
                "hparams_seed": draw,
                "test_envs": envs,
                "seed": 0,
                "hparams": None,
                "steps": None,
                "checkpoint_freq": None,
                "data_dir": "data",
                "output_dir": f"out/{'0' * 32}",
                "task": "domain_generalization",
                "holdout_fraction": 0.2,
                "uda_holdout_fraction": 0,
                "skip_model_save": False,
                "save_model_every_checkpoint": False,
            }


def job_lines(args: dict[str, Any], hparams: dict[str, Any], checkpoints: int) -> Iterator[str]:
    fixed = args["dataset"] == "FEMNIST"
    tests = args["test_envs"]
    roles = FEMNIST_ROLES if fixed else ["test" if i in tests else "train" for i in range(4)]
    scored = [i for i, role in enumerate(roles) if not fixed or role != "train"]
    keys = [f"env{i}_{part}_acc" for i in scored for part in ("in", "out")]
    keys += [f"env{i}_in_acc" for i in range(16 * fixed)]
    details = {
        "format": records.FORMAT,
        "version": "0",
        "host": None,
        "preset": "paper",
        "backbone": "convnet",
        "precision": "fp32",
        "fingerprint": "0" * 12,
        "variant": None,
        "fixed_split": fixed,
        "environments": [f"f{i:04}_00" for i in range(len(roles))],
        "roles": roles,
        "n_steps": STEPS_APART * (checkpoints - 1) + 1,
        "context_sizes": SIZES,
        "repeated_context": [],
        "uses_context": True,
        "uses_labels": False,
        "form": "protocol",
        "official": {},
    }
    for step in range(0, STEPS_APART * checkpoints, STEPS_APART):
        details["context_acc"] = {str(i): [random.random() for _ in SIZES] for i in tests}
        record = {key: random.random() for key in [*keys, "loss", "epoch", "step_time"]}
        yield records.to_line(
            record | {"args": args, "hparams": hparams, "step": step, records.KEY: details}
        )


def measure(folder: Path) -> tuple[float, float]:
    """Seconds, start-up included, and peak megabytes."""
    command = [sys.executable, "-m", "domainbed_icrm", "collect", "--input_dir", str(folder)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"collect failed on {folder}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def compare(layout: str, n_jobs: int, checkpoints: int) -> None:
    hparams = default_hparams("ICRM", "FEMNIST")
    measured, size = [], 0
    with tempfile.TemporaryDirectory() as folder:
        for count, args in enumerate(itertools.islice(jobs(layout), n_jobs), 1):
            job = JobFolder(Path(folder) / f"{count:032x}")
            job.path.mkdir()
            size += job.results.write_text("".join(job_lines(args, hparams, checkpoints)))
            job.write_status(args)
            job.done.touch()
            if count in (n_jobs // 10, n_jobs):
                seconds, peak = measure(Path(folder))
                measured.append((seconds, peak))
                print(
                    f"{layout}: {count:6} jobs of {checkpoints} checkpoints, "
                    f"{size / 1e6:7.1f} MB of records: {seconds:5.1f} s, peak {peak:4.0f} MB"
                )
    small, large = measured
    print(
        f"{layout}: {n_jobs / (n_jobs // 10):.1f}x the jobs take {large[0] / small[0]:.1f}x "
        f"the time and {large[1] / small[1]:.1f}x the memory"
    )


def main() -> None:
    layouts = ["pacs", "femnist"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--layout", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--checkpoints", type=int, default=18)
    args = parser.parse_args()
    if args.jobs < 10 or args.checkpoints < 1:
        parser.error("--jobs must be at least 10 and --checkpoints at least 1")
    random.seed(0)
    for layout in args.layout:
        compare(layout, args.jobs, args.checkpoints)


if __name__ == "__main__":
    main()
