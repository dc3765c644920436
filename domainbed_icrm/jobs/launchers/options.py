"""What a sweep tells its launcher."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LaunchOptions:
    """None leaves a choice to the launcher."""

    output_dir: Path = Path()
    max_parallel: int | None = None
    threads_per_job: int | None = None
    #: A whole number, or a share of one card.
    gpus_per_job: float | None = None
    ray_address: str | None = None
    #: Keyword arguments of submitit's `SlurmExecutor.update_parameters`.
    slurm_options: dict[str, Any] = field(default_factory=dict)
    #: Slurm's default MaxArraySize is 1001.
    slurm_array_size: int = 1000


DEFAULTS = LaunchOptions()
