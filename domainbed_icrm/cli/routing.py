"""Deciding whether one of the host's scripts needs a plugin, and so runs here."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_icrm import notices, registry
from domainbed_icrm.core import records
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.domainbed import checkout, patches
from domainbed_icrm.host.domainbed.checkout import Checkout
from domainbed_icrm.host.domainbed.flags import (
    HOST_FLAGS,
    SCRIPTS,
    fork_flags_among,
    read_flags,
    script_words,
)
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.registry import SHARED, Kind, hparams
from domainbed_icrm.registry.hparams import plugin_specs
from domainbed_icrm.runtime.files import subfolders

NAMING_FLAGS: dict[str, Kind] = {
    "algorithm": "algorithm",
    "algorithms": "algorithm",
    "dataset": "dataset",
    "datasets": "dataset",
    "command_launcher": "launcher",
}


def check_direct_run(package_folders: Sequence[str]) -> None:
    """A script that is started by its path is already running, and cannot be routed."""
    main = sys.modules.get("__main__")
    script = Path(getattr(main, "__file__", None) or "").resolve()
    name = f"domainbed.scripts.{script.stem}"
    homes = [Path(folder).resolve() / "scripts" for folder in package_folders]
    if name not in SCRIPTS or script.parent not in homes:
        return
    if needs_plugin(SCRIPTS[name], sys.argv[1:]):
        sys.exit(
            f"error: these arguments need domainbed-icrm, which cannot take over a script that is "
            f"started by its path; it would report numbers without context. Run: python -m {name}"
        )


def needs_plugin(command: str, argv: Sequence[str]) -> bool:
    return bool(why_routed(command, argv))


def why_routed(command: str, argv: Sequence[str]) -> str | None:
    """The argument that only a plugin understands. Nothing that goes wrong here stops the host."""
    try:
        if not (found := checkout.locate()):
            return None
        flags, others = read_flags(command, argv)
        reason = _reason(found, command, flags) or _plugin_flag(command, argv, others)
        if not reason:
            _offer_context(found, flags)
    except Exception as error:
        notices.warn(f"domainbed-icrm leaves this command to the checkout: {error}")
        return None
    return reason


def _reason(found: Checkout, command: str, flags: dict[str, list[str]]) -> str | None:
    for flag, kind in NAMING_FLAGS.items():
        for name in flags.get(flag, []):
            if patches.is_plugins(kind, name):
                return f"--{flag} {name}"
    for text in flags.get("hparams", []):
        if keys := _plugin_hparams(text, found):
            return f"the hyperparameter {keys[0]}"
    for folder in flags.get("input_dir", []) if command == "collect" else []:
        if _holds_our_jobs(Path(folder)):
            return f"the jobs in {folder}"
    words = {word for values in flags.values() for word in values}
    asks_status = words & {"status", "launch", "delete_incomplete"} == {"status"}
    if command == "sweep" and asks_status and "status" not in script_words(command):
        return "status"
    return None


def _plugin_flag(command: str, argv: Sequence[str], others: list[str]) -> str | None:
    foreign = others and set(others) - {flag[2:] for flag in fork_flags_among(command, argv)}
    if not foreign:
        return None
    from domainbed_icrm.cli.main import flags_of

    own = flags_of(command) - set(HOST_FLAGS[command].split())
    return next((f"--{g}" for g in sorted(foreign) for flag in own if flag.startswith(g)), None)


def _plugin_hparams(text: str, found: Checkout) -> list[str]:
    try:
        chosen = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if not isinstance(chosen, dict):
        return []
    keys = [key for key in chosen if registry.is_marked(key)]
    if "backbone" in chosen and checkout.find() and hparams.is_plugins_backbone(chosen["backbone"]):
        keys.append("backbone")
    if foreign := {key for key in chosen if not found.quotes(key)} - found.hparam_names():
        keys += sorted(foreign & plugin_specs().keys() - SHARED)
    return keys


def _offer_context(found: Checkout, flags: dict[str, list[str]]) -> None:
    """To route it unasked would change what a fork's command computes."""
    for name in [*flags.get("algorithm", []), *flags.get("algorithms", [])]:
        if name in found.entries("algorithm") and found.reads_context(name):
            key = "context_sizes"
            if found.quotes(key):
                key = registry.built_in(key)
            notices.note(
                f"{name}.predict takes a context, which domainbed-icrm can give it. To score it "
                f"""with context, add --hparams '{{"{key}": [0, 25, 50, 75, 100]}}'."""
            )


def _holds_our_jobs(folder: Path) -> bool:
    jobs = [JobFolder(path) for path in (folder, *subfolders(folder))]
    try:
        return any(job.status() or _has_our_record(job) for job in jobs)
    except UserError:  # From a newer release, which our command explains.
        return True


def _has_our_record(job: JobFolder) -> bool:
    for path in (job.results, job.evaluations):
        with suppress(OSError), path.open("rb") as lines:
            if f'"{records.KEY}": {{'.encode() in lines.readline():
                return True
    return False
