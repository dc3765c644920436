"""The flags that a fork has added to DomainBed's scripts."""

import re
from collections.abc import Sequence

from domainbed_icrm.cli.host_flags import HOST_FLAGS
from domainbed_icrm.host import checkout

SCRIPT_OF = {"train": "train", "sweep": "sweep", "collect": "collect_results"}


def flags_in(argv: Sequence[str]) -> dict[str, list[str]]:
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


def script_words(command: str) -> set[str]:
    found = checkout.locate()
    return found.script_words(SCRIPT_OF[command]) if found and command in SCRIPT_OF else set()


def fork_flags(command: str) -> set[str]:
    usual = {f"--{name}" for name in HOST_FLAGS.get(command, "").split()}
    return {word for word in script_words(command) if re.match(r"--\w", word)} - usual


def fork_flags_among(command: str, argv: Sequence[str]) -> list[str]:
    """Those that `argv` gives, in full or abbreviated, as it spells them."""
    usual, own = HOST_FLAGS.get(command, "").split(), fork_flags(command)
    return [
        f"--{given}"
        for given in flags_in(argv)
        if f"--{given}" in own
        or (
            not any(flag.startswith(given) for flag in usual)
            and any(flag.startswith(f"--{given}") for flag in own)
        )
    ]


def refusal(command: str, flag: str, reason: str | None = None) -> str:
    """`reason` is the argument for which one of the fork's scripts was routed."""
    script = f"domainbed/scripts/{SCRIPT_OF[command]}.py"
    because = f"Because of {reason}, this command" if reason else "This command"
    other = f"`domainbed-icrm {command} --help` lists the flags that it has"
    return (
        f"{flag} is a flag of this checkout's own {script}. {because} is run by domainbed-icrm "
        f"in place of that script, so nothing would obey {flag}. Leave it out ({other}), or run "
        "the checkout's script with the checkout's own names only."
    )
