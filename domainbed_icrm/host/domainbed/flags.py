"""DomainBed's scripts and their flags."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

#: Each with the command that takes it over.
SCRIPTS = {
    "domainbed.scripts.train": "train",
    "domainbed.scripts.sweep": "sweep",
    "domainbed.scripts.collect_results": "collect",
}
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


class _Lenient(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_flags(command: str, argv: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of DomainBed's flags, and the names of all others. Loose words are under ""."""
    parser = _Lenient(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in HOST_FLAGS.get(command, "").split():
        parser.add_argument(f"--{name}", nargs="*")
    known, rest = parser.parse_known_args(expand_abbreviations(command, argv))
    others = [word[2:].partition("=")[0] for word in rest if word.startswith("--")]
    return vars(known) | {"": rest}, list(filter(None, others))
