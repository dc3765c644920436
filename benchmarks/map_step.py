"""The cost of a MAP step, in steps of its base, on the host's MNIST network.

PYTHONPATH=PATH_TO_DOMAINBED python benchmarks/map_step.py
"""

import sys

import torch
from timing import median_seconds, verdict

import domainbed_icrm as icrm
from domainbed_icrm.runtime.process import keep_freed_memory

TARGET = 3.5


def step_seconds(name: str) -> float:
    hparams = icrm.default_hparams(name, "ColoredMNIST")
    algorithm = icrm.get_algorithm_class(name)((2, 28, 28), 2, 2, hparams)
    size = hparams["batch_size"]
    batches = [(torch.rand(size, 2, 28, 28), torch.randint(2, (size,))) for _ in range(2)]
    return median_seconds(lambda: algorithm.update(batches), 5)


if __name__ == "__main__":
    keep_freed_memory()
    met = []
    for base in ("IRM", "VREx"):
        plain, wrapped = step_seconds(base), step_seconds(f"{base}_MAP")
        figure = f"{plain:.2f} -> {wrapped:.2f} s, {wrapped / plain:.2f} base steps"
        met.append(verdict(f"{base}_MAP (at most {TARGET})", figure, wrapped <= TARGET * plain))
    sys.exit(not all(met))
