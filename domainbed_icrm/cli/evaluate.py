"""`evaluate`: score finished jobs again."""

import argparse
from pathlib import Path

from tqdm import tqdm

from domainbed_icrm import hparams, notices, registry
from domainbed_icrm.algorithms import TEST_TIME, TEST_TIME_HPARAMS
from domainbed_icrm.cli.arguments import add_resource_flags
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.files import subfolders
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.job_folder import JobFolder
from domainbed_icrm.presets import CONTEXT_SIZES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input_dir", type=Path, required=True, help="a sweep or one job")
    parser.add_argument(
        "--algorithms",
        nargs="+",
        help=f"score only these; {', '.join(TEST_TIME)} are also applied to the ERM jobs",
    )
    parser.add_argument("--context_sizes", type=int, nargs="+", help="default: each job's own")
    parser.add_argument(
        "--context_from",
        choices=["same", "other"],
        default="same",
        help="other: the control, with each context drawn from another environment",
    )
    parser.add_argument("--checkpoint", choices=["selected", "last"], default="selected")
    parser.add_argument("--hparams", help=f"JSON with any of {', '.join(TEST_TIME_HPARAMS)}")
    parser.add_argument("--data_dir", help="default: each job's own")
    parser.add_argument(
        "--export_predictions", type=Path, metavar="DIR", help="in the WILDS submission layout"
    )
    add_resource_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.context_sizes:
        hparams.check_value("context_sizes", args.context_sizes, CONTEXT_SIZES)
    overrides = _overrides(args.hparams)
    wanted = [registry.algorithm(name).name for name in args.algorithms or []]
    work = _work(args.input_dir, wanted)
    if args.export_predictions:
        _check_one_submission(work, args.context_from)

    own = {name: hparams.with_defaults(name, "", {}) for name in {name for _, name in work}}
    scored = ", ".join(sorted(own))
    for key in [key for key in overrides if not any(key in keys for keys in own.values())]:
        notices.warn(f"The hyperparameter {key} is not used by {scored}, so it has no effect.")

    from domainbed_icrm.run.job import Resources
    from domainbed_icrm.run.recording import summary
    from domainbed_icrm.run.rescoring import Request, rescore

    resources = Resources(args.device, None, args.workers, args.eval_batch_size)
    for folder, name in tqdm(work, unit="job", disable=None, leave=False):
        request = Request(
            name,
            args.context_sizes,
            args.context_from,
            args.checkpoint,
            {key: value for key, value in overrides.items() if key in own[name]},
            args.data_dir,
            args.export_predictions,
        )
        try:
            tqdm.write(f"{folder.path} {name}  {summary(rescore(folder, request, resources))}")
        except (UserError, DivergedError) as error:
            raise UserError(f"{name} in {folder.path}: {error}") from error
    return 0


def _overrides(text: str | None) -> Hparams:
    chosen = hparams.parse(text)
    for name, value in chosen.items():
        if name not in TEST_TIME_HPARAMS:
            raise UserError(
                f"{name} cannot change after training; {', '.join(TEST_TIME_HPARAMS)} can."
            )
        hparams.check_value(name, value, hparams.plugin_specs()[name].rule)
    return chosen


def _work(input_dir: Path, wanted: list[str]) -> list[tuple[JobFolder, str]]:
    """Each finished job, with each algorithm that it is to be scored as."""
    folders = [JobFolder(path) for path in (input_dir, *subfolders(input_dir))]
    trained = {f: f.stored_args().get("algorithm", "") for f in folders if f.is_done()}
    work = [
        (folder, name)
        for folder, own in trained.items()
        for name in wanted or [own]
        if own and (name == own or (own in ("ERM", "icrm:ERM") and _adapts(name)))
    ]
    if missing := [name for name in wanted if name not in {name for _, name in work}]:
        source = " or ERM" if _adapts(missing[0]) else ""
        raise UserError(f"{input_dir} holds no finished job of {missing[0]}{source}.")
    if not work:
        raise UserError(f"{input_dir} holds no finished job.")
    return work


def _adapts(name: str) -> bool:
    return registry.built_in_name("algorithm", name) in TEST_TIME


def _check_one_submission(work: list[tuple[JobFolder, str]], context_from: str) -> None:
    stored = [folder.stored_args() for folder, _ in work]
    files = {(args["dataset"], args["trial_seed"]) for args in stored}
    if len(files) < len(work) or len({name for _, name in work}) > 1 or context_from != "same":
        raise UserError(
            "A submission has one algorithm, and one job for each dataset and trial, with its own "
            "environment's context. Name a single job with --input_dir, or use --algorithms."
        )
