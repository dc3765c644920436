"""One measurement for whole_jobs.py. It runs on any release, so it builds jobs by the command."""

import json
import sys
import tempfile
import time
from importlib import import_module
from typing import Any

import numpy as np
import torch
from timing import median_seconds

import domainbed_icrm
from domainbed_icrm.cli.main import main

HOME = "run" if domainbed_icrm.__version__ < "0.2" else "train"
Training = import_module(f"domainbed_icrm.{HOME}.training").Training


class Built(BaseException):
    """Ends a job at its first step, and carries its `Training`."""


def built(device: str, data_dir: str, dataset: str, algorithm: str, *flags: str) -> Any:
    def stop(training: Any, number: int) -> None:
        raise Built(training)

    step, Training.step = Training.step, stop
    flags += ("--dataset", dataset, "--data_dir", data_dir, "--algorithm", algorithm)
    try:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(main(["train", *flags, "--device", device, "--output_dir", folder]))
    except Built as stopped:
        return stopped.args[0]
    finally:
        Training.step = step


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def job(device: str, data_dir: str, algorithm: str, hparams: str, period: str) -> dict[str, float]:
    """Seconds for a step and for a checkpoint, in a real job. Its first period only warms up."""
    count, step = int(period), Training.step
    began, ended = [], []

    def timed(training: Any, number: int) -> Any:
        if number % count == 1:
            began.append(now(device))
        losses = step(training, number)
        if number and number % count == 0:
            ended.append(now(device))
        return losses

    Training.step = timed
    flags = ["--algorithm", algorithm, "--dataset", "FEMNIST", "--data_dir", data_dir]
    flags += ["--hparams", hparams, "--steps", str(3 * count + 2), "--checkpoint_freq", period]
    with tempfile.TemporaryDirectory() as folder:
        if status := main(["train", *flags, "--device", device, "--output_dir", folder]):
            sys.exit(status)
    return {
        "step": float(np.subtract(ended[1:], began[1:3]).mean() / count),
        "checkpoint": float(np.subtract(began[2:], ended[1:]).mean()),
    }


def pictures(
    device: str, data_dir: str, hparams: str, workers: str, count: str
) -> dict[str, float]:
    """Seconds for a step from files that have been read before, and for one with no loading."""
    flags = ("--hparams", hparams, "--workers", workers)
    training = built(device, data_dir, "ImageDomains", "ERM", *flags)
    size, shape = training.hparams["batch_size"], training.data.dataset.input_shape
    x = torch.rand(size, *shape, device=device)
    fixed = [(x, x.new_zeros(size, dtype=torch.int64))] * len(training.data.indices("train"))

    def seconds(work: Any) -> float:
        def run() -> None:
            for number in range(int(count)):
                work(number)
            now(device)

        return median_seconds(run) / int(count)

    with training.loader:
        loading = seconds(training.step)
        with training.autocast():
            return {"step": loading, "bare": seconds(lambda _: training.algorithm.update(fixed))}


def arithmetic(device: str, data_dir: str) -> dict[str, float]:
    """The operations of a default ICRM step, and how many a matrix product does in a second."""
    from torch.utils.flop_counter import FlopCounterMode

    training = built(device, data_dir, "FEMNIST", "ICRM")
    with FlopCounterMode(display=False) as counter:
        training.step(0)
    found = {"step": counter.get_total_flops()}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        a = torch.randn(8192, 8192, device=device, dtype=dtype)
        found[name] = 2 * len(a) ** 3 / median_seconds(lambda a=a: (a @ a, now(device)), 5)
    return found


if __name__ == "__main__":
    tasks: Any = {"job": job, "pictures": pictures, "arithmetic": arithmetic}
    print(json.dumps(tasks[sys.argv[1]](*sys.argv[2:])))
