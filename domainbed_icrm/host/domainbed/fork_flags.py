"""The flags that a fork has added to DomainBed's scripts."""

import re
from collections.abc import Sequence

from domainbed_icrm.host.domainbed import checkout
from domainbed_icrm.host.domainbed.flags import HOST_FLAGS, read_flags

SCRIPT_OF = {"train": "train", "sweep": "sweep", "collect": "collect_results"}


def script_words(command: str) -> set[str]:
    found = checkout.locate()
    return found.script_words(SCRIPT_OF[command]) if found and command in SCRIPT_OF else set()


def fork_flags(command: str) -> set[str]:
    usual = {f"--{name}" for name in HOST_FLAGS.get(command, "").split()}
    return {word for word in script_words(command) if re.match(r"--\w", word)} - usual


def fork_flags_among(command: str, argv: Sequence[str]) -> list[str]:
    """Those that `argv` gives, in full or abbreviated, as it spells them."""
    own, others = fork_flags(command), read_flags(command, argv)[1]
    usual = HOST_FLAGS.get(command, "").split()
    # One of the fork's may also read as an abbreviation of DomainBed's.
    spelt_out = [word.partition("=")[0] for word in argv if word.partition("=")[0] in own]
    abbreviated = [
        f"--{given}"
        for given in others
        if not any(flag.startswith(given) for flag in usual)
        and any(flag.startswith(f"--{given}") for flag in own)
    ]
    return list(dict.fromkeys([*spelt_out, *abbreviated]))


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
