"""What each speed option buys, and how evaluation grows with queries and environments.

python benchmarks/options.py
"""

import itertools
import json
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from side_ours import flops
from timing import in_new_process, median_seconds, peak_megabytes

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.data.preprocessing import greyscale
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.runtime.process import keep_freed_memory
from domainbed_icrm.train.experiment import Experiment
from domainbed_icrm.train.training import Training

SIZES = [0, 25, 50, 75, 100]


def release_model() -> Any:
    hparams = icrm.default_hparams("ICRM", "FEMNIST", preset="release")
    return icrm.get_algorithm_class("ICRM")((1, 28, 28), 62, 1, hparams).eval()


def evaluate(n_envs: int, n_queries: int) -> dict[str, float]:
    rows = np.random.default_rng(0).integers(
        256, size=(n_envs, n_queries, 1, 28, 28), dtype=np.uint8
    )
    envs = [
        ArrayEnvironment("e", "test", x, np.zeros(n_queries), greyscale().normalize) for x in rows
    ]
    evaluator = Evaluator(release_model())
    evaluator.score(Split.whole(envs[0]).sample(256), SIZES)
    started = time.perf_counter()
    for env in envs:
        evaluator.score(Split.whole(env), SIZES)
    return {"seconds": time.perf_counter() - started, "megabytes": peak_megabytes()}


def step_seconds(fused: bool = True, **hparams: object) -> float:
    chosen = json.dumps({"preset": "quick", "envs_per_step": 0, **hparams})
    training = Training(
        JobArgs(None, "RotatedDigits", "ICRM", hparams=chosen).experiment(), torch.device("cpu")
    )
    if not fused:
        training.algorithm.optimizer = torch.optim.Adam(training.algorithm.parameters())
    steps = itertools.count()  # A feed loads several steps at once.
    return median_seconds(lambda: training.step(next(steps)), 100)


def loading_share(name: str) -> float:
    """Both are timed within the same steps, so loading meets the caches as a job leaves them."""
    x = np.random.default_rng(0).random((30_000, 1, 28, 28), np.float32)
    data = icrm.Domains.from_arrays(x, np.arange(30_000) % 62, np.arange(30_000) // 150)
    experiment = Experiment(registry.algorithm(name), data.source, {"preset": "quick"})
    training, spent = Training(experiment, torch.device("cpu")), []
    batch = training.feeds[0].batch

    def timed_batch(step: int) -> Any:
        started = time.perf_counter()
        loaded = batch(step)
        spent.append(time.perf_counter() - started)
        return loaded

    training.step(training.n_steps - 1)  # To warm up.
    training.feeds[0].batch, started = timed_batch, time.perf_counter()
    for step in range(512):
        training.step(step)
    return sum(spent) / (time.perf_counter() - started)


def natural_against_iid(name: str) -> np.ndarray:
    """In time and in operations, on one environment of 1,000 examples, as at later checkpoints."""
    hparams = icrm.default_hparams(name, "FEMNIST", preset="quick")
    model = icrm.get_algorithm_class(name)((1, 28, 28), 62, 1, hparams)
    rows = np.random.default_rng(0).random((1000, 1, 28, 28), np.float32)

    def cost(ordered: bool) -> np.ndarray:
        split, evaluator = (
            Split.whole(ArrayEnvironment("e", "test", rows, np.zeros(1000))),
            Evaluator(model),
        )
        split.env.ordered = ordered
        work = partial(evaluator.score, split, SIZES)
        return np.array([median_seconds(work, 1 if ordered else 5), flops(work)])

    return cost(True) / cost(False)


def main() -> None:
    base, *larger = (in_new_process("options.py", *n) for n in ((1, 400), (1, 4000), (10, 400)))
    print(f"Evaluation of 400 queries: {base['seconds']:.2f} s, {base['megabytes']:.0f} MB")
    for what, result in zip(("queries", "environments"), larger, strict=True):
        time_ratio, memory_ratio = (result[key] / base[key] for key in ("seconds", "megabytes"))
        print(f"  10x the {what}: {time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory")
    for name in ("ICRM", "ARM_CML", "BN_Adapt"):
        slower, more = natural_against_iid(name)
        print(
            f"natural against iid, quick {name}: {slower:.1f}x the time, {more:.1f}x the products"
        )
    for name in ("ICRM", "ICRM_Mix", "ERM"):
        print(f"Loading's share of a quick step, 200 domains, {name}: {loading_share(name):.1%}")
    plain = step_seconds()
    print(f"Fused Adam, quick step: {step_seconds(fused=False) / plain:.2f}x")
    print(f"freeze_backbone, quick step: {plain / step_seconds(freeze_backbone=True):.2f}x")
    started = time.perf_counter()
    gain = plain / step_seconds(compile=True)
    print(f"compile, quick step: {gain:.2f}x, after {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    keep_freed_memory()
    if sys.argv[1:]:
        print(json.dumps(evaluate(*map(int, sys.argv[1:]))))
    else:
        main()
