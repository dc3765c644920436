"""`evaluate`: score finished jobs again."""

import argparse
from pathlib import Path

from tqdm import tqdm

from domainbed_icrm import notices, registry
from domainbed_icrm.algorithms import BASELINE, WITH_LABELS
from domainbed_icrm.cli.arguments import add_resource_flags, whole_number
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.registry import hparams
from domainbed_icrm.registry.hparams import at_test_time
from domainbed_icrm.runtime.files import subfolders
from domainbed_icrm.settings import CONTEXT_SIZES, Hparam, Hparams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input_dir", type=Path, required=True, help="a sweep or one job")
    parser.add_argument(
        "--algorithms",
        nargs="+",
        help="score only these; a test-time method adapts the jobs that --on names",
    )
    parser.add_argument(
        "--on", nargs="+", metavar="ALGORITHM", help=f"default: {BASELINE}; if it has no job, all"
    )
    parser.add_argument("--scenario", help="NAME[:key=value,...]; default: each job's own")
    parser.add_argument("--context_sizes", type=int, nargs="+", help="default: each job's own")
    parser.add_argument(
        "--labels", type=whole_number(0), help="so many of a context's rows show their labels"
    )
    parser.add_argument("--checkpoint", choices=["selected", "last"], default="selected")
    parser.add_argument("--hparams", help="JSON with settings that act at test time")
    parser.add_argument(
        "--search",
        nargs="?",
        const="{}",
        metavar="JSON",
        help="choose test-time settings on validation data, among each method's own or these lists",
    )
    parser.add_argument("--save_logits", type=Path, metavar="DIR", help="of each test example")
    parser.add_argument("--cost", action="store_true", help="measure what a query costs")
    parser.add_argument("--data_dir", help="default: each job's own")
    parser.add_argument(
        "--export_predictions", type=Path, metavar="DIR", help="in the WILDS submission layout"
    )
    add_resource_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.context_sizes:
        Hparam(None, rule=CONTEXT_SIZES).check("context_sizes", args.context_sizes)
    overrides = _overrides(args.hparams, args.labels)
    wanted = [registry.algorithm(name).name for name in args.algorithms or []]
    work = _work(args.input_dir, wanted, args.on or [])
    if args.export_predictions:
        _check_one_submission(work, args.scenario)
    own = {name: hparams.with_defaults(name, "", {}) for name in sorted({name for _, name in work})}
    if args.labels and not any("labels" in keys for keys in own.values()):
        raise UserError(f"{', '.join(own)} cannot use labels. Add --algorithms {WITH_LABELS}.")
    for key in [key for key in overrides if not any(key in keys for keys in own.values())]:
        notices.warn(
            f"The hyperparameter {key} is not used by {', '.join(own)}, so it has no effect."
        )

    from domainbed_icrm.evaluation.scenario import parse_scenario
    from domainbed_icrm.jobs.rescoring import Request, rescore
    from domainbed_icrm.runtime.devices import Resources
    from domainbed_icrm.train.scoring import summary

    scenario = parse_scenario(args.scenario) if args.scenario else None
    search = None if args.search is None else _search(args.search, list(own), overrides)
    resources = Resources(args.device, None, args.workers, args.eval_batch_size)
    for folder, name in tqdm(work, unit="job", disable=None, leave=False):
        request = Request(
            name,
            args.context_sizes,
            scenario,
            args.checkpoint,
            {key: value for key, value in overrides.items() if key in own[name]},
            args.data_dir,
            args.export_predictions,
            search,
            args.save_logits,
            args.cost,
        )
        try:
            tqdm.write(f"{folder.path} {name}  {summary(rescore(folder, request, resources))}")
        except (UserError, DivergedError) as error:
            raise UserError(f"{name} in {folder.path}: {error}") from error
    return 0


def _overrides(text: str | None, labels: int | None) -> Hparams:
    chosen = hparams.parse(text) | ({} if labels is None else {"labels": labels})
    specs = at_test_time() if chosen else {}
    for name, value in chosen.items():
        if name not in specs:
            raise UserError(f"{name} cannot change after training; {', '.join(specs)} can.")
        specs[name].check(name, value)
    return chosen


def _search(text: str, algorithms: list[str], overrides: Hparams) -> Hparams:
    """Refuses a bad grid before any job is scored."""
    from domainbed_icrm.evaluation.search import check_searched, grid_of

    search = hparams.parse(text, "--search")
    adapters = [entry.load() for name in algorithms if (entry := registry.adapter_behind(name))]
    check_searched(search, adapters)
    for adapter in adapters:
        grid_of(adapter, search, overrides)
    return search


def _work(input_dir: Path, wanted: list[str], on: list[str]) -> list[tuple[JobFolder, str]]:
    """Each finished job, with each algorithm that it is to be scored as."""
    folders = [JobFolder(path) for path in (input_dir, *subfolders(input_dir))]
    finished = {folder: folder.stored_args() for folder in folders if folder.is_done()}
    trained = {
        folder: args["algorithm"] for folder, args in finished.items() if "algorithm" in args
    }
    if not trained:
        raise UserError(f"{input_dir} holds no finished job.")
    present, adapters = set(trained.values()), [n for n in wanted if registry.adapter_behind(n)]
    if on and not adapters:
        raise UserError("--on says what test-time methods adapt, and --algorithms names none.")
    bases = {name if name in present else registry.algorithm(name).name for name in on}
    if missing := [name for name in [*wanted, *sorted(bases)] if name not in {*present, *adapters}]:
        raise UserError(f"{input_dir} holds no finished job of {missing[0]}.")
    baselines = present & {BASELINE, registry.built_in(BASELINE)}
    # Without --on, a method adapts the baseline's jobs and its own; without those, every job.
    sources = {name: bases or baselines | (present & {name}) or present for name in adapters}
    return [
        (folder, name)
        for folder, own in trained.items()
        for name in wanted or [own]
        if own in sources.get(name, [name])
    ]


def _check_one_submission(work: list[tuple[JobFolder, str]], scenario: str | None) -> None:
    stored = [folder.stored_args() for folder, _ in work]
    files = {(args["dataset"], args["trial_seed"]) for args in stored}
    if len(files) < len(work) or len({name for _, name in work}) > 1 or scenario:
        raise UserError(
            "A submission has one algorithm, and one job for each dataset and trial, with its own "
            "environment's context. Name a single job with --input_dir, or use --algorithms."
        )
