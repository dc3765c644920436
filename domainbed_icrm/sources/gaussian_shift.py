"""The setting of the ICRM paper's Theorem 3, with a known Bayes accuracy."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.environment import ArrayEnvironment
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.settings import Hparams

#: The class means lie this far to either side of an environment's centre, along the first axis.
HALF_GAP = 1.5
#: role -> (centres along the first axis, examples each). No two roles share a centre.
LAYOUT: dict[Role, tuple[np.ndarray, int]] = {
    "train": (np.linspace(-8, 8, 33), 1000),
    "val": (np.linspace(-6.4, 6.6, 6), 500),
    "test": (np.linspace(-6.8, 7.2, 8), 1000),
}
#: Keeps the inputs near unit size.
SCALE = 0.25


class GaussianShift(EnvironmentDataset):
    """Two unit Gaussians in the plane, moved together by an offset that each environment has.

    One point says little, since the offset is larger than the gap; unlabeled context reveals it.
    """

    BAYES_ACCURACY = NormalDist().cdf(HALF_GAP)
    ENVIRONMENTS = tuple(f"{c:+.1f}" for centres, _ in LAYOUT.values() for c in centres)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        rng = np.random.RandomState(0)
        environments = []
        for role, (centres, size) in LAYOUT.items():
            for centre in centres:
                labels = rng.randint(2, size=size)
                points = rng.standard_normal((size, 2))
                points[:, 0] += centre + HALF_GAP * (2 * labels - 1)
                rows = (SCALE * points).astype(np.float32)
                environments.append(ArrayEnvironment(f"{centre:+.1f}", role, rows, labels))
        digest = fingerprint(HALF_GAP, SCALE, self.ENVIRONMENTS, *(e.labels for e in environments))
        super().__init__(environments, (2,), ("left", "right"), digest)
