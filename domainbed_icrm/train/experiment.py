"""An experiment: all that decides what a training computes."""

import json
from dataclasses import dataclass, field
from typing import Any

from domainbed_icrm.core import hparams
from domainbed_icrm.core.hashing import seed_hash
from domainbed_icrm.data.source import Source
from domainbed_icrm.domains import Holdout
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.settings import PRESETS, Hparams


@dataclass(frozen=True)
class Experiment:
    method: AlgorithmEntry
    source: Source
    #: The hyperparameters that the user set.
    chosen: Hparams = field(default_factory=dict)
    seed: int = 0
    #: It seeds the splits, the contexts and the search, and with `seed` the weights.
    trial_seed: int = 0
    #: 0 gives the default hyperparameters, and any other a draw of the random search.
    hparams_seed: int = 0
    holdout_fraction: float = Holdout.fraction
    #: The share of each test domain that is set aside as unlabeled examples.
    uda_holdout_fraction: float = 0
    #: True if training gets those examples.
    adapts_to_tests: bool = False
    #: These two override the hyperparameters of their names.
    steps: int | None = None
    checkpoint_freq: int | None = None
    #: A job's arguments as its command spelt them, which its records repeat.
    command: dict[str, Any] | None = None

    @property
    def holdout(self) -> Holdout:
        return Holdout(self.trial_seed, self.holdout_fraction, self.uda_holdout_fraction)

    @property
    def training_seed(self) -> int:
        """Seeds the initial weights and the batches. Trials that share a `seed` differ in it."""
        trial, source = self.trial_seed, self.source
        job = (source.name, self.method.name, source.test_envs or [], self.hparams_seed, trial)
        has_the_trial_already = self.seed in (trial, seed_hash(*job))  # The second is a sweep's.
        return self.seed if has_the_trial_already else seed_hash(self.seed, trial)

    def hparams(self, unless_chosen: Hparams | None = None) -> Hparams:
        seed = hparams.draw_seed(self.hparams_seed, self.trial_seed)
        return hparams.resolve(self.method, self.source, (unless_chosen or {}) | self.chosen, seed)

    def hparams_of(self, method: str | AlgorithmEntry, chosen: Hparams) -> Hparams:
        """The values that another experiment would have, with the same data and draw."""
        seed = hparams.draw_seed(self.hparams_seed, self.trial_seed)
        own, others = (hparams.specs_of(m, self.source, PRESETS[0]) for m in (self.method, method))
        shared = {name: v for name, v in chosen.items() if name in others or name not in own}
        return hparams.values(method, self.source, shared, seed)

    def described(self) -> dict[str, Any]:
        """A record's `args`, under the names of DomainBed's train script."""
        numbers = ("seed", "trial_seed", "hparams_seed", "holdout_fraction", "uda_holdout_fraction")
        return self.command or {name: getattr(self, name) for name in numbers} | {
            "algorithm": self.method.name,
            "dataset": self.source.name,
            "data_dir": self.source.data_dir,
            "test_envs": self.source.test_envs,
            "hparams": json.dumps(self.chosen) if self.chosen else None,
        }
