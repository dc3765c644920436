"""What the two rotated-digit datasets share: one environment per role and angle."""

from collections.abc import Mapping

import numpy as np

from domainbed_icrm.data.base import EnvironmentDataset, fingerprint
from domainbed_icrm.data.cache import cached_arrays
from domainbed_icrm.data.environment import ArrayEnvironment
from domainbed_icrm.data.preprocessing import greyscale
from domainbed_icrm.records import Role
from domainbed_icrm.sources.mnist import DIGITS, rotate

#: (role, angle) -> the indices of its digits
Members = Mapping[tuple[Role, int], np.ndarray]


class RotatedDataset(EnvironmentDataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray, members: Members) -> None:
        digest = fingerprint(images, labels, list(members), *members.values())
        turned = cached_arrays(
            "rotated",
            digest,
            lambda: {f"{r}{a}": rotate(images[rows], a) for (r, a), rows in members.items()},
        )
        preprocessing = greyscale()
        environments = [
            ArrayEnvironment(
                str(angle), role, turned[f"{role}{angle}"], labels[rows], preprocessing.normalize
            )
            for (role, angle), rows in members.items()
        ]
        super().__init__(environments, (1, 28, 28), DIGITS, digest, preprocessing)
