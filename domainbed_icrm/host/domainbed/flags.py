"""DomainBed's scripts and their flags, and those that a fork has added."""

import argparse
import re
from collections.abc import Sequence

#: command -> the script that it takes over
SCRIPT_OF = {"train": "train", "sweep": "sweep", "collect": "collect_results"}
SCRIPTS = {f"domainbed.scripts.{script}": command for command, script in SCRIPT_OF.items()}
HOST_FLAGS = {
    "train": "data_dir dataset algorithm task hparams hparams_seed trial_seed seed steps "
    "checkpoint_freq test_envs output_dir holdout_fraction uda_holdout_fraction skip_model_save "
    "save_model_every_checkpoint help",
    "sweep": "datasets algorithms task n_hparams_from n_hparams output_dir data_dir seed n_trials "
    "command_launcher steps hparams holdout_fraction single_test_envs skip_confirmation help",
    "collect": "input_dir latex auto_lr help",
}


def expand_abbreviations(command: str, argv: Sequence[str]) -> list[str]:
    """Spell out what the host would accept, so that no flag added here makes it ambiguous."""
    flags = [f"--{name}" for name in HOST_FLAGS.get(command, "").split()]
    expanded = []
    for word in argv:
        flag, equals, value = word.partition("=")
        matches = [full for full in flags if len(flag) > 2 and full.startswith(flag)]
        expanded.append(matches[0] + equals + value if len(matches) == 1 else word)
    return expanded


def read_flags(command: str, argv: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of DomainBed's flags, and the names of all others. Loose words are under ""."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in HOST_FLAGS.get(command, "").split():
        parser.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS)
    known, rest = parser.parse_known_args(expand_abbreviations(command, argv))
    others = [word[2:].partition("=")[0] for word in rest if word.startswith("--")]
    return vars(known) | {"": rest}, list(filter(None, others))


def script_words(command: str) -> set[str]:
    # The start-up hook imports this file, and must not load the plugins.
    from domainbed_icrm.host.domainbed import checkout

    found = checkout.locate()
    return found.script_words(SCRIPT_OF[command]) if found and command in SCRIPT_OF else set()


def fork_flags(command: str) -> set[str]:
    usual = {f"--{name}" for name in HOST_FLAGS.get(command, "").split()}
    return {word for word in script_words(command) if re.match(r"--\w", word)} - usual


def fork_flags_among(command: str, argv: Sequence[str]) -> list[str]:
    """The fork's flags that `argv` gives, in full or abbreviated, as it spells them."""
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
