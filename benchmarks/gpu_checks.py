"""All that only a GPU can show: its tests, many fits in one process, and the peers' benchmark.

    python benchmarks/gpu_checks.py [--device cpu] [--authors CHECKOUT --domainbed CHECKOUT
                                     --data_dir DATA]

Each part runs in a process of its own, and all run even if one fails. `--device cpu` rehearses.
"""

import argparse
import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from timing import verdict

import domainbed_icrm as icrm
from domainbed_icrm.train.trainers import Trainer

HERE = Path(__file__).resolve().parent
TESTS = ["train/test_graphs.py", "train/test_device_work.py", "data/test_augmentation.py"]
METHODS = ["ICRM", "ERM", "ContextNorm", "ICRM_Mix"]
N_FITS, STEPS = 20, 10
#: Torch may keep cuBLAS's workspaces, of up to 64 MB together, for each of its 32 streams.
MAX_GROWTH_MB = 32 * 64


def many_fits(device: str) -> bool:
    """A graph that outlived its fit would spoil a later one when the garbage collector ends it."""
    x = np.random.default_rng(0).normal(size=(600, 8)).astype(np.float32)
    data = icrm.Domains.from_arrays(x, (x[:, 0] > 0).astype(int), np.arange(600) % 6, test=[5])

    def fitted(method: str) -> np.ndarray:
        model = icrm.fit(
            method, data, steps=STEPS, early_stopping=True, device=device, progress=False
        )
        return np.asarray(model.predict_proba(x[:50], x[50:100]))

    first = fitted(METHODS[0])
    allocated = torch.cuda.memory_allocated()
    for number in range(1, N_FITS - 1):
        fitted(METHODS[number % len(METHODS)])
    print(icrm.compare(data, steps=STEPS, device=device, progress=False))

    usual_step, replayed = Trainer.step, []

    def step_and_collect(trainer: Trainer, *args: object) -> object:
        losses = usual_step(trainer, *args)
        gc.collect()
        replayed.append(bool(trainer.graphed and trainer.graphed.n_replays))
        return losses

    with patch.object(Trainer, "step", step_and_collect):
        difference = np.abs(fitted(METHODS[0]) - first).max()
    met = [verdict("The last fit differs from the first by", f"{difference:.1e}", difference == 0)]
    if device == "cuda":
        growth = (torch.cuda.memory_allocated() - allocated) / 2**20
        met.append(verdict("Steps that were replayed", str(sum(replayed)), any(replayed)))
        met.append(verdict("Memory that stayed", f"{growth:.0f} MB", growth <= MAX_GROWTH_MB))
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--fits_only", action="store_true", help="only the many fits")
    args, for_peers = parser.parse_known_args()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU here. To rehearse on the CPU, give --device cpu.")
    if args.fits_only:
        return int(not many_fits(args.device))

    device = ["--device", args.device]
    parts = {
        "The tests": ["-m", "pytest", *(HERE.parent / "tests" / name for name in TESTS)],
        f"{N_FITS} fits and a comparison": [__file__, "--fits_only", *device],
    }
    if for_peers:
        parts["Against the peers"] = [HERE / "against_peers.py", *device, *for_peers]
    statuses = {name: subprocess.call([sys.executable, *part]) for name, part in parts.items()}
    for name, status in statuses.items():
        verdict(name, f"exit status {status}", status == 0)
    if not for_peers:
        print("Against the peers: not run. It needs --authors, --domainbed and --data_dir.")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
