"""This package's ICRM, for against_peers.py."""

import json
import sys
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import median_seconds, now, report_first_step

from domainbed_icrm.cli.main import main
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.runtime.process import keep_freed_memory
from domainbed_icrm.train.training import Training

#: Their names for the same layers.
RENAMED = {
    "0.context_net": "featurizer.layers",
    "1._read": "head.read",
    "1._backbone": "head.gpt2",
}
QUERIES, SIZES = 400, [0, 25, 50, 75, 100]


def training_of(data_dir: str, preset: str, device: str = "cpu") -> Training:
    args = JobArgs(data_dir, "FEMNIST", "ICRM", hparams=json.dumps({"preset": preset}))
    return Training(args.experiment(), torch.empty(0, device=device).device)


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
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = [model.predict(x[k : k + 16], context=x[:k])[0] for k in (0, 25, 99)]
    return float((torch.stack(found) - expected[[0, 25, 99]]).abs().max())


def flops(work: Any) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    # The counter knows only the products that return a new tensor.
    def product(_: Any, a: Any, b: Any, **__: Any) -> int:
        return 2 * int(np.prod(a)) * b[-1]

    in_place = dict.fromkeys([torch.ops.aten.baddbmm_, torch.ops.aten.addmm_], product)
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()


def per_image(training: Training, split: Split, device: str) -> dict[str, float]:
    """Seconds and operations, in a job's own step, with its loading, and in an evaluation."""
    steps, repeats = count(), 2 if device == "cpu" else 20
    evaluator, images = Evaluator(training.method), training.examples_per_step
    with training.running():
        return {
            "step flops": flops(lambda: training.step(next(steps))) / images,
            "step": median_seconds(lambda: (training.step(next(steps)), now(device)), repeats)
            / images,
            "evaluation flops": flops(lambda: evaluator.score(split, SIZES)) / QUERIES,
            "evaluation": median_seconds(lambda: evaluator.score(split, SIZES), repeats) / QUERIES,
        }


def time_work(data_dir: str, device: str, folder: str) -> dict[str, Any]:
    keep_freed_memory()
    x, y = torch.load(Path(folder, "examples.pt"))
    split = Split.whole(ArrayEnvironment("new", "test", x[:QUERIES].numpy(), y[:QUERIES].numpy()))
    training = training_of(data_dir, "release", device)
    found = {"logit_difference": logit_difference(training.algorithm, x.to(device), folder)}
    found["release"] = per_image(training, split, device)
    found["paper"] = per_image(training_of(data_dir, "paper", device), split, device)
    square = torch.randn([2048 if device == "cpu" else 8192] * 2, device=device)
    return found | {
        "peak": 2 * len(square) ** 3 / median_seconds(lambda: (square @ square, now(device)), 5),
        "images": training.examples_per_step,
        "queries": sum(len(split) for _, split in training.data.scored_splits()),
    }


def start(data_dir: str, folder: str) -> None:
    from domainbed_icrm.methods.icrm import ICRM

    ICRM.loss = report_first_step
    job = ["--algorithm", "ICRM", "--dataset", "FEMNIST", "--hparams", '{"preset": "release"}']
    main(["train", *job, "--data_dir", data_dir, "--output_dir", folder])


if __name__ == "__main__":
    tasks: Any = {"prepare": prepare, "time": time_work, "start": start}
    print(json.dumps(tasks[sys.argv[1]](*sys.argv[2:])))
