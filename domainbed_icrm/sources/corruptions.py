"""What CIFAR10C and TinyImageNetC share: an environment is a corruption at one severity."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.pictures import MappedEnvironment, Pipeline
from domainbed_icrm.records import Role
from domainbed_icrm.sources.generated import read_generated

SEVERITIES = (1, 2, 3, 4, 5)
_TRAIN = (
    *("gaussian_noise", "shot_noise", "defocus_blur", "glass_blur", "zoom_blur"),
    *("snow", "brightness", "contrast", "pixelate"),
)
_AT_ALL_SEVERITIES: dict[Role, tuple[str, ...]] = {
    "train": _TRAIN,
    "val": ("speckle_noise", "gaussian_blur", "saturate"),
    "test": ("impulse_noise", "motion_blur", "fog", "elastic_transform"),
}


class Corrupted(NamedTuple):
    role: Role
    corruption: str
    severity: int

    @property
    def name(self) -> str:
        return f"{self.corruption}-{self.severity}"


def _split(divided: str, also_trained: tuple[str, ...] = ()) -> tuple[Corrupted, ...]:
    """The split of Zhang et al. (2021). `divided` and JPEG give severities to all three roles."""
    own: Mapping[Role, Mapping[str, tuple[int, ...]]] = {
        "train": dict.fromkeys(also_trained, SEVERITIES)
        | {divided: (1, 2, 3), "jpeg_compression": (1, 2, 3)},
        "val": {divided: (4,), "jpeg_compression": (5,)},
        "test": {divided: (5,), "jpeg_compression": (4,)},
    }
    return tuple(
        Corrupted(role, corruption, severity)
        for role, shared in _AT_ALL_SEVERITIES.items()
        for corruption, severities in {**dict.fromkeys(shared, SEVERITIES), **own[role]}.items()
        for severity in severities
    )


CIFAR_SPLIT = _split("spatter", also_trained=("frost",))
TINY_SPLIT = _split("frost")


def init_generated(dataset: EnvironmentDataset, folder: Path, pipeline: Pipeline) -> None:
    """Make `dataset` the variant that `prepare --generate` left in `folder`."""
    stored = read_generated(folder)
    EnvironmentDataset.__init__(
        dataset,
        [
            MappedEnvironment(e.name, e.role, e.labels, pipeline, e.rows)
            for e in stored.environments
        ],
        pipeline.input_shape,
        stored.classes,
        stored.fingerprint,
        pipeline.preprocessing,
        variant="generated",
    )
