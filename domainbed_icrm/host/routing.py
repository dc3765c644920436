"""Deciding whether one of the host's scripts needs a plugin, and so runs here."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from domainbed_icrm import hparams, records, registry
from domainbed_icrm.cli.host_flags import HOST_FLAGS, expand_abbreviations
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Host
from domainbed_icrm.host import finder, patches
from domainbed_icrm.job_folder import JobFolder
from domainbed_icrm.registry import Kind

NAMING_FLAGS: dict[str, Kind] = {
    "algorithm": "algorithm",
    "algorithms": "algorithm",
    "dataset": "dataset",
    "datasets": "dataset",
    "command_launcher": "launcher",
}


def enter(namespace: dict[str, Any]) -> None:
    """Runs in place of a script's code. Spawned workers run it too, but not as `__main__`."""
    spec = namespace["__spec__"]
    command, argv = finder.SCRIPTS[spec.name], sys.argv[1:]
    if not spec.loader.path:
        print(f"No DomainBed is importable; running `domainbed-icrm {command}`.", file=sys.stderr)
        for package in ("domainbed.scripts", "domainbed"):
            sys.modules.pop(package, None)
    elif namespace["__name__"] != "__main__":
        return exec(spec.loader.host_code(), namespace)
    elif not needs_plugin(command, argv):
        finder.stand_down()
        return exec(spec.loader.host_code(), namespace)
    from domainbed_icrm.cli.main import main

    # Worker processes import the main module again, by this name.
    namespace["__spec__"] = importlib.util.find_spec("domainbed_icrm.__main__")
    sys.exit(main([command, *argv]))


def check_direct_run(package_file: str) -> None:
    """A script that is started by its path is already running, and cannot be routed."""
    main = sys.modules.get("__main__")
    script = Path(getattr(main, "__file__", None) or "").resolve()
    name = f"domainbed.scripts.{script.stem}"
    if name not in finder.SCRIPTS or script.parents[1] != Path(package_file).resolve().parent:
        return
    patches.extend_lists = False
    if needs_plugin(finder.SCRIPTS[name], sys.argv[1:]):
        sys.exit(
            f"error: these arguments need domainbed-icrm, which cannot take over a script that is "
            f"started by its path; it would report numbers without context. Run: python -m {name}"
        )


def needs_plugin(command: str, argv: Sequence[str]) -> bool:
    host = registry.host()
    if host is None:
        return False
    flags = _flags(expand_abbreviations(command, argv))
    try:
        return (
            _has_own_flag(command, flags)
            or any(
                registry.plugin_entry(kind, name)
                for flag, kind in NAMING_FLAGS.items()
                for name in flags.get(flag, [])
            )
            or any(_has_plugin_hparam(text, host) for text in flags.get("hparams", []))
            or any(_holds_our_jobs(Path(folder)) for folder in flags.get("input_dir", []))
        )
    except UserError:  # Such as a clash over a name that was asked for: our command explains it.
        return True


def _flags(argv: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's values; those before any flag are under ""."""
    flags: dict[str, list[str]] = {"": []}
    current = ""
    for word in argv:
        if word.startswith("--"):
            current, equals, value = word[2:].partition("=")
            flags[current] = [value] if equals else []
        else:
            flags[current].append(word)
    return flags


def _has_own_flag(command: str, flags: dict[str, list[str]]) -> bool:
    words = {word for values in flags.values() for word in values}
    if command == "sweep" and words & {"status", "launch", "delete_incomplete"} == {"status"}:
        return True
    foreign = set(flags) - {"", *HOST_FLAGS[command].split()}
    if not foreign:
        return False
    from domainbed_icrm.cli.main import flags_of

    own = flags_of(command) - set(HOST_FLAGS[command].split())
    return any(flag.startswith(given) for given in foreign for flag in own)


def _has_plugin_hparam(text: str, host: Host) -> bool:
    try:
        chosen = json.loads(text)
    except (ValueError, RecursionError):
        return False
    foreign = set(chosen) - host.hparam_names() if isinstance(chosen, dict) else set()
    return bool(foreign and foreign & hparams.plugin_specs().keys())


def _holds_our_jobs(folder: Path) -> bool:
    jobs = [JobFolder(path) for path in (folder, *folder.glob("*/"))]
    return any(job.status() or job.evaluations.exists() or _has_our_record(job) for job in jobs)


def _has_our_record(job: JobFolder) -> bool:
    try:
        with job.results.open("rb") as lines:
            return f'"{records.KEY}": {{'.encode() in lines.readline()
    except OSError:
        return False
