"""Where a row's numbers come from: its hyperparameters, and the commands that give them again."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from domainbed_icrm.report.runs import Run
from domainbed_icrm.report.scores import RowScores, Scores
from domainbed_icrm.report.setups import UNDERSTOOD, shared_items

OUTPUT = "rerun"
_SHARED_FLAGS = ("data_dir", "hparams", "steps", "task", "holdout_fraction")
_TRAIN_FLAGS = ("dataset", "algorithm", "hparams_seed", "trial_seed", "seed", "checkpoint_freq")


def hparams_text(row: RowScores, run: Run | None = None) -> str:
    """The values that all of the row's jobs share; or, for one of them, the others."""
    values = shared_items([job.hparams for job in row.pool.runs if job.checkpoints])
    if run:
        values = {name: value for name, value in run.hparams.items() if name not in values}
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={json.dumps(value)}"
        for name, value in sorted(values.items())
    )


def rerun_commands(scores: Scores, row: RowScores) -> list[str]:
    """The sweep behind the row, or each of its jobs if no sweep made them; then any re-scoring."""
    runs = list(dict.fromkeys(run for group in row.runs.values() for run in group))
    jobs = list(dict.fromkeys(run.trained or run for run in runs))
    if any(job.args.get("val_envs") or job.args.keys() - UNDERSTOOD for job in jobs):
        return []  # Only the fork's own script can run these.
    commands = [_sweep(jobs, scores)] if _is_grid(jobs, scores) else [*map(_train, jobs)]
    for run in runs:
        parts = [part for part in [run, *reversed(run.more_sizes)] if part.trained]
        commands += [_evaluate(p) for p in parts if p.evaluation["selection"] == scores.rule]
    return list(dict.fromkeys(commands))


def _command(words: Iterable[str], flags: Mapping[str, Any]) -> str:
    argv = ["domainbed-icrm", *words]
    for flag, value in flags.items():
        if value is True:
            argv.append(f"--{flag}")
        elif isinstance(value, str) and value.startswith("-"):
            argv.append(f"--{flag}={value}")
        elif value is not None and value is not False:
            argv += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(argv)


def _is_grid(jobs: Sequence[Run], scores: Scores) -> bool:
    """True if one `sweep` makes these jobs and no others. It names its folders by an MD5."""
    trials, draws = {job.trial for job in jobs}, {job.draw for job in jobs}
    n_envs = 1 if scores.dataset.fixed else len(scores.dataset.test_envs)
    n_sets = n_envs * (n_envs + 1) // 2 if scores.rule == "leave-one-out" else n_envs
    return (
        bool(jobs)
        and all(re.fullmatch("[0-9a-f]{32}", job.folder.name) for job in jobs)
        and len(jobs) == (max(trials) + 1) * (max(draws) + 1 - min(draws)) * n_sets
    )


def _sweep(jobs: Sequence[Run], scores: Scores) -> str:
    args, draws = jobs[0].args, [job.draw for job in jobs]
    flags = {
        "datasets": args["dataset"],
        "algorithms": args["algorithm"],
        "n_hparams_from": min(draws) or None,
        "n_hparams": max(draws) + 1,
        "n_trials": max(job.trial for job in jobs) + 1,
        "single_test_envs": not scores.dataset.fixed and scores.rule != "leave-one-out",
        **{flag: args.get(flag) for flag in _SHARED_FLAGS},
    }
    return _command(
        ["sweep", "launch"], flags | {"command_launcher": "local", "output_dir": OUTPUT}
    )


def _train(job: Run) -> str:
    flags = {flag: job.args.get(flag) for flag in (*_TRAIN_FLAGS, *_SHARED_FLAGS)}
    flags["uda_holdout_fraction"] = job.args.get("uda_holdout_fraction") or None
    flags["test_envs"] = None if job.data.roles else job.test_envs
    return _command(["train"], flags | {"output_dir": f"{OUTPUT}/{job.folder.resolve().name}"})


def _evaluate(run: Run) -> str:
    how = run.evaluation
    has_grid = run.search and "by_default" not in run.search
    flags = {
        "input_dir": OUTPUT,
        "algorithms": run.args["algorithm"],
        "on": None if how["trained_as"] == run.args["algorithm"] else how["trained_as"],
        "scenario": "other" if how["context_from"] == "other" else how.get("scenario"),
        "context_sizes": run.sizes,
        "checkpoint": "last" if how["selection"] == "last" else None,
        "hparams": json.dumps(how["overrides"]) if how.get("overrides") else None,
        "search": json.dumps(run.search["grid"]) if has_grid else None,
        "cost": "cost" in run.details,
    }
    return _command(["evaluate"], flags)
