"""ICRM's `tuned` step on CIFAR10C's shapes, in steps of ERM, on one thread.

python benchmarks/picture_step.py
"""

import sys

import torch
from timing import median_seconds, verdict

import domainbed_icrm as icrm
from domainbed_icrm.runtime.devices import autocast, choose_precision
from domainbed_icrm.runtime.process import keep_freed_memory

SHAPE, TARGET = (3, 32, 32), 1.5


def step_seconds(name: str, precision: str) -> float:
    hparams = icrm.default_hparams(name, "CIFAR10C", preset="tuned")
    algorithm = icrm.get_algorithm_class(name)(SHAPE, 10, 56, hparams)
    size, count = hparams["batch_size"], hparams["envs_per_step"]
    batches = [(torch.randn(size, *SHAPE), torch.randint(10, (size,))) for _ in range(count)]
    with autocast(precision, torch.device("cpu")):
        return median_seconds(lambda: algorithm.update(batches), 30)


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    met = []
    for precision in dict.fromkeys(["fp32", choose_precision("auto", torch.device("cpu"))]):
        plain, ours = (step_seconds(name, precision) for name in ("ERM", "ICRM"))
        figure = f"{1000 * plain:.0f} -> {1000 * ours:.0f} ms, {ours / plain:.2f}x"
        title = f"ICRM's step in {precision} (at most {TARGET}x)"
        met.append(verdict(title, figure, ours <= TARGET * plain))
    sys.exit(not all(met))
