"""The flags of DomainBed's scripts."""

from collections.abc import Sequence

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
