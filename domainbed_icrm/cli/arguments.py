"""Flags that several commands share, and `--config`, which holds flags in a TOML file."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.jobs.args import TASKS, JobArgs

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_WORKERS = 256
MIN_GPU_SHARE, MAX_GPUS = 0.01, 64


def whole_number(low: int, high: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def gpu_count(text: str) -> float:
    with suppress(ValueError):
        if MIN_GPU_SHARE <= float(text) < 1:
            return float(text)
        if float(text) in range(MAX_GPUS + 1):
            return int(float(text))
    raise argparse.ArgumentTypeError(
        f"{text!r} is neither a whole number up to {MAX_GPUS} nor a share from {MIN_GPU_SHARE} to 1"
    )


def add_experiment_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data_dir", help="the folder that holds the datasets")
    parser.add_argument("--task", default=JobArgs.task, choices=TASKS)
    parser.add_argument("--hparams", help="""JSON, such as '{"preset": "quick"}'""")
    parser.add_argument("--steps", type=int, help="default: the preset's or the dataset's")
    parser.add_argument("--holdout_fraction", type=float, default=JobArgs.holdout_fraction)


def add_resource_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument(
        "--workers",
        type=whole_number(0, MAX_WORKERS),
        help="processes that load image files; default: up to 8 beside an accelerator, else none",
    )
    parser.add_argument(
        "--eval_batch_size", type=whole_number(1), help="affects memory and speed, not results"
    )


def add_continue_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--continue_from",
        type=Path,
        metavar="DIR",
        help="start where the same job, or sweep, ended with fewer --steps",
    )


def flags_in(path: Path, parser: argparse.ArgumentParser) -> list[str]:
    """Each key is a flag. A table, or a list of tables, is given as JSON."""
    try:
        settings = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"Cannot read {path} as TOML in UTF-8: {cause}.") from error
    if not settings:
        raise UserError(f"{path} is empty: it sets no flag.")
    actions = {a.dest: a for a in parser._actions if a.option_strings}
    del actions["help"], actions["config"]
    words = []
    for key, value in settings.items():
        if key not in actions:
            hint = nearest(key, actions) or " Hyperparameters go under [hparams]."
            raise UserError(f"{path}: {key!r} is no flag of this command.{hint}")
        words += _words(path, key, value, actions[key].nargs)
    return words


def _words(path: Path, key: str, value: object, nargs: object) -> list[str]:
    if (nargs == 0) != isinstance(value, bool):
        raise UserError(f"{path}: {key} must {'be' if nargs == 0 else 'not be'} true or false.")
    if nargs == 0:
        return [f"--{key}"] if value else []
    if nargs == "+" and isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    text = json.dumps(value, default=str) if isinstance(value, dict | list) else value
    return [f"--{key}={text}"]
