"""A job that is killed 100 times, and moved between some kills, ends as a calm one does."""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from timing import verdict

import domainbed_icrm as icrm
from domainbed_icrm.cli.main import main as command

HPARAMS = {"preset": "quick", "context_sizes": [0, 10], "feature_dropout": 0.1}
MOVE_CHANCE = 0.3
#: An attempt lives for up to this many checkpoints: kills fall in steps, scoring and writes.
LIFETIME = 3


def train(folder: str, algorithm: str, steps: int, started: Any) -> None:
    flags = ["--dataset", "GaussianShift", "--algorithm", algorithm, "--steps", str(steps)]
    flags += ["--checkpoint_freq", "10", "--threads", "1", "--hparams", json.dumps(HPARAMS)]
    started.set()
    with contextlib.redirect_stdout(io.StringIO()):
        sys.exit(command(["train", *flags, "--output_dir", folder]))


def attempt(folder: str, args: argparse.Namespace, seconds: float | None = None) -> int | None:
    """The job's exit status, after it is killed at `seconds` if it has not ended."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["domainbed_icrm.jobs.launchers.preload"])
    started = context.Event()
    job = context.Process(target=train, args=(folder, args.algorithm, args.steps, started))
    job.start()
    started.wait()
    job.join(seconds)
    job.kill()
    job.join()
    return job.exitcode


def outcome(folder: Path) -> dict[str, Any]:
    records = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    for record in records:
        del record["step_time"], record["args"]["output_dir"]
        record["icrm"].pop("cost", None)
    with contextlib.redirect_stdout(io.StringIO()) as table, contextlib.redirect_stderr(table):
        command(["collect", "--input_dir", str(folder)])
    weights = [icrm.load(folder, which).state_dict() for which in ("selected", "last")]
    flat = torch.cat([tensor.flatten() for state in weights for tensor in state.values()])
    return {"weights": flat.tolist(), "records": records, "table": table.getvalue()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="ICRM")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as root:
        calm, folder = Path(root, "calm"), Path(root, "killed")
        attempt(str(Path(root, "warm")), args, 0)
        began = time.time()
        if attempt(str(calm), args):
            sys.exit("The calm job failed.")
        per_checkpoint = (time.time() - began) / (args.steps / 10)
        start_up = (calm / "job.json").stat().st_mtime - began
        moves, reached = 0, set()
        for kill in range(args.kills):
            spelling = chance.choice([f"{folder}", f"{folder}/", f"{root}/./{folder.name}"])
            lifetime = chance.uniform(0.8 * start_up, start_up + LIFETIME * per_checkpoint)
            if attempt(spelling, args, lifetime) != -signal.SIGKILL:
                sys.exit(f"The job ended or failed before kill {kill + 1}; raise --steps.")
            if (results := folder / "results.jsonl").exists():
                reached.add(results.read_text().count("\n"))
            if folder.exists() and chance.random() < MOVE_CHANCE:
                folder, moves = folder.rename(Path(root, f"moved {kill}")), moves + 1
        attempt(str(folder), args)
        print(f"{args.kills} kills at {len(reached)} different checkpoints, with {moves} moves")
        expected, found = outcome(calm), outcome(folder)
    same = {name: found[name] == expected[name] for name in expected}
    return int(not all([verdict(n, "same" if s else "differ", s) for n, s in same.items()]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
