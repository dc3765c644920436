"""This package's side of against_release.py."""

import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from timing import median_seconds
from torch.utils.flop_counter import FlopCounterMode

from domainbed_icrm.core.devices import autocast, has_fast_bf16
from domainbed_icrm.core.process import keep_freed_memory
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.train.training import Training

CPU = torch.device("cpu")
#: Their names for the same layers.
RENAMED = {
    "0.context_net": "featurizer.layers",
    "1._read": "head.read",
    "1._backbone": "head.gpt2",
}


def training_of(data_dir: str, preset: str, algorithm: str = "ICRM") -> Training:
    hparams = json.dumps({"preset": preset})
    return Training(JobArgs(data_dir, "FEMNIST", algorithm, hparams=hparams).experiment(), CPU)


def loading_share(training: Training) -> float:
    """Both are timed within the same steps, so loading meets the caches as a job leaves them."""
    (feed,), spent = training.feeds, []
    batch, steps = feed.batch, range(1, 500 if training.hparams["preset"] == "quick" else 3)

    def timed_batch(step: int) -> Any:
        started = time.perf_counter()
        loaded = batch(step)
        spent.append(time.perf_counter() - started)
        return loaded

    training.step(training.n_steps - 1)  # To warm up.
    with mock.patch.object(feed, "batch", timed_batch):
        started = time.perf_counter()
        for step in steps:
            training.step(step)
    return sum(spent) / (time.perf_counter() - started)


def prepare(data_dir: str, folder: str) -> dict[str, Any]:
    """The examples for both sides. It also warms our cache."""
    batch = training_of(data_dir, "release").feeds[0].batch(0)
    torch.save((batch.x, batch.y), Path(folder, "examples.pt"))
    return {}


def logit_difference(model: Any, x: torch.Tensor, folder: str) -> float:
    weights, expected = torch.load(Path(folder, "release.pt"))
    ours = model.network.state_dict()
    for name, tensor in weights.items():
        old = next(prefix for prefix in RENAMED if name.startswith(prefix))
        target = ours[name.replace(old, RENAMED[old])]
        if "wpe" in name or "wte" in name:  # We have one more position, and no vocabulary.
            target[: len(tensor)] = tensor[: len(target)]
        else:
            target.copy_(tensor)
    with torch.no_grad():
        found = [model.predict(x[k : k + 16], context=x[:k])[0] for k in (0, 25, 99)]
    return float((torch.stack(found) - expected[[0, 25, 99]]).abs().max())


def gflop_per_image(model: Any, batch: Any) -> float:
    # The counter knows only the products that return a new tensor.
    def product(_: Any, a: Any, b: Any, **__: Any) -> int:
        return 2 * int(np.prod(a)) * b[-1]

    in_place = dict.fromkeys([torch.ops.aten.baddbmm_, torch.ops.aten.addmm_], product)
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model.update([batch])
    return counter.get_total_flops() / len(batch[1]) / 1e9


def time_work(data_dir: str, folder: str) -> dict[str, Any]:
    keep_freed_memory()
    training = training_of(data_dir, "release")
    model, (x, y) = training.algorithm, torch.load(Path(folder, "examples.pt"))
    result: dict[str, Any] = {"logit_difference": logit_difference(model, x, folder)}
    batches = list(zip(x.split(101), y.split(101), strict=True))
    split = Split.whole(ArrayEnvironment("queries", "test", x[:400].numpy(), y[:400].numpy()))
    for precision in ["fp32", "bf16"] if has_fast_bf16(CPU) else ["fp32"]:
        with autocast(precision, CPU):
            step = median_seconds(lambda: model.update(batches), 2)
            scoring = median_seconds(lambda: Evaluator(model).score(split, [0, 25, 50, 75, 100]), 2)
        result[precision] = {"training": step / len(x), "evaluation": scoring / 400}

    result["gflop"] = gflop_per_image(model, batches[0])
    with mock.patch("domainbed_icrm.networks.small.WIDE", 10**9):
        result["direct_gflop"] = gflop_per_image(model, batches[0])
    square = torch.randn(2048, 2048)
    result["peak_gflops"] = 2 * 2048**3 / 1e9 / median_seconds(lambda: square @ square, 5)
    result["loading"] = {"release ICRM": loading_share(training)} | {
        f"quick {name}": loading_share(training_of(data_dir, "quick", name))
        for name in ("ICRM", "ICRM_Mix", "ERM")
    }
    return result | {"threads": torch.get_num_threads()}


if __name__ == "__main__":
    tasks: Any = {"prepare": prepare, "time": time_work}
    print(json.dumps(tasks[sys.argv[1]](*sys.argv[2:])))
